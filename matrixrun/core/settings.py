"""The keys of a run. Durations are in seconds and sizes in bytes; None means unset."""

from dataclasses import dataclass, field
from typing import Literal

Device = Literal["cuda", "cpu"]


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    address: str | None = None
    nodes: int | None = None
    gpus: int | None = None
    gpu_memory: int | None = None
    cpus: float | None = None
    memory: int | None = None
    headroom: float = 0.1
    max_per_gpu: int = 16
    lease_timeout: float = 600.0


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    dir: str | None = None
    log_cap: int = 16 * 2**20


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: Device | None = None
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    reports: ReportSettings = field(default_factory=ReportSettings)
    unfit: Literal["skip", "fail"] = "skip"
    leaks: Literal["report", "fail"] = "report"
    # This is no longer a key of the run. It applies to stored cells whose config lacks the key.
    compile_cache: Literal["private", "shared"] = "private"
    compile_cache_size: int = 10 * 2**30
    max_failures: int | None = None
    budget: float | None = None
    repeat: int = 1
    history: str | None = "reports/history.json"
    coverage: int | None = None  # The strength: 2 is pairwise. None runs every cell.
    shard: str | None = None  # Always spelt "2/4".
