"""Turns what a node says of an order into an attempt."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from matrixrun.cell.driver import driver_traits
from matrixrun.core.attempt import Attempt
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.machine import Facts
from matrixrun.core.units import format_size
from matrixrun.node.messages import TaskRequest, TaskResult
from matrixrun.results.checks.evaluate import run_checks
from matrixrun.scheduler.allocations import is_filled

_ALWAYS_RECORDED = ("python", "vllm", "torch", "ray", "transformers", "xgrammar")


@dataclass
class RunningAttempt:
    cell: Cell
    order: TaskRequest
    node: str
    start: float
    round: int
    facts: Facts
    workarounds: tuple[str, ...] = ()
    shared_gpu: bool = False


def build_attempt(
    underway: RunningAttempt, ended: TaskResult, folder: Path, cwd: Path, may_be_displaced: bool
) -> Attempt:
    order, ending, cause, notes = underway.order, ended.ending, ended.cause, ended.notes
    if ending == "passed" and driver_traits(order.config["driver"]).needs_model:
        cause = run_checks(CellConfig(order.config), folder / order.path_prefix, ended.metrics, cwd)
        ending = "failed" if cause else ending
    elif (
        ending == "failed" and cause and cause.kind == "oom" and (others := _who_took_memory(underway, ended))
    ):
        notes += others
        ending = "displaced" if may_be_displaced else ending
    elif ending in ("failed", "timeout") and order.task != "attempt":
        ending = "error"
    return Attempt(
        number=order.number,
        start=ended.start,
        end=ended.end,
        ending=ending,
        node=underway.node,
        gpus=order.gpus,
        round=underway.round,
        cause=cause,
        log=f"{order.path_prefix}.log" if ended.has_log else None,
        out=order.path_prefix if ended.has_out else None,
        stacks=f"{order.path_prefix}.stacks.txt" if ended.has_stacks else None,
        leaks=ended.leaks,
        notes=notes,
        phase=ended.phase,
        warm=ended.warm,
        seeded=ended.seeded,
        slowdowns=ended.slowdowns,
        shared_gpu=underway.shared_gpu,
        facts=_worth_keeping(underway.facts, underway.cell),
        workarounds=underway.workarounds,
        metrics=ended.metrics,
    )


def _who_took_memory(underway: RunningAttempt, ended: TaskResult) -> tuple[str, ...]:
    """Notes on whoever held GPU memory that the attempt was entitled to. Empty if nobody did."""
    if ended.overruns:
        return tuple(
            f"Its neighbour {each.cell} held {format_size(each.peak)} of the GPU,"
            f" on a budget of {format_size(each.budget)}."
            for each in ended.overruns
        )
    card = underway.facts.gpu and underway.facts.gpu.memory
    if card and is_filled(card, ended.foreign * card):
        return (f"Someone else held {ended.foreign:.0%} of its GPU's memory.",)
    return ()


def _worth_keeping(facts: Facts, cell: Cell) -> Facts:
    """An environment has hundreds of packages. These are the ones that verdicts and people ask about."""
    if facts.versions is None:
        return facts
    named = [
        *cell.config["environment"]["packages"],
        *(name for rule in cell.rules for name in rule.versions),
    ]
    names = [*_ALWAYS_RECORDED, *(name.lower().replace("_", "-").replace(".", "-") for name in named)]
    return dataclasses.replace(facts, versions={n: facts.versions[n] for n in names if n in facts.versions})
