"""The keys of a run. As in `config.py`, a field here is the only declaration of a key."""

# ruff: noqa: RUF009  (`_setting` returns a dataclass field)

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from matrixrun.core.key_types import (
    Cores,
    Count,
    Coverage,
    FileBytes,
    FilePath,
    Fraction,
    GpusPerNode,
    MemoryBytes,
    NodeCount,
    Seconds,
    Shard,
)

Device = Literal["cuda", "rocm", "xpu", "npu", "hpu", "tpu", "cpu"]


def _setting(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    """Where the cells run, and how they share GPUs."""

    address: str | None = _setting(None, "A Ray cluster. Unset: a private embedded Ray.")
    nodes: NodeCount | None = _setting(None, "The number of nodes. Unset: detected, like the next four.")
    gpus: GpusPerNode | None = _setting(None, "GPUs per node.")
    gpu_memory: MemoryBytes | None = _setting(None, "Memory per GPU.")
    cpus: Cores | None = _setting(None, "Cores per node.")
    memory: MemoryBytes | None = _setting(None, "Host memory per node.")
    gpu_types: Sequence[str] | None = _setting(
        None, "The type of GPU of each node in turn, such as `[H100, L4]`. Unset: detected."
    )
    headroom: Fraction = _setting(0.1, "The share of a shared GPU that is kept free.")
    max_per_gpu: Count = _setting(16, "The maximum number of cells on one GPU.")
    lease_timeout: Seconds = _setting(600.0, "How long to wait for GPUs that other jobs are using.")
    idle_timeout: Seconds = _setting(
        30.0, "How long the run stays on a Ray node that it does not need. 0 keeps every node to the end."
    )


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    """Where the run's files go."""

    dir: str | None = _setting(None, "The run's folder, new or empty. Unset: a new one under `reports/`.")
    log_cap: FileBytes = _setting(16 * 2**20, "The maximum size that is kept of one attempt's log.")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings that all cells of a run share."""

    device: Device | None = _setting(
        None, "`cuda`, `rocm`, `xpu`, `npu`, `hpu`, `tpu` or `cpu`. Unset: detected."
    )
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    reports: ReportSettings = field(default_factory=ReportSettings)
    unfit: Literal["skip", "fail"] = _setting(
        "skip", "`skip` or `fail` a cell that cannot run on this hardware."
    )
    leaks: Literal["report", "fail"] = _setting(
        "report", "`report` what a cell leaves behind, or `fail` the cell."
    )
    # The field is no longer a key of the run. It applies to stored cells whose config lacks the key.
    compile_cache: Literal["private", "shared"] = "private"
    compile_cache_size: FileBytes = _setting(
        10 * 2**30,
        "The maximum size of the compile cache on a node. The least recently used entries are deleted first.",
    )
    max_failures: Count | None = _setting(None, "Stop after this many red cells.")
    budget: Seconds | None = _setting(None, "A time limit for the run.")
    repeat: Count = _setting(1, "Run each cell this many times.")
    history: FilePath | None = _setting(
        "reports/history.json",
        "The file that stores the durations, memory use and verdicts of past runs. `null` turns it off.",
    )
    coverage: Coverage | None = _setting(
        None,
        "`pairwise`, or a strength such as 3: run only enough cells to cover each such combination of "
        "values. Unset or `full`: all.",
    )
    shard: Shard | None = _setting(None, "`2/4` runs the second of four parts of the cells.")
