"""The record of an attempt."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from matrixrun.core.cause import Cause
from matrixrun.core.machine import Facts
from matrixrun.core.parts import Part
from matrixrun.core.pytest_result import PytestResult
from matrixrun.core.rule import RuleResult
from matrixrun.core.scores import Scores

# error:       matrixrun could not run or judge it, for example after a lost node or a failed download
# skipped:     the cell's own code asked to be skipped
# interrupted: the run was stopped
# displaced:   its GPU was lost, or it ran out of GPU memory that another process had taken
Ending = Literal["passed", "failed", "timeout", "error", "skipped", "interrupted", "displaced"]


@dataclass(frozen=True, kw_only=True)
class Leak:
    """Something that an attempt left behind."""

    kind: str  # process, shm, gpu_memory, gpu_budget or shutdown
    detail: str


@dataclass(frozen=True, kw_only=True)
class Slowdown:
    """A fast path that an attempt should have taken and could not."""

    path: Literal["warm_start", "compile_cache"]
    reason: str
    seconds: float | None = None  # What it cost the attempt, if that is known.


@dataclass(frozen=True, kw_only=True)
class EndedPart(Part):
    """One part of an attempt, after it has ended. A part that another's failure ended is `interrupted`."""

    ending: Ending
    log: str | None = None  # Relative to the run's folder, like `out` and `stacks`.
    out: str | None = None
    stacks: str | None = None


@dataclass(frozen=True, kw_only=True)
class SharedEngine:
    """The engine that an attempt used under `share_engine`."""

    cell: str  # The key of the cell that started the engine, and the number of that attempt.
    attempt: int
    position: int  # 1 for that attempt, 2 for the next one on the engine, and so on.


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One try at a cell, after it has ended. The journal stores these field names."""

    number: int
    start: float  # Unix seconds, like `end`.
    end: float
    ending: Ending
    node: str = ""
    gpus: tuple[str, ...] = ()
    round: int = 1  # The round of `repeat`. A retry stays in its round.
    cause: Cause | None = None
    log: str | None = None  # Relative to the run's folder, like `out` and `stacks`.
    out: str | None = None
    stacks: str | None = None
    leaks: tuple[Leak, ...] = ()
    notes: tuple[str, ...] = ()
    phase: str = "start"  # The last one reached.
    warm: bool = False  # Whether it was forked with its imports done.
    seeded: bool = False  # Whether it started with files from the compile cache.
    slowdowns: tuple[Slowdown, ...] = ()
    shared_gpu: bool = False
    shared_engine: SharedEngine | None = None
    facts: Facts = field(default_factory=Facts)
    workarounds: tuple[str, ...] = ()
    # The journal's reader would turn every metric into a float if `int` and `bool` were not listed.
    metrics: Mapping[str, float | int | bool] = field(default_factory=dict)
    rule_results: tuple[RuleResult, ...] = ()
    tests: tuple[PytestResult, ...] = ()  # Of a `pytest` cell.
    scores: Scores | None = None  # Which rows it got right, if they were scored.
    hardware: str | None = None  # The model of its GPU, or without one of its processor.
    workload: str | None = None  # A hash of the rows that it sent, and of how it sent them.
    # Empty for one part without a role. `node` and `gpus` are the first part's, `log` and `stacks` are
    # those of the part that had the cause, and `out` is that of the first part that is not a companion.
    parts: tuple[EndedPart, ...] = ()

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def all_parts(self) -> tuple[EndedPart, ...]:
        """The parts, also of an attempt that has only one. An attempt that got no place has none."""
        if self.parts or not self.node:
            return self.parts
        only = EndedPart(
            node=self.node, gpus=self.gpus, ending=self.ending, log=self.log, out=self.out, stacks=self.stacks
        )
        return (only,)

    @property
    def follows_other_cells(self) -> bool:
        """Whether other cells had used its engine. They may be to blame for its failure."""
        return self.shared_engine is not None and self.shared_engine.position > 1

    @property
    def counts(self) -> bool:
        """Whether the attempt counts toward the retry limit and the verdict."""
        return self.ending not in ("interrupted", "displaced") and not (
            self.cause and self.follows_other_cells
        )


def fast_paths_dropped(before: Attempt, *, warm: bool, seeded: bool) -> str:
    """Describe the fast paths that `before` used and a later attempt turns off. Return "" if none."""
    cold = ["cold"] if before.warm and not warm else []
    empty = ["with an empty compile cache"] if before.seeded and not seeded else []
    return " and ".join(cold + empty)
