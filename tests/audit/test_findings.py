"""What an audit concludes from evidence that real runs give only by chance."""

import dataclasses
import random

import builders
import pytest

from matrixrun.audit.findings import Trial, finding_of
from matrixrun.core.when import matches

ENDINGS = {"p": "passed", "f": "failed", "e": "error", "t": "timeout"}


def audit(tries, *, stop=None, **fields):
    """`tries` pairs each cell's axes with a letter for each try. A dot is a try that never ran."""
    rule = builders.rule(**{"error": "out of range", **fields})
    probe = dataclasses.replace(rule, action="xfail", strict=False)
    trials, happened = [], []
    for axes, letters in tries:
        cell = builders.cell(axes, rules=(probe,))
        copies = [dataclasses.replace(cell, id=f"{cell.id},try={n}") for n in range(len(letters))]
        trials.append(Trial(cell, probe, tuple(copies)))
        happened += [builders.tried(c, ENDINGS[e]) for c, e in zip(copies, letters, strict=True) if e != "."]
    run = builders.run([cell for trial in trials for cell in trial.lifted], *happened, stop=stop)
    return finding_of(rule, trials, run)


def by_tp(*letters):
    return [({"parallel.tp": 2**power}, each) for power, each in enumerate(letters)]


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
def test_a_cell_is_cleared_only_when_luck_does_not_explain_its_passes(tries, state):
    assert audit(tries).state == state


@pytest.mark.parametrize("untried", ["e", ""])
def test_a_rule_is_kept_for_the_cells_that_could_not_be_tried(untried):
    found = audit(by_tp("p", untried))

    assert (found.state, found.when) == ("narrower", ({"parallel.tp": ">=2"},))


def test_a_race_whose_tries_were_cut_short_is_not_called_mended():
    found = audit(by_tp("ppp......."), stop="interrupted")

    assert (found.state, found.untested) == ("untested", ["the run was interrupted"])


def test_a_skip_that_names_no_failure_is_there_for_a_hang_too():
    assert audit(by_tp("t"), action="skip", error=None).state == "needed"


def test_the_narrower_condition_keeps_the_old_bounds_and_keys():
    found = audit(by_tp("p", "f", "f"), when=({"parallel.tp": "<=4", "device": "cpu"},))

    assert found.when == ({"parallel.tp": ">=2,<=4", "device": "cpu"},)


@pytest.mark.parametrize("seed", range(40))
def test_the_narrower_condition_takes_every_cell_that_failed_and_none_that_passed(seed):
    chance = random.Random(seed)
    grid = [{"parallel.tp": tp, "vars.a": a, "vars.b": b} for tp in (2, 4, 8) for a in "xyz" for b in (0, 1)]
    letters = ["p", "f", *chance.choices("pf", weights=(1, chance.random() * 3), k=len(grid) - 2)]
    chance.shuffle(letters)

    found = audit(list(zip(grid, letters, strict=True)), when=({"parallel.tp": ">=2"},))

    assert [matches(found.when, axes.get) for axes in grid] == [letter == "f" for letter in letters]
    assert not matches(found.when, {**grid[0], "parallel.tp": 1}.get)
