"""A schedule as text: a row per GPU, and a row per lane for the cells without one."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence

from matrixrun.core.events import Slot
from matrixrun.core.machine import Node
from matrixrun.report.text import duration, printable

_MOST_ROWS = 32
_MOST_NAME = 24
# A cell's start, end and number.
_Span = tuple[float, float, int]


def timeline(slots: Mapping[int, Slot], nodes: Sequence[Node], makespan: float, width: int) -> list[str]:
    """`slots` go by the numbers that the cells are listed under."""
    if not makespan:
        return []
    rows = _rows(slots, nodes)
    shown = rows[:_MOST_ROWS]
    margin = max(len(name) for name, _ in shown)
    columns = max(width - margin - 5, 20)
    bars = [_bar(spans, columns / makespan, columns) for _, spans in shown]
    lines = [f"  {name:<{margin}} |{bar}|" for (name, _), bar in zip(shown, bars, strict=True)]
    lines.append(f"  {'':<{margin}} 0{duration(makespan):>{columns + 1}}")
    if len(rows) > len(shown):
        lines.append(f"  ... and {len(rows) - len(shown):,} more rows")
    marks = {"[": "[3== cell 3", "#": "# several or brief cells", ".": ". idle"}
    lines.append("  " + "   ".join(text for mark, text in marks.items() if any(mark in bar for bar in bars)))
    return lines


def _rows(slots: Mapping[int, Slot], nodes: Sequence[Node]) -> list[tuple[str, list[_Span]]]:
    spans: dict[tuple[str, str | None], list[_Span]] = defaultdict(list)
    for number, slot in slots.items():
        for gpu in slot.gpus or (None,):
            spans[slot.node, gpu].append((slot.start, slot.end, number))
    uses_gpus = any(gpu is not None for _, gpu in spans)
    rows = []
    for node in nodes:
        prefix = f"{_short(node.name)} " if len(nodes) > 1 else ""
        if uses_gpus:
            rows += [(f"{prefix}GPU {_short(gpu.id)}", spans[node.name, gpu.id]) for gpu in node.gpus]
        rows += [(f"{prefix}CPU lane {n}", lane) for n, lane in enumerate(_lanes(spans[node.name, None]), 1)]
    return rows


def _lanes(spans: list[_Span]) -> list[list[_Span]]:
    """As few rows as hold these cells without overlap."""
    lanes: list[list[_Span]] = []
    free: list[tuple[float, int]] = []
    for span in sorted(spans):
        if free and free[0][0] <= span[0]:
            lane = heapq.heappop(free)[1]
        else:
            lane = len(lanes)
            lanes.append([])
        lanes[lane].append(span)
        heapq.heappush(free, (span[1], lane))
    return lanes


def _bar(spans: list[_Span], scale: float, columns: int) -> str:
    bar = ["."] * columns
    slivers = []
    for start, end, number in spans:
        left, right = round(start * scale), round(end * scale)
        if right - left < 2:
            slivers.append(min(left, columns - 1))
            continue
        label = f"[{number}" if len(str(number)) < right - left else "["
        for column, mark in enumerate(label.ljust(right - left, "="), left):
            bar[column] = mark if bar[column] == "." else "#"
    for column in slivers:
        if bar[column] == ".":
            bar[column] = "#"
    # Half a number would name the wrong cell.
    for column in range(columns - 2, -1, -1):
        if bar[column + 1] == "#" and bar[column].isdigit():
            bar[column] = "#"
    for column in range(1, columns):
        if bar[column - 1] == "#" and bar[column].isdigit():
            bar[column] = "#"
    return "".join(bar)


def _short(name: str) -> str:
    text = printable(name)
    return text if len(text) <= _MOST_NAME else f"{text[:12]}..{text[-10:]}"
