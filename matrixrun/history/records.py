"""What is remembered of cells and rules."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from matrixrun.cause.cause import Cause
from matrixrun.judge.verdict import Verdict


@dataclass(frozen=True, kw_only=True, slots=True)
class Outcome:
    """One cell in one run. `time` is when the run began and `run` its folder's name, which may repeat.

    `seconds` is the length of one attempt. `unsteady` says that attempts both passed and failed.
    """

    time: float
    run: str
    verdict: Verdict
    red: bool = False
    unsteady: bool = False
    seconds: float | None = None
    peak_memory: int | None = None
    peak_gpu_memory: int | None = None
    cause: Cause | None = None
    versions: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class CellHistory:
    """`outcomes` are oldest first, and never empty. The names are those that the config last ran under.

    `gpu_budget` is what `gpu_memory=auto` has come to, where that was measured.
    """

    suite: str
    id: str
    axes: Mapping[str, Any]
    outcomes: tuple[Outcome, ...]
    gpu_budget: int | None = None

    @property
    def key(self) -> str:
        return f"{self.suite}:{self.id}"

    @property
    def red_from(self) -> int:
        """The index from which all outcomes are red: their number, if the last is not."""
        return max((n for n, each in enumerate(self.outcomes, 1) if not each.red), default=0)


@dataclass(frozen=True, kw_only=True, slots=True)
class RuleOutcome:
    """The last run in which a rule bore on a cell, and how many of those cells got each verdict."""

    time: float
    run: str
    verdicts: Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class History:
    """`cells` go by `Fingerprints.of` and `rules` by `suite:name`.

    `problem` says why a file was not read, and `foreign` that it is not ours to replace.
    """

    cells: Mapping[str, CellHistory] = field(default_factory=dict)
    rules: Mapping[str, RuleOutcome] = field(default_factory=dict)
    problem: str | None = None
    foreign: bool = False

    def of_rule(self, suite: str, name: str) -> RuleOutcome | None:
        return self.rules.get(f"{suite}:{name}")


def median(values: Iterable[float]) -> float:
    """The statistics module takes longer to import than a small plan takes to make."""
    ordered = sorted(values)
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
