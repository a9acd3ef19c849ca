"""Everything that happens in a run, in order. `cell` fields hold a cell's key; times are Unix seconds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from matrixrun.core.attempt import Attempt
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell, Suite
from matrixrun.core.machine import Node
from matrixrun.core.rule import RuleResult
from matrixrun.core.settings import Settings

Stop = Literal["interrupted", "terminated", "max_failures", "budget", "broken", "shard_missing"]


@dataclass(frozen=True, kw_only=True)
class Slot:
    """Where and when the schedule puts a cell, in seconds from the run's start."""

    start: float
    end: float
    node: str
    gpus: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RunStarted:
    """`arguments` make these cells again: the overrides, `-m` and `--config-dir`, and no filter.

    `left_out` counts their cells that are not in this run.
    `secrets` are the names of those that are masked in this event and the later ones.
    """

    time: float
    version: str
    arguments: tuple[str, ...]
    folder: str
    settings: Settings
    suites: tuple[Suite, ...]
    nodes: tuple[Node, ...]
    cells: int
    left_out: int = 0
    makespan: float = 0.0
    secrets: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class CellPlanned:
    cell: Cell
    slot: Slot | None = None


@dataclass(frozen=True, kw_only=True)
class RunResumed:
    time: float
    nodes: tuple[Node, ...]


@dataclass(frozen=True, kw_only=True)
class CellSkipped:
    """By the rule named, or with no rule because it does not fit here. Nothing else follows for it."""

    cell: str
    reason: str
    rule: str | None = None


@dataclass(frozen=True, kw_only=True)
class AttemptStarted:
    time: float
    cell: str
    number: int
    node: str
    gpus: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class PhaseReached:
    time: float
    cell: str
    phase: str


@dataclass(frozen=True, kw_only=True)
class AttemptEnded:
    cell: str
    attempt: Attempt


@dataclass(frozen=True, kw_only=True)
class RetryDecided:
    cell: str
    again: bool
    reason: str
    delay: float = 0.0


@dataclass(frozen=True, kw_only=True)
class CellCompared:
    """`cause` is None when the answers agree. `judged` is false when the baseline gave none."""

    cell: str
    baseline: str
    cause: Cause | None = None
    judged: bool = True
    rule_results: tuple[RuleResult, ...] = ()


@dataclass(frozen=True, kw_only=True)
class CellFinished:
    """No attempt or comparison follows, so the verdict stands."""

    cell: str


@dataclass(frozen=True, kw_only=True)
class TrendFound:
    """What the history, with this run in it, says of a cell that stays red or is flaky."""

    cell: str
    text: str


@dataclass(frozen=True, kw_only=True)
class Noticed:
    """Something about the run, not about one cell: a GPU set aside, a lease that waits, a lost node."""

    time: float
    text: str
    warning: bool = True


@dataclass(frozen=True, kw_only=True)
class RunEnded:
    time: float
    stop: Stop | None = None
    detail: str = ""


Event = (
    RunStarted
    | CellPlanned
    | RunResumed
    | CellSkipped
    | AttemptStarted
    | PhaseReached
    | AttemptEnded
    | RetryDecided
    | CellCompared
    | CellFinished
    | TrendFound
    | Noticed
    | RunEnded
)

Listener = Callable[[Event], None]
