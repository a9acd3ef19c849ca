"""Starts the parts of one attempt together, and ends the rest once one has not passed."""

import dataclasses
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from matrixrun.cell.parts import PartAddress
from matrixrun.core.attempt import EndedPart
from matrixrun.core.cause import Cause
from matrixrun.core.config import CellConfig
from matrixrun.core.parts import MAIN_ROLE, Part
from matrixrun.node.messages import TaskRequest, TaskResult
from matrixrun.node.part_messages import EndPart, EndReason, PartReady, PartSilence, StartPart
from matrixrun.runner.retries import NODE_LOST

Orders = list[tuple[str, StartPart | EndPart]]  # Each with the name of its node.


@dataclass
class RunningPart:
    """One part of an attempt, and what its node has said about it."""

    place: Part
    request: TaskRequest
    address: PartAddress | None = None
    clock_offset: float = 0.0  # How far its node's clock is known to be ahead of the runner's.
    is_silent: bool = False
    told_to_end: EndReason | None = None
    unreachable: Cause | None = None  # Set if its node stopped answering, even if it answers again.
    result: TaskResult | None = None


class RunningParts:
    """The parts of one attempt. Each `on_` method returns the orders that follow from its message."""

    def __init__(self, parts: Sequence[RunningPart], leader: RunningPart, sent_at: float) -> None:
        self.all, self.leader, self._sent_at = parts, leader, sent_at
        self._by_id = {part.request.id: part for part in parts}

    @classmethod
    def of_task(cls, request: TaskRequest, node: str) -> "RunningParts":
        """Return one task as an attempt's only part, as when a failed prefetch stands for the attempt."""
        part = RunningPart(Part(node=node), request)
        return cls([part], part, 0.0)

    def __getitem__(self, task_id: int) -> RunningPart:
        return self._by_id[task_id]

    @property
    def running(self) -> list[RunningPart]:
        return [part for part in self.all if part.result is None]

    @property
    def named(self) -> Sequence[RunningPart]:
        """The parts that events list. One part without a role is described by its attempt."""
        return self.all if len(self.all) > 1 or self.leader.place.role != MAIN_ROLE else ()

    def on_ready(self, message: PartReady, now: float) -> Orders:
        part = self[message.id]
        part.address = message.address
        # The node read its clock between these two times. If that is possible, the clocks are taken to agree.
        part.clock_offset = message.time - min(max(message.time, self._sent_at), now)
        addresses = [
            part.address for part in self.all if part.address and not (part.result or part.told_to_end)
        ]
        if len(addresses) < len(self.all):
            return []
        token = secrets.token_hex(16)
        return [(part.place.node, StartPart(part.request.id, addresses, token)) for part in self.all]

    def on_silence(self, message: PartSilence) -> Orders:
        self[message.id].is_silent = message.is_silent
        return self._end_if_silent()

    def on_result(self, result: TaskResult) -> Orders:
        self[result.id].result = result
        working = (part for part in self.all if not part.request.part.companion)
        if all(part.result and part.result.ending == "passed" for part in working):
            return self._end("done")
        return self._end_if_silent() if result.ending == "passed" else self._end("failure")

    def on_unresponsive(self, node: str, seconds: float) -> Orders:
        """End the parts on other nodes after `timeout.grace`.

        The attempt itself lasts until the node answers or is lost, so that no retry runs beside its part.
        """
        there = [part for part in self.running if part.place.node == node and not part.unreachable]
        others = [part for part in self.running if part.place.node != node and not part.told_to_end]
        grace = CellConfig(self.leader.request.config).timeout.grace
        if not (there and others and grace and seconds > grace):
            return []
        message = f"node {node} did not answer for {seconds:.0f} s (timeout.grace)"
        for part in there:
            part.unreachable = Cause(type=NODE_LOST, message=message, kind="network")
        return self._end("failure")

    def ended(self) -> tuple[EndedPart, ...]:
        return tuple(_ended_part(part, part.result) for part in self.named if part.result)

    def _end_if_silent(self) -> Orders:
        return self._end("silence") if all(part.is_silent for part in self.running) else []

    def _end(self, reason: EndReason) -> Orders:
        # A part that is shutting down ignores a failure, so only its silence can still end it.
        parts = [
            part
            for part in self.running
            if part.told_to_end is None or (part.told_to_end, reason) == ("failure", "silence")
        ]
        for part in parts:
            part.told_to_end = reason
        return [(part.place.node, EndPart(part.request.id, reason)) for part in parts]


def _ended_part(part: RunningPart, result: TaskResult) -> EndedPart:
    prefix = part.request.path_prefix
    return EndedPart(
        **dataclasses.asdict(part.place),
        ending=result.ending,
        log=f"{prefix}.log" if result.has_log else None,
        out=prefix if result.has_out else None,
        stacks=f"{prefix}.stacks.txt" if result.has_stacks else None,
    )
