"""Draws a schedule as a text chart: one row for each GPU, and extra rows for cells that use no GPU."""

import heapq
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from matrixrun.core.events import Slot
from matrixrun.core.machine import Node
from matrixrun.report.text import format_duration, printable

_MAX_ROWS = 32
_MAX_NAME_LENGTH = 24
# A cell's start, end and number.
_Span = tuple[float, float, int]


def render_timeline(
    slots: Mapping[int, Slot], nodes: Sequence[Node], makespan: float, width: int
) -> list[str]:
    """Return the chart's lines. `slots` is keyed by each cell's number in the plan's listing."""
    if not makespan:
        return []
    rows = _group_into_rows(slots, nodes)
    shown = rows[:_MAX_ROWS]
    margin = max(len(name) for name, _ in shown)
    columns = max(width - margin - 5, 20)
    bars = [_draw_bar(spans, columns / makespan, columns) for _, spans in shown]
    lines = [f"  {name:<{margin}} |{bar}|" for (name, _), bar in zip(shown, bars, strict=True)]
    lines.append(f"  {'':<{margin}} 0{format_duration(makespan):>{columns + 1}}")
    if len(rows) > len(shown):
        lines.append(f"  ... and {len(rows) - len(shown):,} more rows")
    legend = {"[": "[N== cell N", "#": "# several or brief cells", ".": ". idle"}
    lines.append("  " + "   ".join(text for mark, text in legend.items() if any(mark in bar for bar in bars)))
    return lines


def _group_into_rows(slots: Mapping[int, Slot], nodes: Sequence[Node]) -> list[tuple[str, list[_Span]]]:
    spans: dict[tuple[str, str | None], list[_Span]] = defaultdict(list)
    for number, slot in slots.items():
        # Parts that share a GPU, or the cores of a node, are drawn as one.
        for row in {(part.node, gpu) for part in slot.all_parts for gpu in part.gpus or (None,)}:
            spans[row].append((slot.start, slot.end, number))
    uses_gpus = any(gpu is not None for _, gpu in spans)
    rows = []
    for node in nodes:
        prefix = f"{_short_name(node.name)} " if len(nodes) > 1 else ""
        if uses_gpus:
            rows += [(f"{prefix}GPU {_short_name(gpu.id)}", spans[node.name, gpu.id]) for gpu in node.gpus]
        rows += [
            (f"{prefix}CPU lane {n}", lane) for n, lane in enumerate(_pack_lanes(spans[node.name, None]), 1)
        ]
    return rows


def _pack_lanes(spans: list[_Span]) -> list[list[_Span]]:
    """Pack the spans into as few non-overlapping lanes as possible."""
    lanes: list[list[_Span]] = []
    lane_ends: list[tuple[float, int]] = []
    for span in sorted(spans):
        if lane_ends and lane_ends[0][0] <= span[0]:
            lane = heapq.heappop(lane_ends)[1]
        else:
            lane = len(lanes)
            lanes.append([])
        lanes[lane].append(span)
        heapq.heappush(lane_ends, (span[1], lane))
    return lanes


def _draw_bar(spans: list[_Span], scale: float, columns: int) -> str:
    bar = ["."] * columns
    narrow_columns = []
    for start, end, number in spans:
        left, right = round(start * scale), round(end * scale)
        if right - left < 2:
            narrow_columns.append(min(left, columns - 1))
            continue
        label = f"[{number}" if len(str(number)) < right - left else "["
        for column, mark in enumerate(label.ljust(right - left, "="), left):
            bar[column] = mark if bar[column] == "." else "#"
    for column in narrow_columns:
        if bar[column] == ".":
            bar[column] = "#"
    # Erase a number that is partly covered, since the rest of it would name the wrong cell.
    return re.sub(r"\d+(?=#)|(?<=#)\d+", lambda number: "#" * len(number[0]), "".join(bar))


def _short_name(name: str) -> str:
    text = printable(name)
    return text if len(text) <= _MAX_NAME_LENGTH else f"{text[:12]}..{text[-10:]}"
