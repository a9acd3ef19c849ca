"""One try at a cell."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from matrixrun.core.cause import Cause
from matrixrun.core.machine import Facts
from matrixrun.core.rule import RuleResult

# error:       matrixrun could not try or judge it (a lost node, an environment, a download)
# skipped:     the cell's own code asked to be skipped
# interrupted: the run was cut short
# displaced:   hurt by a GPU that someone else had filled
Ending = Literal["passed", "failed", "timeout", "error", "skipped", "interrupted", "displaced"]


@dataclass(frozen=True, kw_only=True)
class Leak:
    """`kind` is process, shm, gpu_memory, gpu_budget or shutdown."""

    kind: str
    detail: str


@dataclass(frozen=True, kw_only=True)
class Slowdown:
    """A fast path that an attempt should have taken and could not."""

    path: Literal["warm_start", "compile_cache"]
    reason: str
    seconds: float | None = None  # What it cost the attempt, if that is known.


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """Times are Unix seconds. `log`, `out` and `stacks` are relative to the run's folder.

    `round` counts the rounds of `repeat`; retries stay in their round. `phase` is the last one reached.
    """

    number: int
    start: float
    end: float
    ending: Ending
    node: str = ""
    gpus: tuple[str, ...] = ()
    round: int = 1
    cause: Cause | None = None
    log: str | None = None
    out: str | None = None
    stacks: str | None = None
    leaks: tuple[Leak, ...] = ()
    notes: tuple[str, ...] = ()
    phase: str = "start"
    warm: bool = False  # Whether it was forked with its imports done.
    seeded: bool = False  # Whether it started with files from the compile cache.
    slowdowns: tuple[Slowdown, ...] = ()
    shared_gpu: bool = False
    facts: Facts = field(default_factory=Facts)
    workarounds: tuple[str, ...] = ()
    # The journal's reader would turn every metric into a float if `int` and `bool` were not listed.
    metrics: Mapping[str, float | int | bool] = field(default_factory=dict)
    rule_results: tuple[RuleResult, ...] = ()

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def counts(self) -> bool:
        """Whether it says something about the cell, and so spends a retry and bears on the verdict."""
        return self.ending not in ("interrupted", "displaced")


def fast_paths_dropped(before: Attempt, *, warm: bool, seeded: bool) -> str:
    """Describe how a later attempt starts without this one's fast paths. Empty if it drops none."""
    cold = ["cold"] if before.warm and not warm else []
    empty = ["with an empty compile cache"] if before.seeded and not seeded else []
    return " and ".join(cold + empty)
