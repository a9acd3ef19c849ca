"""Compares a cell's stored answers with those of its baseline."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matrixrun.cause.cause import Cause
from matrixrun.cell import outputs
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.model_driver import TOP_N
from matrixrun.cell.outputs import Answer
from matrixrun.cell.rows import Row, batches_of
from matrixrun.core.cell import Config, has_model
from matrixrun.core.events import CellCompared
from matrixrun.judge.answer_checks import Fault, show
from matrixrun.judge.check_settings import LEAST_COSINE, settings_of
from matrixrun.judge.checks import describe
from matrixrun.judge.run import CellRecord

_CONTEXT = 60
_SCORE_MARGIN = 0.03


def compare_cells(record: CellRecord, baseline: CellRecord | None, folder: Path) -> CellCompared:
    """Call once the cell has passed and its baseline, if the run has it, has finished."""
    key, wanted = record.cell.key, record.cell.baseline or ""
    name = wanted.removeprefix(f"{record.cell.suite}:")
    try:
        theirs = _answers(baseline, folder, f"the baseline {name}")
        ours = _answers(record, folder, "the cell")
    except _NoAnswers as missing:
        cause = Cause(type="MissingBaseline", message=str(missing), kind="mismatch")
        return CellCompared(cell=key, baseline=wanted, cause=cause, judged=False)
    if problem := difference(record.cell.config_with(record.attempts[-1].workarounds), ours, theirs):
        cause = Cause(type="Mismatch", message=f"{problem}; the baseline is {name}", kind="mismatch")
        return CellCompared(cell=key, baseline=wanted, cause=cause)
    return CellCompared(cell=key, baseline=wanted)


def difference(config: Config, ours: Sequence[Answer], theirs: Sequence[Answer]) -> str | None:
    found, wanted = ({answer.row: answer for answer in answers} for answers in (ours, theirs))
    settings = settings_of(config["workload"]) if has_model(config) else {}
    numbers = sorted({*found, *wanted})
    faults = {n: fault for n in numbers if (fault := _fault(settings, found.get(n), wanted.get(n)))}
    rows = _rows(config) if faults else {}
    wrong = [(rows.get(n) or Row(number=n, prompt="?"), fault) for n, fault in faults.items()]
    return describe(wrong, len(numbers))


class _NoAnswers(Exception):
    """The message says whose, and why."""


def _answers(record: CellRecord | None, folder: Path, who: str) -> list[Answer]:
    if record is None:
        raise _NoAnswers(f"{who} is not in this run")
    if not record.attempts or record.attempts[-1].ending == "skipped":
        raise _NoAnswers(f"{who} did not run")
    last = record.attempts[-1]
    if last.ending != "passed":
        raise _NoAnswers(f"{who} did not pass")
    try:
        if last.out and (answers := outputs.read(folder / last.out)):
            return answers
    except ValueError as error:
        raise _NoAnswers(f"{who} has a damaged {outputs.FILE}: {error}") from None
    except OSError:
        pass
    raise _NoAnswers(f"{who} stored no answers in {outputs.FILE}")


def _rows(config: Config) -> dict[int, Row]:
    """Only for their questions, so a mismatch stands even if their file has gone."""
    try:
        batches = batches_of(config["workload"]) if has_model(config) else []
    except WorkloadError:
        return {}
    return {row.number: row for batch in batches for row in batch.rows}


def _fault(settings: Mapping[str, Any], ours: Answer | None, theirs: Answer | None) -> Fault:
    if ours is None or theirs is None:
        return ("an answer", "none") if theirs else ("no answer", "one")
    if ours.vector or theirs.vector:
        return _vector_fault(settings, ours, theirs)
    if ours.token_ids and theirs.token_ids and ours.token_ids != theirs.token_ids:
        why = _why_apart(ours, theirs, None if "exact" in settings else settings.get("top_n", TOP_N))
    else:
        # Equal tokens can still be decoded wrongly.
        why = None if ours.text == theirs.text else "the text differs"
    if why is None:
        return None
    start = max(_shared(ours.text, theirs.text) - _CONTEXT, 0)
    wanted, found = (("..." if start else "") + show(each.text[start:]) for each in (theirs, ours))
    return wanted, f"{found} ({why})"


def _why_apart(ours: Answer, theirs: Answer, top_n: int | None) -> str | None:
    """Rounding can swap two tokens that are almost equally likely. From there on, nothing is comparable."""
    at = _shared(ours.token_ids, theirs.token_ids)
    lengths = f"{len(ours.token_ids)} tokens against {len(theirs.token_ids)}"
    if at in (len(ours.token_ids), len(theirs.token_ids)):
        return lengths
    place = f"token {at + 1} is {ours.token_ids[at]} against {theirs.token_ids[at]}"
    if top_n is None:
        return place
    for chooser, judge, whose in ((ours, theirs, "the baseline's"), (theirs, ours, "the cell's")):
        if len(judge.top_logprobs or ()) <= at:
            return f"{place}, and {whose} log-probabilities are missing"
        if chooser.token_ids[at] not in [token for token, _ in (judge.top_logprobs or [])[at][:top_n]]:
            return f"{place}, and {chooser.token_ids[at]} is not in {whose} top {top_n}"
    # Each may now stop where it likes, but neither may be cut off short of where the other got.
    shorter, longer = sorted((ours, theirs), key=lambda answer: len(answer.token_ids))
    cut_off = len(shorter.token_ids) < len(longer.token_ids) and shorter.finish_reason != "stop"
    return lengths if cut_off else None


def _shared(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of their common start."""
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _vector_fault(settings: Mapping[str, Any], ours: Answer, theirs: Answer) -> Fault:
    if len(ours.vector) != len(theirs.vector):
        return f"{len(theirs.vector)} numbers", str(len(ours.vector))
    if ours.text != theirs.text:
        return show(theirs.text), show(ours.text)
    if ours.vector == theirs.vector:
        return None
    least = settings.get("cosine", LEAST_COSINE)
    cosine = ours.cosine(theirs)
    if "exact" in settings:
        return "the same numbers", f"others, with a cosine of {cosine:.6f}"
    if not cosine >= least:
        return f"a cosine of at least {least:g}", f"{cosine:.6f}"
    # Two scores that are not chances, such as a reranker's, point the same way however far apart they are.
    (score, *others), (wanted, *_) = ours.vector, theirs.vector
    is_near = others or math.isclose(score, wanted, rel_tol=_SCORE_MARGIN, abs_tol=_SCORE_MARGIN)
    return None if is_near else (f"a score near {wanted:g}", f"{score:g}")
