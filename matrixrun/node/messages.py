"""The messages between the runner and a node."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from matrixrun.cell.compile_ids import CompileIds
from matrixrun.cell.parts import LOOPBACK
from matrixrun.core.attempt import Ending, Leak, SharedEngine, Slowdown
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Config
from matrixrun.core.environment import Checkout
from matrixrun.core.pytest_result import PytestResult
from matrixrun.core.settings import Device
from matrixrun.node.part_messages import CauseClass, EndPart, PartReady, PartSilence, PartSpec, StartPart
from matrixrun.node.terminal_messages import InputWanted, TerminalInput, TerminalOutput, TerminalSpec


@dataclass(frozen=True, kw_only=True)
class NodeSetup:
    """What a node needs for a whole run."""

    work: str  # The node's temp folder.
    cwd: str
    environ: Mapping[str, str]
    causes: Mapping[str, Any]  # The patterns for finding a cause in a log.
    log_cap: int
    compile_cache_size: int = 0
    device: Device = "cuda"
    # The time by the node's clock, before any import of a cell's code.
    started: float = field(default_factory=time.time)
    folder: str | None = None  # The run's folder. A node that cannot write to it sends `FilePart`s instead.
    # Where each of the runner's folders is on a remote node.
    path_map: Mapping[str, str] = field(default_factory=dict)
    address: str = LOOPBACK  # Where the other nodes reach this one.
    interface: str = ""  # The network interface that has this address, if any does.


@dataclass(frozen=True, kw_only=True)
class TaskRequest:
    """A request to build an environment, check an engine's arguments, download a model or run a part."""

    id: int
    task: Literal["environment", "arguments", "download", "attempt"]
    config: Config
    path_prefix: str  # In the run's folder, the task has PREFIX.log, PREFIX.stacks.txt and PREFIX/.
    cell: str = ""  # The key of an attempt's cell.
    argument_names: tuple[str, ...] = ()  # What the task `arguments` checks.
    number: int = 1
    gpus: tuple[str, ...] = ()
    gpu_budget: int | None = None
    warm: bool = False
    # `rebuild` starts empty, and on a pass replaces the entries that the cell would be seeded with.
    compile_cache: Literal["seeded", "shared", "private", "rebuild"] = "private"
    compile_ids: CompileIds = field(default_factory=CompileIds)
    keeps_engine: bool = False  # Whether to send `EngineIdle` after a workload that passes.
    follows: int | None = None  # The id of an idle attempt, which then ends and gives this one its engine.
    terminal: TerminalSpec | None = None  # Set only under `matrixrun debug`.
    part: PartSpec = field(default_factory=PartSpec)


@dataclass(frozen=True, kw_only=True)
class Overrun:
    """An attempt of `cell` held `peak` bytes of a GPU, which is more than its budget."""

    cell: str
    budget: int
    peak: int


@dataclass(frozen=True, kw_only=True)
class TaskResult:
    """How a task ended. It is the last message about that task."""

    id: int
    start: float
    end: float
    ending: Ending
    cause: Cause | None = None
    phase: str = "start"
    warm: bool = False
    leaks: tuple[Leak, ...] = ()
    notes: tuple[str, ...] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)
    processor: str | None = None  # A description of the node's.
    has_log: bool = False
    has_out: bool = False
    has_stacks: bool = False
    foreign_fraction: float = 0.0  # The largest fraction of one of its GPUs that other programs used.
    # The overruns of other attempts on its GPUs. This is empty if it exceeded its own budget too.
    overruns: tuple[Overrun, ...] = ()
    lost_gpus: Mapping[str, str] = field(default_factory=dict)  # The driver's error for each that it lost.
    versions: Mapping[str, str] = field(default_factory=dict)
    import_path: Sequence[str] = ()
    checkouts: Mapping[str, Checkout] = field(default_factory=dict)
    seeded: bool = False  # Whether it got files from the compile cache.
    slowdowns: tuple[Slowdown, ...] = ()
    shared_engine: SharedEngine | None = None
    tests: tuple[PytestResult, ...] = ()
    # These two are set for one of several parts, so that the runner can tell which fault came first.
    decided_at: float | None = None  # When it had its fault, or finished its work, if it did either.
    cause_class: CauseClass = "root"


@dataclass(frozen=True)
class EngineIdle:
    """An attempt's workload has passed. Its node waits for `StopEngine`, or for a request that follows it."""

    result: TaskResult  # This is the attempt's last word if another one follows.


@dataclass(frozen=True)
class StopEngine:
    """No attempt follows this idle one. It stops its engine, and sends a `TaskResult`."""

    id: int


@dataclass(frozen=True)
class Phase:
    """A task has entered a new phase."""

    id: int
    name: str


@dataclass(frozen=True)
class GpuUsage:
    """A change in how much of a GPU's memory is unavailable to the run."""

    gpu: str
    foreign_bytes: int  # In use outside the budgets of the running cells.
    holders: str  # A description of the other programs that use the most.
    fault: str | None = None  # The driver's error, if the whole GPU is lost.


@dataclass(frozen=True)
class FilePart:
    """A chunk of a file for the run's folder."""

    path: str
    offset: int
    data: bytes


Request = TaskRequest | StopEngine | TerminalInput | StartPart | EndPart
Message = (
    TaskResult
    | EngineIdle
    | Phase
    | GpuUsage
    | FilePart
    | TerminalOutput
    | InputWanted
    | PartReady
    | PartSilence
)
