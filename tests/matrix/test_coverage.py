import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from suite_project import COMMAND, Project

from matrixrun.core.errors import ConfigError
from matrixrun.matrix.coverage import cover


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def suite(*sizes, order=list, **more):
    axes = {f"vars.{name}": order(range(size)) for name, size in order(list(enumerate(sizes)))}
    return json.dumps({"set": {"command": ["echo"]}, "matrix": axes, **more})


def combinations(cells, strength):
    return {
        values for cell in cells for values in itertools.combinations(sorted(cell.axes.items()), strength)
    }


_excluded = st.dictionaries(st.sampled_from(["vars.0", "vars.1", "vars.2"]), st.integers(0, 2), min_size=2)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(
    st.lists(st.integers(1, 3), min_size=3, max_size=5), st.lists(_excluded, max_size=3), st.integers(1, 3)
)
def test_every_combination_that_exists_is_kept_and_no_cell_is_redundant(
    tmp_path_factory, sizes, exclude, strength
):
    whole = Project(tmp_path_factory.getbasetemp() / "cover").matrix(suite(*sizes, exclude=exclude))
    kept = cover(whole, strength).cells

    assert combinations(kept, strength) == combinations(whole.cells, strength)
    for cell in kept:
        assert combinations([cell], strength) - combinations([c for c in kept if c is not cell], strength)


@pytest.mark.parametrize(
    ("sizes", "most"), [((3, 3, 3, 3), 9), ((2,) * 10, 8), ((10, 10, 3, 2), 100), ((4, 4, 4, 4, 4), 20)]
)
def test_pairwise_needs_few_cells(project, sizes, most):
    assert len(cover(project.matrix(suite(*sizes)), 2).cells) <= most


def test_the_choice_does_not_depend_on_the_order_of_the_file(project):
    forwards, backwards = (
        {cell.id for cell in cover(project.matrix(suite(3, 3, 2, 2, order=order)), 2).cells}
        for order in (list, lambda axes: list(reversed(axes)))
    )
    assert forwards == backwards


def test_rows_and_baselines_stay_and_the_rest_is_counted(project):
    rows = [{"vars.0": 7}, {"vars.0": 1, "vars.1": 1, "vars.2": 1}]
    matrix = cover(project.matrix(suite(3, 3, 3, include=rows), "compare={vars.1:0}"), 2)
    keys = {cell.key for cell in matrix.cells}

    assert {"s:vars.0=7", "s:vars.0=1,vars.1=1,vars.2=1"} <= keys
    assert set() < {cell.baseline for cell in matrix.cells if cell.baseline} <= keys
    assert f"keeps {len(keys)} of 28 cells and leaves out {28 - len(keys)}" in matrix.notices[0]


def test_a_cell_that_a_rule_skips_does_not_replace_one_that_runs(project):
    rules = {"r": {"issue": "a/b#1", "reason": "Known.", "action": "skip", "when": {"vars.0": 0}}}
    whole = project.matrix(suite(2, 3, 3, known_issues=rules))

    running, kept = ([cell for cell in matrix.cells if not cell.rules] for matrix in (whole, cover(whole, 2)))
    assert combinations(kept, 2) == combinations(running, 2)


def test_each_case_is_covered_by_itself(project):
    cases = "matrix: {vars.a: [1, 2], vars.b: [1, 2], vars.c: [1, 2]}\ncases: {x: {}, y: {}}"
    kept = cover(project.matrix(COMMAND + cases), 2).cells

    assert [cell.axes["case"] for cell in kept] == ["x"] * 4 + ["y"] * 4


def test_a_strength_with_too_many_combinations_is_refused(project):
    with pytest.raises(ConfigError, match="limit of 1,000,000"):
        cover(project.matrix(suite(*[2] * 14)), 9)
