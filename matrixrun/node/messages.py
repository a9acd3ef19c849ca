"""What the runner and a node say to each other."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from matrixrun.cell.compile_ids import CompileIds
from matrixrun.core.attempt import Ending, Leak, Slowdown
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Config


@dataclass(frozen=True, kw_only=True)
class NodeSetup:
    """`folder` is the run's where the node can write to it; else files travel as messages.

    `moved` says where each of the runner's folders is on the node, if it is not the same machine.
    """

    work: str
    cwd: str
    environ: Mapping[str, str]
    causes: Mapping[str, Any]
    log_cap: int
    compile_cache_size: int = 0
    started: float = field(
        default_factory=time.time
    )  # By the node's clock, before any import of a cell's code.
    folder: str | None = None
    path_map: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TaskRequest:
    """`stem` names its files in the run's folder: STEM.log, STEM.stacks.txt and the folder STEM."""

    id: int
    task: Literal["environment", "download", "attempt"]
    config: Config
    path_prefix: str
    cell: str = ""  # The key of an attempt's cell.
    number: int = 1
    gpus: tuple[str, ...] = ()
    gpu_budget: int | None = None
    warm: bool = False
    # `rebuild` starts empty, and on a pass replaces the entries that the cell would be seeded with.
    compile_cache: Literal["seeded", "shared", "private", "rebuild"] = "private"
    compile_ids: CompileIds = field(default_factory=CompileIds)


@dataclass(frozen=True, kw_only=True)
class Overrun:
    """An attempt of `cell` held `peak` bytes of a GPU, which is more than its budget."""

    cell: str
    budget: int
    peak: int


@dataclass(frozen=True, kw_only=True)
class TaskResult:
    """`foreign` is the most memory that strangers held on one of its GPUs, as a share of the card.

    `overruns` are those of its neighbours while it ran. It has none if it exceeded its own budget too.
    """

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
    has_log: bool = False
    has_out: bool = False
    has_stacks: bool = False
    foreign: float = 0.0
    overruns: tuple[Overrun, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    import_path: Sequence[str] = ()
    seeded: bool = False
    slowdowns: tuple[Slowdown, ...] = ()


@dataclass(frozen=True)
class Phase:
    id: int
    name: str


@dataclass(frozen=True)
class GpuUsage:
    """`foreign` bytes are in use outside the budgets of the running cells."""

    gpu: str
    foreign: int
    holders: str


@dataclass(frozen=True)
class FilePart:
    path: str
    offset: int
    data: bytes


Message = TaskResult | Phase | GpuUsage | FilePart
