"""Simulates runs through matrixrun's own gates, and counts false alarms and the regressions that are caught.

The simulation supplies only what each attempt measured. The product's `GateEvaluator` judges it, and says
when another round is needed.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measuring import Row

from matrixrun.core.attempt import Attempt
from matrixrun.core.baseline import GateBaseline, Measurement
from matrixrun.core.cell import Cell
from matrixrun.core.plural import plural
from matrixrun.core.scores import Scores
from matrixrun.results.gates.evaluate import GateEvaluator
from matrixrun.results.gates.timing import MAX_ROUNDS
from matrixrun.runner.gate_baselines import false_alarm_rate

ROWS, ACCURACY, FLIP_RATE, DROP = 1319, 0.75, 0.05, 0.025
MANY_CELLS = 50
_TIMING_GATES = {"latency_p50": {"max_rise": "5%"}}

_Side = Callable[[], dict[str, Any]]  # Returns the fields of one more attempt.


def is_red(
    own: _Side, baseline: list[Attempt], sibling: _Side | None, cells: int, gates: dict[str, Any]
) -> bool:
    """Measure a cell until its gates are decided. A sibling's further attempts are added to `baseline`."""
    stored = () if sibling else tuple(Measurement(metrics=a.metrics, scores=a.scores) for a in baseline)
    gate_baseline = GateBaseline(
        source="old",
        cell="s:old" if sibling else None,
        measurements=stored,
        false_alarm_rate=false_alarm_rate(cells),
    )
    cell = Cell(suite="s", id="new", axes={}, config={"gates": gates}, gate_baseline=gate_baseline)
    attempts: list[Attempt] = []
    while True:
        attempts.append(_attempt(own, len(attempts) + 1))
        if sibling and len(baseline) < len(attempts):
            baseline.append(_attempt(sibling, len(attempts)))
        outcome = GateEvaluator(cell, attempts, baseline, Path("/nonexistent")).evaluate()
        if not outcome.undecided or len(attempts) == MAX_ROUNDS:
            assert not outcome.errors, outcome.errors
            return bool(outcome.regressions)


def _attempt(side: _Side, round: int) -> Attempt:
    return Attempt(number=round, round=round, start=0, end=0, ending="passed", **side())


def scored_side(draw: random.Random, drop: float, *, repeats_itself: bool) -> _Side:
    """Return an engine whose results differ from another's on FLIP_RATE of the rows.

    Twice that share of the rows are tosses of a coin. A drop turns rows wrong that were always right.
    """
    unsteady = round(2 * FLIP_RATE * ROWS)
    right = round(ACCURACY * ROWS - unsteady / 2)
    right -= sum(draw.random() < drop * ROWS / right for _ in range(right)) if drop else 0
    first = draw.getrandbits(unsteady)

    def measure() -> dict[str, Any]:
        bits = ((1 << right) - 1) << unsteady | (first if repeats_itself else draw.getrandbits(unsteady))
        results = [bit == "1" for bit in f"{bits:0{ROWS}b}"]
        scores = Scores.of(results, rows="rows", scorer="number", sampling="greedy")
        return {"metrics": {"accuracy": bits.bit_count() / ROWS}, "scores": scores}

    return measure


@dataclass(frozen=True)
class Scenario:
    """One kind of baseline and of noise."""

    name: str
    make_side: Callable[[random.Random, float], _Side]  # Takes the size of the regression.
    regression: float
    has_sibling: bool
    gates: dict[str, Any]
    stored_rounds: int = 1

    def red_share(self, runs: int, *, cells: int, measured: int, regression: float) -> float:
        """Return the share of runs of `cells` cells in which one of the first `measured` is red."""
        draw, red = random.Random(f"{self.name} {cells} {regression}"), 0
        for _ in range(runs):
            # All cells share one baseline, so a lucky baseline counts against each of them.
            old = self.make_side(draw, 0)
            baseline = [_attempt(old, round) for round in range(1, self.stored_rounds + 1)]
            sibling = old if self.has_sibling else None
            sides = (self.make_side(draw, regression) for _ in range(measured))
            red += any(is_red(side, baseline, sibling, cells, self.gates) for side in sides)
        return red / runs


def accuracy_scenario(name: str, *, has_sibling: bool, repeats_itself: bool = False) -> Scenario:
    return Scenario(
        name, lambda draw, drop: scored_side(draw, drop, repeats_itself=repeats_itself), DROP, has_sibling, {}
    )


def timing_scenario(noise: float, slowdown: float, *, stored_rounds: int = 0) -> Scenario:
    def make_side(draw: random.Random, slower: float) -> _Side:
        return lambda: {"metrics": {"latency_p50": (1 + slower) * math.exp(draw.gauss(0, noise))}}

    baseline = plural(stored_rounds, "stored round") if stored_rounds else "a sibling"
    name = f"Latency with {noise:.0%} of noise and a limit of 5%, against {baseline}"
    return Scenario(name, make_side, slowdown, not stored_rounds, _TIMING_GATES, max(stored_rounds, 1))


SCENARIOS = (
    accuracy_scenario("Accuracy against a sibling", has_sibling=True),
    accuracy_scenario("Accuracy against a stored baseline", has_sibling=False),
    accuracy_scenario(
        "Accuracy, if each engine repeats its own flips", has_sibling=True, repeats_itself=True
    ),
    timing_scenario(0.02, 0.1),
    timing_scenario(0.05, 0.2),
    timing_scenario(0.02, 0.1, stored_rounds=3),
    timing_scenario(0.02, 0.1, stored_rounds=1),
)


def measure(quick: bool) -> list[Row]:
    runs, large_runs = (500, 50) if quick else (3000, 500)
    rows = []
    for scenario in SCENARIOS:
        size = f"{scenario.regression:.0%}" if scenario.gates else f"{scenario.regression * 100:g} points"
        alarms = scenario.red_share(runs, cells=1, measured=1, regression=0)
        many_alarms = scenario.red_share(large_runs, cells=MANY_CELLS, measured=MANY_CELLS, regression=0)
        caught, caught_among_many = (
            scenario.red_share(runs, cells=cells, measured=1, regression=scenario.regression)
            for cells in (1, MANY_CELLS)
        )
        rows += [
            Row(
                work=scenario.name,
                against=f"Healthy: one cell; {MANY_CELLS} cells",
                target="Red in at most 1%; 5%",
                found=f"{alarms:.2%}; {many_alarms:.1%}",
                met=alarms <= 0.01 and many_alarms <= 0.05,
                detail=f"{runs:,} and {large_runs:,} runs",
            ),
            Row(
                work=scenario.name,
                against=f"Worse by {size}: one cell; one of {MANY_CELLS}",
                target="Caught in at least 85%, for one cell",
                found=f"{caught:.1%}; {caught_among_many:.1%}",
                met=caught >= 0.85,
                detail=f"{runs:,} runs each",
            ),
        ]
    return rows
