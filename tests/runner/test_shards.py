"""Splitting cells into shards."""

import pytest
from builders import cell as make_cell
from hypothesis import given, settings
from hypothesis import strategies as st
from suite_project import COMMAND, Project

import matrixrun
from matrixrun.matrix.expand import Matrix
from matrixrun.runner.shards import select_shard


def split(cells, count):
    return [select_shard(Matrix((), tuple(cells)), f"{n}/{count}").cells for n in range(1, count + 1)]


def make_cells(estimates, baselines=()):
    baseline_keys = {n: f"demo:vars.n={other}" for n, other in enumerate(baselines)}
    return [
        make_cell({"vars.n": n}, set={"estimate": seconds}, baseline=baseline_keys.get(n))
        for n, seconds in enumerate(estimates)
    ]


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.floats(0, 100), max_size=12), st.lists(st.integers(0, 12), max_size=6), st.integers(1, 5))
def test_each_cell_is_in_one_shard_with_its_baseline_in_any_order(estimates, baselines, count):
    cells = make_cells(estimates, baselines)
    parts = split(cells, count)
    shard_by_key = {cell.key: n for n, part in enumerate(parts) for cell in part}

    assert sorted(cell.key for part in parts for cell in part) == sorted(cell.key for cell in cells)
    assert all(
        shard_by_key[cell.baseline] == shard_by_key[cell.key]
        for cell in cells
        if cell.baseline in shard_by_key
    )
    assert [part[::-1] for part in split(cells[::-1], count)] == parts


@pytest.mark.parametrize(
    ("estimates", "expected_loads"),
    [([10] * 9 + [90], [(90, 1), (90, 9)]), ([0] * 4, [(0, 2), (0, 2)]), ([5], [(5, 1), (0, 0)])],
)
def test_shards_are_balanced_by_estimate_and_then_by_number(estimates, expected_loads):
    parts = split(make_cells(estimates), 2)
    assert [(sum(cell.config["estimate"] for cell in part), len(part)) for part in parts] == expected_loads


def test_shards_split_what_coverage_keeps_and_a_named_cell_runs_in_any(tmp_path):
    axes = "matrix: {vars.a: [1, 2], vars.b: [1, 2], vars.c: [1, 2]}"
    Project(tmp_path).write("suites/s.yaml", COMMAND + axes)

    def ids(*overrides, **options):
        return [cell.id for cell in matrixrun.load("suite=s", *overrides, cwd=tmp_path, **options).cells]

    halves = ids("coverage=pairwise", "shard=1/2"), ids("coverage=2", "shard=2/2")
    assert [len(half) for half in halves] == [2, 2]
    assert sorted(halves[0] + halves[1]) == ids("coverage=pairwise")
    assert ids("coverage=pairwise", "shard=1/2", cells=ids()) == ids()


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("shard=0/4", "count from 1"),
        ("shard=5/4", "no shard 5"),
        ("shard=2", "2/4"),
        ("coverage=0", "pairwise"),
    ],
)
def test_a_bad_value_is_explained(tmp_path, override, expected):
    assert expected in Project(tmp_path).error(COMMAND, override)
