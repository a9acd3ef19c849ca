"""Combines the results of an attempt's parts into one, whose cause is the first real fault in any of them."""

import dataclasses
from typing import NamedTuple

from matrixrun.node.messages import TaskResult
from matrixrun.runner.parts import RunningPart, RunningParts

# A companion with such a cause could never have served, however soon the other parts finished.
_KINDS_OF_NO_START = ("config", "dependency")


class _Ended(NamedTuple):
    part: RunningPart
    result: TaskResult

    @property
    def decided_at(self) -> float:
        """When the part had its fault or finished its work, by the runner's clock."""
        return (self.result.decided_at or self.result.end) - self.part.clock_offset

    @property
    def is_companion(self) -> bool:
        return self.part.request.part.companion


def combine_results(parts: RunningParts) -> TaskResult:
    """Return the attempt's result. Its id, log and stacks are those of the part that decided it."""
    ended = [_Ended(part, _final_result(part, part.result)) for part in parts.all if part.result]
    if len(ended) == 1:
        return ended[0].result
    leader = next(one for one in ended if one.part is parts.leader)
    late = _late_failures(ended)
    faults = [one for one in ended if one not in late and _has_fault(one)]
    if any(map(_failed_by_itself, faults)):
        faults = [one for one in faults if one.result.ending != "skipped"]
    unfinished = [one for one in ended if one not in late and one.result.ending != "passed"]
    deciding = min(faults, key=_blame_order, default=next(iter(unfinished), leader))
    result = deciding.result
    cause = result.cause and dataclasses.replace(result.cause, part=str(deciding.part.place))
    results = [one.result for one in ended]
    return dataclasses.replace(
        result,
        # The error that a part logged before it was ended is now known to have been a fault.
        ending="failed" if cause and result.ending == "interrupted" else result.ending,
        cause=cause,
        start=min(one.result.start - one.part.clock_offset for one in ended),
        end=max(one.result.end - one.part.clock_offset for one in ended),
        phase=leader.result.phase,
        warm=any(one.warm for one in results),
        seeded=any(one.seeded for one in results),
        slowdowns=tuple(dict.fromkeys(slowdown for one in results for slowdown in one.slowdowns)),
        leaks=tuple(
            dataclasses.replace(leak, detail=f"{part.place}: {leak.detail}")
            for part, one in ended
            for leak in one.leaks
        ),
        # The one note of a skipped attempt is its reason.
        notes=result.notes if result.ending == "skipped" else _notes(ended, deciding, late),
        metrics=_metrics(results, leader.result),
        processor=leader.result.processor,
        has_out=leader.result.has_out,
        lost_gpus={gpu: fault for one in results for gpu, fault in one.lost_gpus.items()},
    )


def _final_result(part: RunningPart, result: TaskResult) -> TaskResult:
    if part.unreachable and result.ending != "error":
        return dataclasses.replace(result, ending="error", cause=part.unreachable)
    return result


def _late_failures(ended: list[_Ended]) -> list[_Ended]:
    """Return the companions that failed only after the others' work was done, as a follower does."""
    working = [one for one in ended if not one.is_companion]
    if any(one.result.ending != "passed" for one in working):
        return []
    done_at = max(one.decided_at for one in working)
    unfinished = [one for one in ended if one.result.ending != "passed"]
    late = [one for one in unfinished if one.decided_at >= done_at or not _has_fault(one)]
    return [one for one in late if not (one.result.cause and one.result.cause.kind in _KINDS_OF_NO_START)]


def _failed_by_itself(one: _Ended) -> bool:
    """Whether the part failed in a way that another part's skip does not explain."""
    return one.result.ending in ("failed", "timeout") and one.result.cause_class != "symptom"


def _has_fault(one: _Ended) -> bool:
    """Whether the part did not pass, for a reason other than that it was told to end."""
    if one.result.ending == "interrupted":
        return one.result.decided_at is not None or one.part.told_to_end is None
    return one.result.ending != "passed"


def _blame_order(one: _Ended) -> tuple[int, int, float]:
    """Sort key that puts first the fault that explains the others. Among equals, that is the earliest."""
    result = one.result
    if result.ending == "error" or (result.ending == "interrupted" and not result.cause):
        level = 0  # The loss of a node or a supervisor is noticed only after what it does to the other parts.
    elif result.cause_class == "root":
        level = 2 if result.ending == "interrupted" else 1  # A part that ran on may have handled its error.
    else:
        level = 3 if result.cause_class == "symptom" else 4
    order = 0
    if result.ending == "timeout" and one.is_companion:
        # The others wait for a companion that is still loading. Any other companion waits for them.
        order = -1 if result.phase == "load" else 1
    return level, order, one.decided_at


def _notes(ended: list[_Ended], deciding: _Ended, late: list[_Ended]) -> tuple[str, ...]:
    notes = [f"{part.place}: {note}" for part, result in ended for note in result.notes]
    for one in ended:
        if one.result.cause and one is not deciding:
            when = "after the work was done" if one in late else "too"
            notes.append(f"{one.part.place} failed {when}: {str(one.result.cause).splitlines()[0]}")
    return tuple(notes)


def _metrics(results: list[TaskResult], leading: TaskResult) -> dict[str, float]:
    metrics = {name: value for result in (*results, leading) for name, value in result.metrics.items()}
    metrics["cpu_seconds"] = round(sum(result.metrics.get("cpu_seconds", 0) for result in results), 3)
    # The history reserves a peak for each part, so the largest stands for all.
    for name in ("peak_memory", "peak_gpu_memory"):
        if name in metrics:
            metrics[name] = max(result.metrics.get(name, 0) for result in results)
    return metrics
