"""The events of a run. A `cell` field holds a cell's key, and times are Unix seconds.

The journal stores the names of these classes and of their fields, so they must not be renamed.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from matrixrun.core.attempt import Attempt
from matrixrun.core.baseline import GateResult
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell, Suite
from matrixrun.core.environment import Environment
from matrixrun.core.machine import Node
from matrixrun.core.parts import Part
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
    parts: tuple[Part, ...] = ()  # Empty for one part without a role. `node` and `gpus` are the first's.

    @property
    def all_parts(self) -> tuple[Part, ...]:
        return self.parts or (Part(node=self.node, gpus=self.gpus),)


@dataclass(frozen=True, kw_only=True)
class RunStarted:
    """The first event of every run."""

    time: float
    version: str
    arguments: tuple[str, ...]  # The overrides, `-m` and `--config-dir`, without any filter.
    folder: str  # The working folder.
    settings: Settings
    suites: tuple[Suite, ...]
    nodes: tuple[Node, ...]
    cells: int
    left_out: int = 0  # How many cells of the same arguments are not in this run.
    makespan: float = 0.0
    secrets: tuple[str, ...] = ()  # The names of the secrets that are masked in the events.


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
    """A cell was skipped by a rule or, if `rule` is None, because it does not fit. It is then finished."""

    cell: str
    reason: str
    rule: str | None = None


@dataclass(frozen=True, kw_only=True)
class EnvironmentListed:
    """A node has listed the packages and commits of an environment, which attempts name by `id`."""

    id: str
    environment: Environment


@dataclass(frozen=True, kw_only=True)
class AttemptStarted:
    time: float
    cell: str
    number: int
    node: str
    gpus: tuple[str, ...] = ()
    parts: tuple[Part, ...] = ()  # As in `Slot`.
    environment: str | None = None  # The id of an `EnvironmentListed`.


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
    attempt: int | None = None  # The failed attempt's number. In older journals, it is the latest one.


@dataclass(frozen=True, kw_only=True)
class CellCompared:
    """A passed attempt was compared with its baseline and its limits: by its answers, its gates, or both."""

    cell: str
    baseline: str  # The key of the cell whose answers were used, or "" without `compare`.
    cause: Cause | None = None  # None if the answers agree and the gates hold.
    judged: bool = True  # False if an answer, a metric or the baseline was missing.
    gates: tuple[GateResult, ...] = ()
    rule_results: tuple[RuleResult, ...] = ()
    attempt: int | None = None  # The attempt's number. In older journals, it is the latest one.


@dataclass(frozen=True, kw_only=True)
class CellFinished:
    """A cell has no more attempts or comparisons, so its verdict is final."""

    cell: str


@dataclass(frozen=True, kw_only=True)
class TrendFound:
    """The history, including this run, shows that a cell is flaky or stays red."""

    cell: str
    text: str


@dataclass(frozen=True, kw_only=True)
class ChangesFound:
    """The history shows what has changed since these red cells last passed."""

    cells: tuple[str, ...]
    text: str
    searches: tuple[tuple[str, ...], ...] = ()  # The options of each `bisect` that may find the change.


@dataclass(frozen=True, kw_only=True)
class PastMetrics:
    """What a cell measured in one run."""

    time: float
    run: str  # The name of the run's folder.
    red: bool
    metrics: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class MetricHistoryFound:
    """The history has a cell's metrics from earlier runs. `runs` ends with this one."""

    cell: str
    runs: tuple[PastMetrics, ...]


@dataclass(frozen=True, kw_only=True)
class Noticed:
    """A message about the whole run, such as a quarantined GPU, a pending lease or a lost node."""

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
    | EnvironmentListed
    | AttemptStarted
    | PhaseReached
    | AttemptEnded
    | RetryDecided
    | CellCompared
    | CellFinished
    | TrendFound
    | ChangesFound
    | MetricHistoryFound
    | Noticed
    | RunEnded
)

Listener = Callable[[Event], None]
