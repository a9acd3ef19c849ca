"""The paired test of accuracy, on the rows whose result changed.

One measurement can be too close to call. The cell, and a sibling with it, is then measured once more, and
the test is made again on both. The two looks share the allowed rate of false alarms.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from matrixrun.core.scores import Scores
from matrixrun.results.gates import significance

_FIRST_LOOK_SHARE = 0.2
_SUSPECT_P = 0.1


@dataclass(frozen=True)
class PairedTest:
    """The outcome of the test. A row is given by its position in the scores."""

    turned_wrong: list[int]  # Those that lost the most come first.
    turned_right: int
    rows: int
    p: float
    failed: bool
    undecided: bool  # Whether another measurement should be taken first.
    smallest_drop: float


def paired_test(own: Sequence[Scores], baseline: Sequence[Scores], false_alarm_rate: float) -> PairedTest:
    """Test whether the cell gets fewer rows right than the baseline.

    A row counts once however often it was measured, since an engine may repeat its own rounding exactly.
    """
    losses = list(map(operator.sub, _times_right(baseline, len(own)), _times_right(own, len(baseline))))
    changed = {position: loss for position, loss in enumerate(losses) if loss}
    p = significance.sign_flip_p(changed.values())
    level = (1 - _FIRST_LOOK_SHARE) * false_alarm_rate
    flip_rate = sum(loss**2 for loss in changed.values()) / (len(own) * len(baseline)) ** 2 / len(losses)
    wrong = sorted((position for position in changed if changed[position] > 0), key=lambda row: -changed[row])
    return PairedTest(
        turned_wrong=wrong,
        turned_right=len(changed) - len(wrong),
        rows=len(losses),
        p=p,
        failed=p <= level,
        undecided=len(own) == 1 and _FIRST_LOOK_SHARE * false_alarm_rate < p <= _SUSPECT_P,
        smallest_drop=significance.smallest_drop(len(losses), flip_rate, level),
    )


def _times_right(measurements: Sequence[Scores], weight: int) -> list[int]:
    """Return how often each row was right. The weight evens out sides with different numbers of rounds."""
    return [weight * sum(row) for row in zip(*(scores.results() for scores in measurements), strict=True)]
