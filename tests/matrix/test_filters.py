import json

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st
from suite_project import COMMAND, Project

from matrixrun.core.errors import ConfigError
from matrixrun.matrix.filters import select
from matrixrun.matrix.ids import format_term

SUITE = "matrix: {model: [Org/llava, Org/smol], parallel.tp: [1, 2, 4]}"
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)
_texts = st.lists(st.sampled_from([*"/,= '\"\\[]{}:#é1n", "..", "null", "true"]), max_size=5).map("".join)
_values = st.recursive(
    _texts | st.sampled_from(["\n", "a\nb", "a\\nb", "\t", "x" * 9000, "x" * 9001, 1, 1.5, True, None]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_texts, inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def picked(matrix, only=(), cells=()):
    return " ".join(f"{c.axes['model'][4]}{c.axes['parallel.tp']}" for c in select(matrix, only, cells).cells)


@pytest.mark.parametrize(
    ("only", "cells"),
    [
        (["parallel.tp>=2,model=*llava*"], "l2 l4"),
        (["parallel.tp = 1, 4"], "l1 l4 s1 s4"),
        (["parallel.tp!=[1,4], model!='Org/smol'"], "l2"),
        (["parallel.tp>1,parallel.tp<4"], "l2 s2"),
        (["parallel.tp=4", "model=Org/smol"], "l4 s1 s2 s4"),
        (["driver=vllm,timeout.total=30m,suite=s,engine=null,engine.seed=null,parallel.tp=1"], "l1 s1"),
        (["parallel.tp=8"], ""),
    ],
)
def test_only_selects_the_matching_cells(project, only, cells):
    assert picked(project.matrix(SUITE), only) == cells


@pytest.mark.parametrize("only", ["paralel.tp=2", "vars.nope=1", "parallel.tp", "parallel.tp=>2", "model="])
def test_a_bad_filter_is_refused(project, only):
    with pytest.raises(ConfigError, match="--only"):
        select(project.matrix(SUITE), [only], [])


def test_a_cell_is_picked_by_id_or_key_and_brings_its_baseline(project):
    matrix = project.matrix(SUITE, "compare.parallel.tp=1")
    assert picked(matrix, cells=["model=Org/smol,parallel.tp=4"]) == "s1 s4"
    assert (
        picked(matrix, cells=["s:model=Org/smol,parallel.tp=1", "parallel.tp=1,model=Org/llava"]) == "l1 s1"
    )
    with pytest.raises(ConfigError, match=r"did you mean model=Org/smol,parallel\.tp=2"):
        picked(matrix, cells=["model=Org/smal,parallel.tp=2"])


@seeded
@given(st.lists(_values, min_size=1, max_size=5, unique_by=lambda value: json.dumps(value, sort_keys=True)))
def test_any_values_give_distinct_ids_that_pick_their_cells(tmp_path_factory, values):
    project = Project(tmp_path_factory.getbasetemp() / "ids")
    matrix = project.matrix(f"{COMMAND}matrix: {{vars.x: {json.dumps(values)}}}")
    assert [cell.config["vars"]["x"] for cell in matrix.cells] == values
    for cell in matrix.cells:
        assert cell.id.isprintable()
        assert select(matrix, [], [cell.id]).cells == (cell,)


@seeded
@given(_texts)
def test_hydra_reads_text_in_an_id_back(text):
    assert OverridesParser.create().parse_override(format_term("vars.x", text)).value() == text
