"""An audit's conclusions from mixes of results that real runs produce only by chance."""

import dataclasses
import random

import builders
import pytest

from matrixrun.core.when import matches
from matrixrun.triage.known_issues.findings import RuleTrial, evaluate_rule

OUTCOMES = {"p": "passed", "f": "failed", "e": "error", "t": "timeout"}


def audit(tries, *, stop=None, **fields):
    """Build findings from pairs of a cell's axes and a letter for each try. A dot is a try that never ran."""
    rule = builders.rule(**{"error": "out of range", **fields})
    probe = dataclasses.replace(rule, action="xfail", strict=False)
    trials, events = [], []
    for axes, letters in tries:
        cell = builders.cell(axes, rules=(probe,))
        copies = [dataclasses.replace(cell, id=f"{cell.id},try={n}") for n in range(len(letters))]
        trials.append(RuleTrial(cell, probe, tuple(copies)))
        events += [
            builders.attempt_events(c, OUTCOMES[e]) for c, e in zip(copies, letters, strict=True) if e != "."
        ]
    run = builders.run([cell for trial in trials for cell in trial.lifted], *events, stop=stop)
    return evaluate_rule(rule, trials, run)


def by_tp(*letters):
    return [({"parallel.tp": 2**power}, outcomes) for power, outcomes in enumerate(letters)]


@pytest.mark.parametrize(
    ("tries", "state"),
    [
        (by_tp("pppppppppp", "pppppppppf"), "needed"),
        (by_tp("pppppppppp", "ffffpfffff"), "narrower"),
        (by_tp("pppppppppp", "pppppppppp"), "unneeded"),
        (by_tp("f", "t"), "different"),
        (by_tp("e", "e"), "untested"),
        (by_tp("f", "e"), "needed"),
    ],
)
def test_a_cell_counts_as_fixed_only_when_luck_does_not_explain_its_passes(tries, state):
    assert audit(tries).state == state


@pytest.mark.parametrize("untried", ["e", ""])
def test_a_rule_is_kept_for_the_cells_that_could_not_be_tried(untried):
    finding = audit(by_tp("p", untried))

    assert (finding.state, finding.when) == ("narrower", ({"parallel.tp": ">=2"},))


def test_a_race_whose_tries_were_interrupted_is_untested():
    finding = audit(by_tp("ppp......."), stop="interrupted")

    assert (finding.state, finding.untested) == ("untested", ["the run was interrupted"])


def test_a_skip_with_no_error_also_covers_a_hang():
    assert audit(by_tp("t"), action="skip", error=None).state == "needed"


def test_the_narrower_condition_keeps_the_old_bounds_and_keys():
    finding = audit(by_tp("p", "f", "f"), when=({"parallel.tp": "<=4", "device": "cpu"},))

    assert finding.when == ({"parallel.tp": ">=2,<=4", "device": "cpu"},)


@pytest.mark.parametrize("seed", range(40))
def test_the_narrower_condition_matches_exactly_the_cells_that_failed(seed):
    rng = random.Random(seed)
    grid = [{"parallel.tp": tp, "vars.a": a, "vars.b": b} for tp in (2, 4, 8) for a in "xyz" for b in (0, 1)]
    letters = ["p", "f", *rng.choices("pf", weights=(1, rng.random() * 3), k=len(grid) - 2)]
    rng.shuffle(letters)

    finding = audit(list(zip(grid, letters, strict=True)), when=({"parallel.tp": ">=2"},))

    assert [matches(finding.when, axes.get) for axes in grid] == [letter == "f" for letter in letters]
    assert not matches(finding.when, {**grid[0], "parallel.tp": 1}.get)
