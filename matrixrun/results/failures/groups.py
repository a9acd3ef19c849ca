"""Groups a run's failures by cause, and finds the axis values that explain each group."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from matrixrun.core.cause import Cause
from matrixrun.core.plural import plural
from matrixrun.diagnose.signature import signature
from matrixrun.results.failures.conditions import AxisIndex, Condition, clause_text
from matrixrun.results.failures.rule_draft import draft_rule
from matrixrun.results.run import CellRecord, Run
from matrixrun.results.verdict import LEAK, Judgement


@dataclass(frozen=True, kw_only=True)
class FailureGroup:
    """The red cells that share a cause."""

    cause: Cause
    records: tuple[CellRecord, ...]
    explanation: str
    draft: str | None  # A rule in YAML. None for an `error` or a leak, which no rule can cover.


def failure_groups(
    run: Run, judged: Sequence[tuple[CellRecord, Judgement]] | None = None
) -> list[FailureGroup]:
    """Group the red cells that have a cause, largest group first. Pass `judged` to avoid judging again."""
    judged = judged or [(record, run.judgement(record)) for record in run.records.values()]
    groups: dict[tuple[bool, str], tuple[Cause, list[CellRecord]]] = {}
    for record, judgement in judged:
        if judgement.red and (cause := judgement.cause):
            can_have_rule = judgement.verdict != "error" and cause.type != LEAK
            _, records = groups.setdefault((can_have_rule, signature(cause)), (cause, []))
            records.append(record)
    if not groups:
        return []
    index = AxisIndex([record.cell for record, _ in judged])
    passed = index.to_bitset(
        record.cell for record, judgement in judged if judgement.verdict in ("passed", "xpassed")
    )
    suites: dict[str, int] = defaultdict(int)  # The set of each suite's cells.
    for record, _ in judged:
        suites[record.cell.suite] |= index.to_bitset([record.cell])
    results = []
    for (can_have_rule, _), (cause, records) in groups.items():
        cells = [record.cell for record in records]
        # A rule belongs to one suite, so cells of other suites are ignored.
        peers = sum(suites[suite] for suite in {cell.suite for cell in cells})
        condition = index.find_condition(cells, passed & peers)
        inconclusive = peers & ~passed & ~index.to_bitset(cells)
        strict = not condition.cells & passed & peers and not any(map(_some_round_passed, records))
        results.append(
            FailureGroup(
                cause=cause,
                records=tuple(records),
                explanation=_explain(condition, records, passed & peers, inconclusive, run.started.left_out),
                draft=draft_rule(condition.when, cause, strict=strict) if can_have_rule else None,
            )
        )
    return sorted(results, key=lambda group: -len(group.records))


def _some_round_passed(record: CellRecord) -> bool:
    """Whether a red cell passed in some round, which can happen with `repeat`."""
    return any(attempt.ending == "passed" for attempt in record.compared_attempts)


def _explain(
    condition: Condition, records: Sequence[CellRecord], passed: int, inconclusive: int, left_out: int
) -> str:
    """Describe the condition, and any gaps in the evidence. `passed` and `inconclusive` are bit sets."""
    if not passed:
        return "no cell passed, so the evidence is partial: nothing shows which settings matter"
    if exceptions := (condition.cells & passed).bit_count():
        if not condition.when:
            return "no simple condition on the axes separates these cells from those that passed"
        caveat = f"{plural(exceptions, 'cell')} of those passed"
        return f"fails only when {condition}, but the evidence is partial: {caveat}"
    caveats = []
    if unknown := (condition.cells & inconclusive).bit_count():
        caveats.append(f"{plural(unknown, 'cell')} of those did not run or ended in another way")
    if left_out:
        caveats.append(f"this run leaves out {plural(left_out, 'cell')} of the matrix")
    if condition.alternative:
        caveats.append(f"{clause_text(condition.alternative)} fits as well")
    if any(map(_some_round_passed, records)):
        caveats.append("some rounds passed")
    if caveats:
        return f"fails when {condition}, but the evidence is partial: {'; '.join(caveats)}"
    return f"fails exactly when {condition}"
