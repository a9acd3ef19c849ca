"""A run's failures by cause, each with the cells that it strikes and a rule for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from matrixrun.cause.cause import Cause
from matrixrun.cause.grouping import signature
from matrixrun.core.plural import plural
from matrixrun.judge.draft import draft_rule
from matrixrun.judge.run import CellRecord, Run
from matrixrun.judge.separation import Condition, Table, When, clause_text
from matrixrun.judge.verdict import LEAK, Judgement


@dataclass(frozen=True, kw_only=True)
class FailureGroup:
    """`draft` is None where no rule could excuse the failure: an error of the run, or a leak."""

    cause: Cause
    records: tuple[CellRecord, ...]
    explanation: str
    when: When
    draft: str | None


def failure_groups(
    run: Run, judged: Sequence[tuple[CellRecord, Judgement]] | None = None
) -> list[FailureGroup]:
    """The red cells that have a cause, the largest group first. `judged` saves judging them again."""
    judged = judged or [(record, run.judgement(record)) for record in run.records.values()]
    groups: dict[tuple[bool, str], tuple[Cause, list[CellRecord]]] = {}
    for record, judgement in judged:
        if judgement.red and (cause := judgement.cause):
            excusable = judgement.verdict != "error" and cause.type != LEAK
            groups.setdefault((excusable, signature(cause)), (cause, []))[1].append(record)
    if not groups:
        return []
    table = Table([record.cell for record, _ in judged])
    passed = table.set_of(record.cell for record, j in judged if j.verdict in ("passed", "xpassed"))
    names = {record.cell.suite for record, _ in judged}
    suites = {name: table.set_of(r.cell for r, _ in judged if r.cell.suite == name) for name in names}
    found = []
    for (excusable, _), (cause, records) in groups.items():
        cells = [record.cell for record in records]
        # A rule goes into a suite, so the cells of other suites are no evidence.
        peers = sum(suites[suite] for suite in {cell.suite for cell in cells})
        condition = table.separate(cells, passed & peers)
        silent = peers & ~passed & ~table.set_of(cells)
        strict = not condition.cells & passed & peers and not any(map(_ever_passed, records))
        found.append(
            FailureGroup(
                cause=cause,
                records=tuple(records),
                explanation=_explanation(condition, records, passed & peers, silent, run.started.left_out),
                when=condition.when,
                draft=draft_rule(condition.when, cause, strict=strict) if excusable else None,
            )
        )
    return sorted(found, key=lambda group: -len(group.records))


def _ever_passed(record: CellRecord) -> bool:
    """With `repeat`, a red cell may have rounds that passed."""
    return record.comparison is None and any(attempt.ending == "passed" for attempt in record.attempts)


def _explanation(
    condition: Condition, records: Sequence[CellRecord], passed: int, silent: int, left_out: int
) -> str:
    if not passed:
        return "no cell passed, so the evidence is partial: nothing shows which settings matter"
    if exceptions := (condition.cells & passed).bit_count():
        if not condition.when:
            return "no simple condition on the axes tells these cells from those that passed"
        doubt = f"{plural(exceptions, 'cell')} of those passed"
        return f"fails only when {condition}, but the evidence is partial: {doubt}"
    doubts = []
    if unknown := (condition.cells & silent).bit_count():
        doubts.append(f"{plural(unknown, 'cell')} of those did not run or ended in another way")
    if left_out:
        doubts.append(f"this run leaves out {plural(left_out, 'cell')} of the matrix")
    if condition.rival:
        doubts.append(f"{clause_text(condition.rival)} fits as well")
    if any(map(_ever_passed, records)):
        doubts.append("some rounds passed")
    if doubts:
        return f"fails when {condition}, but the evidence is partial: {'; '.join(doubts)}"
    return f"fails exactly when {condition}"
