"""Renders the output of `matrixrun plan`, as text and as JSON."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from matrixrun.core.accelerators import accelerator
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.events import CellSkipped
from matrixrun.core.machine import Node
from matrixrun.core.parts import Part
from matrixrun.core.plural import plural
from matrixrun.core.units import format_size
from matrixrun.report.text import format_duration, printable
from matrixrun.report.timeline import render_timeline
from matrixrun.scheduler.demand import Demand, compute_demand
from matrixrun.scheduler.schedule import Schedule

FORMAT = 1
_MAX_CELLS = 200
_MAX_GROUPS = 20
_MAX_RANGES = 8
_MAX_ID_COLUMN = 72


def plan_json(cells: Sequence[Cell], skips: Mapping[str, CellSkipped], schedule: Schedule) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "makespan": schedule.makespan,
        "lower_bound": schedule.lower_bound,
        "cells": [_cell_json(cell, skips, schedule) for cell in cells],
    }


def plan_text(
    cells: Sequence[Cell],
    skips: Mapping[str, CellSkipped],
    schedule: Schedule,
    nodes: Sequence[Node],
    notes: Mapping[str, Sequence[str]],
    width: int,
) -> str:
    """Render the plan. `notes` are extra lines by cell key. Only the timeline is limited to `width`."""
    numbered = dict(enumerate(cells, 1))
    slots = {n: slot for n, cell in numbered.items() if (slot := schedule.slots.get(cell.key))}
    heading = f"{plural(len(cells), 'cell')}: {len(slots):,} to run, {len(cells) - len(slots):,} skipped"
    sections = [
        [f"{heading}, on {_format_hardware(nodes)}"],
        list(_cell_lines(cells[:_MAX_CELLS], len(cells), skips, schedule, notes)),
        _group_section("Skipped among those", _unlisted_skips(cells, skips)),
        _group_section("Adjusted", _adjustments(numbered)),
        _group_section("Rules", _cells_by_rule(numbered)),
        render_timeline(slots, nodes, schedule.makespan, width),
        [
            f"Predicted time {format_duration(schedule.makespan)}, "
            f"lower bound {format_duration(schedule.lower_bound)}"
        ],
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _cell_json(cell: Cell, skips: Mapping[str, CellSkipped], schedule: Schedule) -> dict[str, Any]:
    key = cell.key
    skip, slot, job = skips.get(key), schedule.slots.get(key), schedule.jobs.get(key)
    demand = job.demand if job else compute_demand(CellConfig(cell.config))
    return {
        "suite": cell.suite,
        "id": cell.id,
        "axes": dict(cell.axes),
        "skip": skip.reason if skip else None,
        "start": slot.start if slot else None,
        "end": slot.end if slot else None,
        "node": slot.node if slot else None,
        "gpus": list(slot.gpus) if slot else [],
        "parts": [_part_json(part) for part in slot.all_parts] if slot else [],
        "resources": {
            "gpus": demand.total_gpus,
            "gpu_memory": demand.gpu_memory,
            **({"gpu_type": demand.gpu_type} if demand.gpu_type else {}),
            "cpus": demand.cpus,
            "memory": demand.memory,
        },
        "rules": [rule.name for rule in cell.rules],
        "adjusted": dict(cell.adjusted),
    }


def _part_json(part: Part) -> dict[str, Any]:
    return {"role": part.role, "rank": part.rank, "node": part.node, "gpus": list(part.gpus)}


def _cell_lines(
    cells: Sequence[Cell],
    total: int,
    skips: Mapping[str, CellSkipped],
    schedule: Schedule,
    notes: Mapping[str, Sequence[str]],
) -> Iterator[str]:
    several_suites = len({cell.suite for cell in cells}) > 1
    names = [printable(cell.key if several_suites else cell.id or cell.suite) for cell in cells]
    column = max((len(name) for name in names if len(name) <= _MAX_ID_COLUMN), default=0)
    digits = len(str(len(cells)))
    indent = " " * (digits + 6)
    for number, (cell, name) in enumerate(zip(cells, names, strict=True), 1):
        job, skip = schedule.jobs.get(cell.key), skips.get(cell.key)
        summary = (
            f"{format_duration(job.estimate)} on {_format_demand(job.demand)}"
            if job and not skip
            else "skipped"
        )
        yield f"  {number:>{digits}}  {name:<{column}}  {summary}"
        if skip:
            yield indent + printable(skip.reason)
        for rule in cell.rules:
            if not (skip and rule.link in skip.reason):
                yield indent + printable(f"{rule.action} rule {rule.name} ({rule.link})")
        yield from (indent + printable(note) for note in notes.get(cell.key, ()))
    if total > len(cells):
        yield f"  ... and {plural(total - len(cells), 'more cell')}: narrow with --only, or see --json"


def _unlisted_skips(cells: Sequence[Cell], skips: Mapping[str, CellSkipped]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for number, cell in enumerate(cells[_MAX_CELLS:] if skips else (), _MAX_CELLS + 1):
        if skip := skips.get(cell.key):
            groups[skip.reason].append(number)
    return groups


def _adjustments(cells: Mapping[int, Cell]) -> dict[str, list[int]]:
    """Map the changes that `adjust` made to cell numbers. Changes to the same cells share one entry."""
    changes: dict[tuple[str, str], list[int]] = defaultdict(list)
    for number, cell in cells.items():
        for key, value in cell.adjusted.items():
            changes[key, repr(value)].append(number)
    by_cells = defaultdict(list)
    for (key, _), numbers in changes.items():
        value = cells[numbers[0]].adjusted[key]
        by_cells[tuple(numbers)].append(f"{key}={value if isinstance(value, str) else json.dumps(value)}")
    return {" ".join(texts): list(numbers) for numbers, texts in by_cells.items()}


def _cells_by_rule(cells: Mapping[int, Cell]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for number, cell in cells.items():
        for rule in cell.rules:
            groups[f"{rule.action} {rule}"].append(number)
    return groups


def _group_section(title: str, groups: Mapping[str, list[int]]) -> list[str]:
    """Render one line for each group of cell numbers, the largest groups first."""
    largest = sorted(groups.items(), key=lambda group: -len(group[1]))[:_MAX_GROUPS]
    lines = [f"  {_format_numbers(numbers)}: {printable(text)}" for text, numbers in largest]
    if len(groups) > len(largest):
        lines.append(f"  ... and {len(groups) - len(largest):,} more")
    return [title, *lines] if lines else []


def _format_numbers(numbers: list[int]) -> str:
    """Format sorted numbers as "cells 1-4, 7", or as a count if there are too many ranges."""
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        elif len(ranges) < _MAX_RANGES:
            ranges.append([number, number])
        else:
            return plural(len(numbers), "cell")
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)
    return f"cell {text}" if len(numbers) == 1 else f"cells {text}"


def _format_demand(demand: Demand) -> str:
    texts = []
    for role in demand.roles:
        text = _format_resources(role)
        text = f"{role.nodes} nodes with {text} each" if role.nodes > 1 else text
        texts.append(f"{text} for {role.role}" if demand.other_roles else text)
    return "; ".join(texts)


def _format_resources(demand: Demand) -> str:
    parts = [plural(round(demand.cpus, 3), "core")]
    if demand.gpus:
        gpus = plural(demand.gpus, f"{demand.gpu_type or ''} GPU".strip())
        prefix = "each of " if demand.gpus > 1 else ""
        parts.insert(
            0, gpus if demand.gpu_memory is None else f"{format_size(demand.gpu_memory)} of {prefix}{gpus}"
        )
    if demand.memory:
        parts.append(f"{format_size(demand.memory)} of memory")
    return ", ".join(parts)


def _format_hardware(nodes: Sequence[Node]) -> str:
    kinds = Counter(map(_format_node_kind, nodes))
    return "; ".join(f"{plural(count, 'node')} with {kind}" for kind, count in kinds.items()) or "no node"


def _format_node_kind(node: Node) -> str:
    cards = Counter(gpu.memory for gpu in node.gpus)
    noun = "GPU" if node.device == "cuda" else accelerator(node.device).name
    gpus = [
        plural(count, noun) + (f" of {format_size(card)}" if card else "") for card, count in cards.items()
    ]
    gpu_type = f" ({node.gpu_types[0]})" if node.gpu_types else ""
    return (
        f"{', '.join(gpus or ['no GPU'])}{gpu_type}, "
        f"{plural(node.cpus, 'core')} and {format_size(node.memory)} of memory"
    )
