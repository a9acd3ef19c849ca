"""Places attempts on the page's timeline: on which tracks, and at what time."""

import bisect
from collections.abc import Iterable, Sequence
from typing import Any

from matrixrun.core.parts import Part
from matrixrun.report.html.string_table import format_value
from matrixrun.results.run import CellRecord, Run

_MAX_PAUSE_SECONDS = 10.0


class Tracks:
    """Numbers the tracks: one for each GPU, and one on each node for the parts that use no GPU."""

    def __init__(self, run: Run, records: Sequence[CellRecord]) -> None:
        self._indexes: dict[tuple[str, str | None], int] = {}
        self._node_order = {node.name: order for order, node in enumerate(run.started.nodes)}
        attempts = (attempt for record in records for attempt in record.attempts)
        if any(part.gpus for attempt in attempts for part in attempt.all_parts):
            # Give every GPU a track, so that an unused one shows as idle.
            for node in (node for node in run.started.nodes if node.gpus):
                self.indexes([Part(node=node.name, gpus=tuple(gpu.id for gpu in node.gpus))])

    def indexes(self, parts: Iterable[Part]) -> list[int]:
        places = dict.fromkeys((part.node, gpu) for part in parts for gpu in part.gpus or (None,))
        return [self._indexes.setdefault(place, len(self._indexes)) for place in places]

    def data(self) -> list[dict[str, Any]]:
        """Return each track's name, and a number by which to keep the tracks of a node together."""
        multi_node = len({node for node, _ in self._indexes}) > 1
        return [
            {
                "name": format_value(
                    (f"{node} " if multi_node else "") + ("CPU" if gpu is None else f"GPU {gpu}"), 60
                ),
                "order": self._node_order.setdefault(node, len(self._node_order)),
            }
            for node, gpu in self._indexes
        ]


class RunClock:
    """Converts times to seconds since the run's start, without a resumed run's pauses, which can be days."""

    def __init__(self, run: Run) -> None:
        busy_until = run.started.time
        self._segment_starts, self._segment_origins = [float("-inf")], [busy_until]
        if run.last_start != run.started.time:
            attempts = [attempt for record in run.records.values() for attempt in record.attempts]
            for start, end in sorted((attempt.start, attempt.end) for attempt in attempts):
                if start - busy_until > _MAX_PAUSE_SECONDS:
                    self._segment_starts.append(start)
                    self._segment_origins.append(self._segment_origins[-1] + start - busy_until)
                busy_until = max(busy_until, end)

    def since_start(self, time: float) -> float:
        return max(time - self._segment_origins[bisect.bisect_right(self._segment_starts, time) - 1], 0.0)
