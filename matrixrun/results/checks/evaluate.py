"""Runs the checks on a cell's stored answers and metrics."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from matrixrun.cell import outputs
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.outputs import Answer
from matrixrun.cell.workload.rows import Row, with_cwd
from matrixrun.core.cause import Cause
from matrixrun.core.config import CellConfig
from matrixrun.core.masking import NO_SECRETS, Masker
from matrixrun.core.units import format_size
from matrixrun.results.checks import answer_checks
from matrixrun.results.checks.answer_checks import Mismatch
from matrixrun.results.checks.quoting import masking, quote
from matrixrun.results.checks.settings import MIN_COSINE
from matrixrun.results.checks.workload import Workload, parse_workload

_MAX_LISTED_ROWS = 8

_AnsweredRows = Sequence[tuple[Row, Answer]]


def run_checks(
    config: CellConfig, out: Path, metrics: Mapping[str, float], cwd: Path, masker: Masker = NO_SECRETS
) -> Cause | None:
    """Return the first check that fails on the answers in `out`. A `function` check runs in the cell."""
    try:
        workload = parse_workload(with_cwd(config, cwd).workload)
        with masking(masker):
            # lm-evaluation-harness sends its own rows, and their scores are the evidence of a pass.
            on_answers = () if config.workload.lm_eval else _check_answers(workload, out, metrics, masker)
            for name, problem in chain(on_answers, _check_metrics(workload, metrics)):
                if problem:
                    return Cause(type="CheckFailed", message=f"{name}: {problem}", kind="assertion")
    except WorkloadError as error:
        return Cause(type="WorkloadError", message=str(error), kind="config")
    return None


def describe_mismatches(mismatches: Sequence[tuple[Row, Mismatch]], total: int) -> str | None:
    """Describe the first row that has a mismatch, and list the numbers of all such rows."""
    failed = [(row, mismatch) for row, mismatch in mismatches if mismatch]
    if not failed:
        return None
    row, (expected, found) = failed[0]
    text = f"row {row.number} ({quote(row.question())}): expected {expected}, found {found}"
    if len(failed) > 1:
        numbers = list(dict.fromkeys(row.number for row, _ in failed))
        text += f"; {len(failed)} of {total} fail: {format_rows(numbers)}"
    return text


def _check_answers(
    workload: Workload, out: Path, metrics: Mapping[str, float], masker: Masker
) -> Iterator[tuple[str, str | None]]:
    """Yield each check's name and its problem, or None if it passes."""
    rows = {row.number: row for row in workload.rows}
    try:
        answers = outputs.read(out, masker.unmask_json)
    except (OSError, ValueError) as error:
        found = error.strerror if isinstance(error, OSError) else error
        yield "outputs", f"expected answers in {outputs.FILE}, found: {found}"
        return
    answered = [(rows[answer.row], answer) for answer in answers if answer.row in rows]
    # Always check the count if there are no answers, since every other check would then pass.
    if workload.checks.count or not answered:
        yield "count", _check_count(workload, answers, metrics.get("failed_requests", 0))
    for name, argument in workload.checks.enabled().items():
        if check_answer := answer_checks.CHECKS.get(name):
            mismatches = [(row, check_answer(argument, row, answer)) for row, answer in answered]
            yield name, describe_mismatches(mismatches, max(len(rows), len(answered)))
        elif name == "structure":
            yield name, describe_mismatches(_check_structure(workload, answered), len(rows))
        elif name == "adapters":
            yield name, _check_adapters(argument, answered)


def _check_metrics(workload: Workload, metrics: Mapping[str, float]) -> Iterator[tuple[str, str | None]]:
    for name, argument in workload.checks.enabled().items():
        if name.startswith(("min_", "max_")):
            yield name, _check_metric(name, argument, metrics)


def _check_count(workload: Workload, answers: Sequence[Answer], failed_requests: float) -> str | None:
    needed = {row.number: batch.answer_count(row) for batch in workload.batches for row in batch.rows}
    counts = Counter(answer.row for answer in answers)
    distinct = Counter(row for row, _ in {(answer.row, answer.index) for answer in answers})
    has_several = any(count > 1 for count in needed.values())
    too_many = [number for number, count in needed.items() if counts[number] > count]
    missing = [number for number in needed if number not in counts]
    problems = {
        # A request may fail only under a gate on `error_rate`, which then judges how many did.
        "none for": [] if answers and len(missing) == failed_requests else missing,
        "too few for": [number for number, count in needed.items() if 0 < distinct[number] < count],
        "too many for" if has_several else "several for": too_many,
        "unexpected": [number for number in counts if number not in needed],
    }
    found = "; ".join(f"{problem} {format_rows(numbers)}" for problem, numbers in problems.items() if numbers)
    if not found:
        return None
    each = "n answers" if has_several else "one answer"
    return f"expected {each} for each of {len(needed)} rows, found {len(answers)}: {found}"


def _check_structure(workload: Workload, answered: _AnsweredRows) -> list[tuple[Row, Mismatch]]:
    # An answer that is a tool call has no text for the constraint to apply to.
    return [
        (row, answer_checks.check_structure(workload.structures[row.number], row, answer))
        for row, answer in answered
        if row.number in workload.structures and not answer.tool_calls
    ]


def _check_adapters(min_fraction: float, answered: _AnsweredRows) -> str | None:
    """Check that each adapter changes enough answers, so that a working one cannot hide an ignored one."""
    # A later turn follows the adapter's own answer, so the base model is not asked the same.
    first_turns = [(row, answer) for row, answer in answered if row.turn == 1]
    for adapter in dict.fromkeys(row.adapter for row, _ in first_turns if row.adapter):
        base = {(row.asked, answer.index): answer for row, answer in first_turns if not row.adapter}
        adapted = [(row, answer) for row, answer in first_turns if row.adapter == adapter]
        unchanged = [(row, each) for row, each in adapted if _same(each, base.get((row.asked, each.index)))]
        if (changed := len(adapted) - len(unchanged)) / len(adapted) < min_fraction:
            row, answer = unchanged[0]
            return (
                f"expected {quote(adapter)} to change {min_fraction:.0%} of its answers, "
                f"found {changed} of {len(adapted)}; row {row.number} ({quote(row.question())}) "
                f"is {quote(answer.text)} with it and without"
            )
    return None


def _same(answer: Answer, base: Answer | None) -> bool:
    if base is None:
        return True  # Without the base model's answer, no change can be shown.
    return answer.cosine(base) >= MIN_COSINE if answer.vector else answer.describe() == base.describe()


def _check_metric(name: str, bound: float, metrics: Mapping[str, float]) -> str | None:
    side, _, metric = name.partition("_")
    format_value: Callable[[float], str] = format_size if metric.endswith("memory") else "{:g}".format
    expected = f"expected {metric} of {'at least' if side == 'min' else 'at most'} {format_value(bound)}"
    if (value := metrics.get(metric)) is None:
        return f"{expected}, found that it was not measured"
    within_bound = value >= bound if side == "min" else value <= bound
    return None if within_bound else f"{expected}, found {format_value(value)}"


def format_rows(numbers: Sequence[int]) -> str:
    listed = ", ".join(map(str, numbers[:_MAX_LISTED_ROWS])) + (
        ", ..." if len(numbers) > _MAX_LISTED_ROWS else ""
    )
    return f"row {listed}" if len(numbers) == 1 else f"rows {listed}"
