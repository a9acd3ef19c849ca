"""What a cell's metrics are judged against, and the result. The journal stores these field names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from matrixrun.core.scores import Scores


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What one passed attempt measured. The file that `accept` writes stores these field names too."""

    metrics: Mapping[str, float | int | bool] = field(default_factory=dict)
    scores: Scores | None = None
    hardware: str | None = None
    workload: str | None = None


@dataclass(frozen=True, kw_only=True)
class GateBaseline:
    """What the key `baseline` resolved to for one cell. It has nothing but `source` for a new cell.

    A stored baseline is copied here while the run is planned, so a later change to its file has no effect.
    """

    source: str  # The path, or the sibling's id.
    cell: str | None = None  # The sibling's key.
    is_self: bool = False  # Whether the cell is itself the sibling that the others are judged against.
    measurements: tuple[Measurement, ...] = ()  # Those of a stored baseline.
    false_alarm_rate: float = 0.01  # How often one statistical test may fail a healthy cell.


@dataclass(frozen=True, kw_only=True)
class WrongAnswer:
    """A row that the baseline got right, and the cell did not."""

    row: int
    prompt: str
    expected: str
    answer: str


@dataclass(frozen=True, kw_only=True)
class GateResult:
    """One gated metric of an attempt, beside its baseline."""

    metric: str
    # new: it is within its fixed limits, and has no baseline. noisy: it is past a limit, within the noise.
    state: Literal["passed", "new", "noisy", "failed", "error"]
    value: float | None = None
    baseline: float | None = None
    limits: tuple[str, ...] = ()
    detail: str = ""  # How it was measured and, for a pass, what the test could have seen.
    rounds: int = 1  # How many measurements `value` stands for.
    smallest_drop: float | None = None  # The least drop in accuracy that would be found 4 times in 5.
    turned_wrong: tuple[int, ...] = ()  # The numbers of all such rows, if the gate failed.
    examples: tuple[WrongAnswer, ...] = ()  # The first of those rows.

    @property
    def is_red(self) -> bool:
        return self.state in ("failed", "error")
