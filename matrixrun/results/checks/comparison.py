"""Compares a cell's stored answers with those of its baseline cell."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from matrixrun.cell import outputs
from matrixrun.cell.driver import driver_traits
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.model_driver import TOP_N
from matrixrun.cell.outputs import Answer
from matrixrun.cell.workload.rows import Row, load_batches, with_cwd
from matrixrun.cell.workload.scorers import parse_arguments
from matrixrun.core.attempt import Attempt
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.events import CellCompared
from matrixrun.core.masking import Masker
from matrixrun.results.checks.answer_checks import Mismatch
from matrixrun.results.checks.evaluate import describe_mismatches
from matrixrun.results.checks.prompt_logprobs import compare_prompt_logprobs
from matrixrun.results.checks.quoting import masked, masking, quote
from matrixrun.results.checks.settings import MIN_COSINE, Checks, parse_checks
from matrixrun.results.verdict import last_of_each_round

Answers = Mapping[tuple[int, int], Answer]  # By the row's number and the answer's index.

_CONTEXT_CHARACTERS = 60
_SCORE_MARGIN = 0.03


class StoredAnswers(NamedTuple):
    """One side of a comparison."""

    attempt: Attempt | None  # None if the cell did not run.
    masker: Masker  # The masker for the secrets that the node masked in the answers.


class Difference(NamedTuple):
    """What a comparison makes of two answers that are not the same."""

    agrees: bool
    reason: str  # A sentence.


def find_baseline_attempt(attempts: Sequence[Attempt], round: int) -> Attempt | None:
    """Return the baseline cell's pass in this round, or else its latest pass, or else its last attempt."""
    return max(
        last_of_each_round(attempts),
        key=lambda attempt: (attempt.ending == "passed", attempt.round == round, attempt.round),
        default=None,
    )


def compare_attempts(
    cell: Cell, own: StoredAnswers, baseline: StoredAnswers | None, folder: Path, cwd: Path
) -> CellCompared:
    """Compare a passed attempt with one of the baseline cell. `baseline` is None if it is not in the run."""
    assert own.attempt and cell.baseline
    name = cell.baseline.removeprefix(f"{cell.suite}:")
    agreed = CellCompared(cell=cell.key, baseline=cell.baseline, attempt=own.attempt.number)
    try:
        if baseline is None:
            raise _NoAnswers(f"the baseline {name} is not in this run")
        expected = _load_answers(baseline, folder, f"the baseline {name}")
        actual = _load_answers(own, folder, "the cell")
    except _NoAnswers as missing:
        cause = Cause(type="MissingBaseline", message=str(missing), kind="mismatch")
        return replace(agreed, cause=cause, judged=False)
    config = with_cwd(CellConfig(cell.config_with(own.attempt.workarounds)), cwd)
    with masking(own.masker, baseline.masker):
        problem = compare_answers(config, actual, expected)
    if problem is None:
        return agreed
    cause = Cause(type="Mismatch", message=f"{problem}; the baseline is {name}", kind="mismatch")
    return replace(agreed, cause=cause)


def compare_answers(config: CellConfig, actual: Sequence[Answer], expected: Sequence[Answer]) -> str | None:
    """Describe how the cell's answers differ from the baseline's, or return None if they agree."""
    own, other = index_answers(actual), index_answers(expected)
    checks = parse_checks(config.workload)
    keys = sorted({*own, *other})
    mismatches = {key: _compare_answer(checks, own.get(key), other.get(key)) for key in keys}
    rows = _load_rows(config) if any(mismatches.values()) else {}
    failed = []
    for (number, _), mismatch in mismatches.items():
        if mismatch:
            row = rows.get(number) or Row(number=number, prompt="?")
            if not earlier_turn_differs(own, other, number, row.turn):
                failed.append((row, mismatch))
    return describe_mismatches(failed, len(keys))


def index_answers(answers: Sequence[Answer]) -> Answers:
    return {(answer.row, answer.index): answer for answer in answers}


def earlier_turn_differs(own: Answers, other: Answers, row: int, turn: int) -> bool:
    """The next turn is asked after the first answer, so where those differ the questions do too."""
    keys = ((earlier, 0) for earlier in range(max(row - turn + 1, 0), row))
    return any(key in own and key in other and own[key].text != other[key].text for key in keys)


def explain_difference(checks: Checks, actual: Answer | None, expected: Answer | None) -> Difference | None:
    """Say why an answer disagrees with the baseline's, or why it agrees though it differs."""
    if mismatch := _compare_answer(checks, actual, expected):
        return Difference(False, "The comparison expected {}, and found {}.".format(*mismatch))
    assert actual and expected
    if actual.vector != expected.vector:
        needed = checks.cosine or MIN_COSINE
        return Difference(True, f"The cosine is {actual.cosine(expected):.6f}, and {needed:g} is enough.")
    if actual.describe() == expected.describe():
        return None
    if actual.token_ids and expected.token_ids and not _have_same_tokens(actual, expected):
        token, top_n = common_prefix_length(actual.token_ids, expected.token_ids) + 1, checks.top_n or TOP_N
        return Difference(
            True,
            f"They first differ at token {token}, where each one's choice is in the other's"
            f" top {top_n}. Rounding can decide such a near tie, so the rest is not compared.",
        )
    return Difference(True, "The tool calls have the same arguments, written in another way.")


class _NoAnswers(Exception):
    """A cell has no answers to compare. The message names the cell and the reason."""


def _load_answers(stored: StoredAnswers, folder: Path, subject: str) -> list[Answer]:
    attempt = stored.attempt
    if attempt is None or attempt.ending == "skipped":
        raise _NoAnswers(f"{subject} did not run")
    if attempt.ending != "passed":
        raise _NoAnswers(f"{subject} did not pass")
    try:
        if attempt.out and (answers := outputs.read(folder / attempt.out, stored.masker.unmask_json)):
            return answers
    except ValueError as error:
        raise _NoAnswers(f"{subject} has a damaged {outputs.FILE}: {error}") from None
    except OSError:
        pass
    raise _NoAnswers(f"{subject} stored no answers in {outputs.FILE}")


def _load_rows(config: CellConfig) -> dict[int, Row]:
    """Load the rows, only to quote their prompts. If their file is gone, the mismatch is still reported."""
    try:
        batches = load_batches(config.workload) if driver_traits(config.driver).needs_model else []
    except WorkloadError:
        return {}
    return {row.number: row for batch in batches for row in batch.rows}


def _compare_answer(checks: Checks, actual: Answer | None, expected: Answer | None) -> Mismatch:
    if actual is None or expected is None:
        return ("an answer", "none") if expected else ("no answer", "one")
    if actual.vector or expected.vector:
        return _compare_vectors(checks, actual, expected)
    if checks.prompt_logprobs and (
        mismatch := compare_prompt_logprobs(actual, expected, checks.prompt_logprobs)
    ):
        return mismatch
    if actual.token_ids and expected.token_ids and not _have_same_tokens(actual, expected):
        top_n = None if checks.exact else checks.top_n or TOP_N
        reason = _compare_tokens(actual, expected, top_n)
    else:
        # Equal tokens can still be decoded wrongly.
        reason = None if actual.text == expected.text else "the text differs"
        if _calls(actual) != _calls(expected):
            return quote(expected.describe()), f"{quote(actual.describe())} (the tool calls differ)"
    if reason is None:
        return None
    start = max(common_prefix_length(masked(actual.text), masked(expected.text)) - _CONTEXT_CHARACTERS, 0)
    return quote(expected.text, start), f"{quote(actual.text, start)} ({reason})"


def _have_same_tokens(one: Answer, other: Answer) -> bool:
    """Allow for the token that ends an answer, which has no text. llama.cpp leaves it out of a stream."""
    shorter, longer = sorted((one.token_ids, other.token_ids), key=len)
    ended_alike = one.finish_reason == other.finish_reason == "stop" and one.text == other.text
    return shorter == longer or (ended_alike and shorter == longer[:-1])


def _calls(answer: Answer) -> list[tuple[str, object]]:
    """Return the tool calls with their arguments parsed, since each parser spaces them in its own way."""
    parsed = ((call, parse_arguments(call)) for call in answer.tool_calls)
    return [
        (call["name"], call["arguments"] if arguments is None else arguments) for call, arguments in parsed
    ]


def _compare_tokens(actual: Answer, expected: Answer, top_n: int | None) -> str | None:
    """Explain why two different token sequences disagree, or return None if they split at a near tie.

    Rounding can swap two almost equally likely tokens, and the tokens after that are not comparable.
    """
    index = common_prefix_length(actual.token_ids, expected.token_ids)
    lengths = f"{len(actual.token_ids)} tokens against {len(expected.token_ids)}"
    if index in (len(actual.token_ids), len(expected.token_ids)):
        return lengths
    divergence = f"token {index + 1} is {actual.token_ids[index]} against {expected.token_ids[index]}"
    if top_n is None:
        return divergence
    for answer, other, whose in ((actual, expected, "the baseline's"), (expected, actual, "the cell's")):
        if len(other.top_logprobs or ()) <= index:
            return f"{divergence}, and {whose} log-probabilities are missing"
        if answer.token_ids[index] not in [token for token, _ in (other.top_logprobs or [])[index][:top_n]]:
            return f"{divergence}, and {answer.token_ids[index]} is not in {whose} top {top_n}"
    # After a near tie either answer may stop by itself, but the shorter one must not be truncated.
    shorter, longer = sorted((actual, expected), key=lambda answer: len(answer.token_ids))
    cut_off = len(shorter.token_ids) < len(longer.token_ids) and shorter.finish_reason != "stop"
    return lengths if cut_off else None


def common_prefix_length(one: Sequence[object], other: Sequence[object]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _compare_vectors(checks: Checks, actual: Answer, expected: Answer) -> Mismatch:
    if len(actual.vector) != len(expected.vector):
        return f"{len(expected.vector)} numbers", str(len(actual.vector))
    if actual.text != expected.text:
        return quote(expected.text), quote(actual.text)
    if actual.vector == expected.vector:
        return None
    min_cosine = checks.cosine or MIN_COSINE
    cosine = actual.cosine(expected)
    if checks.exact:
        return "the same numbers", f"others, with a cosine of {cosine:.6f}"
    if not cosine >= min_cosine:
        return f"a cosine of at least {min_cosine:g}", f"{cosine:.6f}"
    # Cosine ignores magnitude, so a single score, such as a reranker's, is also compared by value.
    (score, *others), (expected_score, *_) = actual.vector, expected.vector
    is_near = others or math.isclose(score, expected_score, rel_tol=_SCORE_MARGIN, abs_tol=_SCORE_MARGIN)
    return None if is_near else (f"a score near {expected_score:g}", f"{score:g}")
