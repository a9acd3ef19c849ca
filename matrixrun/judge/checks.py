"""Checks on a model's stored answers and metrics, and on the workload that asks for them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from matrixrun.cause.cause import Cause
from matrixrun.cell import outputs
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.outputs import Answer
from matrixrun.cell.rows import Batch, Row, batches_of
from matrixrun.core.cell import Config, has_model
from matrixrun.core.errors import nearest
from matrixrun.core.units import size
from matrixrun.judge import answer_checks
from matrixrun.judge.answer_checks import show
from matrixrun.judge.check_settings import LEAST_COSINE, settings_of, structure_of

_SHOWN_ROWS = 8

Pairs = Sequence[tuple[Row, Answer]]


def check(config: Config, out: Path, metrics: Mapping[str, float]) -> Cause | None:
    """The first check that the answers in `out` fail. A user's function has run in the cell already."""
    try:
        batches = batches_of(config["workload"])
        for name, problem in _problems(batches, settings_of(config["workload"]), out, metrics):
            if problem:
                return Cause(type="CheckFailed", message=f"{name}: {problem}", kind="assertion")
    except WorkloadError as error:
        return Cause(type="WorkloadError", message=str(error), kind="config")
    return None


def validate(config: Config) -> tuple[str, str, str | None] | None:
    """The key, the problem and a hint for the first mistake in `workload`."""
    if not has_model(config):
        return None
    try:
        batches = batches_of(config["workload"])
        settings_of(config["workload"])
        promised = [structure_of(batch.sampling) for batch in batches]
    except WorkloadError as error:
        return error.key, error.problem, nearest(error.name, error.known) if error.known else None
    rows = [row for batch in batches for row in batch.rows]
    needs = {
        "expected": (
            any(row.expected for row in rows),
            "give rows `expected`, or use workload.checks.contains",
        ),
        "adapters": (any(row.adapter for row in rows), "give rows an `adapter`"),
        "structure": (any(promised), "set workload.sampling.structured_outputs"),
    }
    for name, (met, hint) in needs.items():
        if config["workload"]["checks"].get(name) and not met:
            return f"workload.checks.{name}", "it bears on no row, so this check could never fail", hint
    return None


def describe(wrong: Sequence[tuple[Row, tuple[str, str]]], total: int) -> str | None:
    """The first row at fault, with what was expected and what was found, and the numbers of all."""
    if not wrong:
        return None
    row, (wanted, found) = wrong[0]
    others = f"; {len(wrong)} of {total} fail: {_numbers([row.number for row, _ in wrong])}"
    return f"row {row.number} ({show(row.question())}): expected {wanted}, found {found}" + (
        others if len(wrong) > 1 else ""
    )


def _problems(
    batches: Sequence[Batch], settings: Mapping[str, Any], out: Path, metrics: Mapping[str, float]
) -> Iterator[tuple[str, str | None]]:
    rows = {row.number: row for batch in batches for row in batch.rows}
    try:
        answers = outputs.read(out)
    except (OSError, ValueError) as error:
        found = error.strerror if isinstance(error, OSError) else error
        yield "outputs", f"expected answers in {outputs.FILE}, found: {found}"
        return
    pairs = [(rows[answer.row], answer) for answer in answers if answer.row in rows]
    # With no answer at all, every other check would pass on nothing.
    if "count" in settings or not pairs:
        yield "count", _miscount(rows, answers)
    for name, argument in settings.items():
        if each := answer_checks.CHECKS.get(name):
            yield name, describe([(r, fault) for r, a in pairs if (fault := each(argument, r, a))], len(rows))
        elif name == "structure":
            yield name, describe(_unstructured(batches, pairs), len(rows))
        elif name == "adapters":
            yield name, _unadapted(argument, pairs)
        elif name.startswith(("min_", "max_")):
            yield name, _out_of_bounds(name, argument, metrics)


def _miscount(rows: Mapping[int, Row], answers: Sequence[Answer]) -> str | None:
    counts = Counter(answer.row for answer in answers)
    faults = {
        "none for": [number for number in rows if number not in counts],
        "several for": [number for number, count in counts.items() if count > 1],
        "unasked": [number for number in counts if number not in rows],
    }
    found = "; ".join(f"{fault} {_numbers(numbers)}" for fault, numbers in faults.items() if numbers)
    return (
        f"expected one answer for each of {len(rows)} rows, found {len(answers)}: {found}" if found else None
    )


def _unstructured(batches: Sequence[Batch], pairs: Pairs) -> list[tuple[Row, tuple[str, str]]]:
    of_phase = {phase: structure_of(s) for phase, s in {b.phase: b.sampling for b in batches}.items()}
    promised = {row.number: of_phase[batch.phase] for batch in batches for row in batch.rows}
    return [(r, fault) for r, a in pairs if (fault := answer_checks.structure(promised[r.number], r, a))]


def _unadapted(share: float, pairs: Pairs) -> str | None:
    """Each adapter is judged alone, so that one that works cannot vouch for one that is ignored."""
    for adapter in dict.fromkeys(row.adapter for row, _ in pairs if row.adapter):
        plain = {row.asked: answer for row, answer in pairs if not row.adapter}
        own = [(row, answer) for row, answer in pairs if row.adapter == adapter]
        same = [(r, a) for r, a in own if r.asked not in plain or _alike(a, plain[r.asked])]
        if (changed := len(own) - len(same)) / len(own) < share:
            row, answer = same[0]
            return (
                f"expected {show(adapter)} to change {share:.0%} of its answers, "
                f"found {changed} of {len(own)}; row {row.number} ({show(row.question())}) "
                f"is {show(answer.text)} with it and without"
            )
    return None


def _alike(ours: Answer, theirs: Answer) -> bool:
    return ours.cosine(theirs) >= LEAST_COSINE if ours.vector else ours.text == theirs.text


def _out_of_bounds(name: str, bound: float, metrics: Mapping[str, float]) -> str | None:
    side, _, metric = name.partition("_")
    spell: Callable[[float], str] = size if metric.endswith("memory") else "{:g}".format
    wanted = f"expected {metric} of {'at least' if side == 'min' else 'at most'} {spell(bound)}"
    if (value := metrics.get(metric)) is None:
        return f"{wanted}, found that it was not measured"
    return (
        None if (value >= bound if side == "min" else value <= bound) else f"{wanted}, found {spell(value)}"
    )


def _numbers(numbers: Sequence[int]) -> str:
    listed = ", ".join(map(str, numbers[:_SHOWN_ROWS])) + (", ..." if len(numbers) > _SHOWN_ROWS else "")
    return f"row {listed}" if len(numbers) == 1 else f"rows {listed}"
