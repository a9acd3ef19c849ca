"""The records that the history keeps for cells and rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from matrixrun.core.cause import Cause
from matrixrun.core.environment import Environment
from matrixrun.results.verdict import Verdict


@dataclass(frozen=True, kw_only=True, slots=True)
class PastOutcome:
    """The result of one cell in one run."""

    time: float  # When the run started.
    run: str  # The name of the run's folder, which need not be unique.
    verdict: Verdict
    red: bool = False
    unsteady: bool = False  # Some attempts passed and some failed.
    seconds: float | None = None  # The duration of one attempt.
    peak_memory: int | None = None
    peak_gpu_memory: int | None = None
    cause: Cause | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    environment: Environment | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class CellHistory:
    """The past results of one config. `suite`, `id` and `axes` are those of its latest run."""

    suite: str
    id: str
    axes: Mapping[str, Any]
    outcomes: tuple[PastOutcome, ...]  # Oldest first, and never empty.
    gpu_budget: int | None = None  # The measured value for `gpu_memory=auto`, in bytes.

    @property
    def key(self) -> str:
        return f"{self.suite}:{self.id}"

    @property
    def red_streak_start(self) -> int:
        """The index at which the current red streak starts, or `len(outcomes)` if there is none."""
        not_red = [index for index, outcome in enumerate(self.outcomes) if not outcome.red]
        return not_red[-1] + 1 if not_red else 0


@dataclass(frozen=True, kw_only=True, slots=True)
class PastRuleOutcome:
    """The latest run in which a rule applied to any cell, and those cells' verdict counts."""

    time: float
    run: str
    verdicts: Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class History:
    """The contents of a history file."""

    cells: Mapping[str, CellHistory] = field(default_factory=dict)  # By config fingerprint.
    rules: Mapping[str, PastRuleOutcome] = field(default_factory=dict)  # By "suite:name".
    problem: str | None = None  # Why the file could not be used.
    read_only: bool = False  # Set for a file that is unreadable, of a newer format, or not a history.

    def rule_outcome(self, suite: str, name: str) -> PastRuleOutcome | None:
        return self.rules.get(f"{suite}:{name}")
