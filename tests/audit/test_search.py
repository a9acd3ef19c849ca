"""The search behind `shrink`, with a function in place of the cells' processes, and the script at its end."""

import ast
import sys
import types

import builders
import pytest

from matrixrun.api.selection import Selection
from matrixrun.audit.moves import Variations, settings_of
from matrixrun.audit.search import Search
from matrixrun.audit.upstream import script, write_report
from matrixrun.core import events

MISMATCH = builders.cause("the answers differ", type="Mismatch", kind="mismatch")


@pytest.fixture
def smallest(here):
    def search(suite, fails, *, workarounds=(), runs=100):
        """Shrinks the suite's last cell. With a baseline, `fails` stands for the comparison."""
        here.write("suites/s.yaml", suite)
        selection = Selection(overrides=["suite=s"])
        cells = {cell.key: cell for cell in selection.matrix("cpu").cells}
        *_, last = cells.values()
        pair = [last, cells[last.baseline]] if last.baseline else [last]
        left = iter(range(runs))

        def run(trials):
            if next(left, None) is None:
                return builders.run(trials, stop="interrupted")
            happened = []
            for cell in trials:
                is_hit = fails(settings_of(cell.config))
                happened += builders.tried(cell, "failed" if is_hit and not last.baseline else "passed")
                if is_hit and cell.baseline:
                    happened.append(
                        events.CellCompared(cell=cell.key, baseline=cell.baseline, cause=MISMATCH)
                    )
            return builders.run(trials, *happened)

        variations = [Variations(selection.request, cell, workarounds) for cell in pair]
        return Search(variations, MISMATCH if last.baseline else builders.cause(), run, print).smallest()

    return search


def moved(shrunk):
    found = settings_of(shrunk.cell.config)
    return {
        key: value for key, value in found.items() if key.startswith(("engine", "parallel", "vars", "env"))
    }


def test_settings_that_can_each_go_need_not_go_together(smallest):
    suite = "set: {command: [a], engine.a: 1, engine.b: 1, engine.c: 1}"

    shrunk = smallest(suite, lambda s: "engine.a" in s or "engine.b" in s)

    assert moved(shrunk) in ({"engine.a": 1}, {"engine.b": 1})


def test_a_setting_is_tried_again_once_the_one_that_held_it_is_gone(smallest):
    suite = "set: {command: [a], engine.a: 1, engine.b: 1}"

    assert moved(smallest(suite, lambda s: "engine.a" in s or "engine.b" not in s)) == {}


def test_a_key_that_the_command_needs_moves_down_its_axis(smallest):
    suite = "set: {command: [a, '${vars.n}']}\nmatrix: {vars.n: [1, 2, 4, 8, 16, 32]}"

    shrunk = smallest(suite, lambda s: s["vars.n"] >= 4)

    assert shrunk.cell.config["command"] == ["a", "4"]


def test_rows_halve_and_an_engine_behind_ray_data_is_tried_alone(smallest):
    suite = (
        "set: {model: distilgpt2, driver: ray_data, workload.rows: 60, parallel.replicas: {min: 1, max: 4}}"
    )

    config = smallest(suite, lambda s: s["workload.rows"] >= 7).cell.config

    assert (config["workload"]["rows"], config["driver"], config["parallel"]["replicas"]) == (8, "vllm", 1)


def test_what_bounds_memory_stays_and_the_report_says_so(smallest, tmp_path):
    shrunk = smallest("set: {model: distilgpt2, engine.kv_cache_memory_bytes: 1024, engine.seed: 1}", bool)

    assert moved(shrunk) == {"engine.kv_cache_memory_bytes": 1024}
    assert "to bound memory: engine.kv_cache_memory_bytes" in write_report(shrunk, tmp_path)


def test_a_workaround_is_part_of_the_config_and_can_go_like_any_setting(smallest):
    rule = "{issue: o/r#1, reason: Known., action: workaround, set: {engine.a: 1, engine.b: 1}}"

    shrunk = smallest(
        f"set: {{command: [a]}}\nknown_issues: {{w: {rule}}}", lambda s: "engine.a" in s, workarounds=["w"]
    )

    assert moved(shrunk) == {"engine.a": 1}


def test_a_mismatch_shrinks_with_its_baseline(smallest, here):
    suite = (
        "set: {model: distilgpt2, engine.seed: 1, compare: {parallel.tp: 1}}\nmatrix: {parallel.tp: [1, 2]}"
    )

    write_report(smallest(suite, bool), here.path)

    baseline, failing = Selection(overrides=["suite=./suite.yaml"]).matrix("cpu").cells
    assert [(c.config["parallel"]["tp"], c.config["engine"]) for c in (baseline, failing)] == [
        (1, {}),
        (2, {}),
    ]
    assert failing.baseline == baseline.key


def test_a_search_that_is_cut_short_keeps_what_it_has(smallest, tmp_path):
    shrunk = smallest("set: {command: [a], engine.a: 1}", bool, runs=1)

    assert moved(shrunk) == {"engine.a": 1}
    assert "it may shrink further" in write_report(shrunk, tmp_path)


def test_users_text_survives_the_suite_and_the_report(smallest, here):
    suite = r"""set: {command: [a, '\${HOME} ``` no'], vars.a: '2.10'}"""
    shrunk = smallest(suite, lambda s: "vars.a" in s)

    assert "\n````yaml\n" in write_report(shrunk, here.path)
    (cell,) = Selection(overrides=["suite=./suite.yaml"]).matrix("cpu").cells
    assert (cell.config["command"], cell.config["vars"]) == (["a", "${HOME} ``` no"], {"a": "2.10"})


@pytest.mark.parametrize(
    ("overrides", "task"),
    [
        ([], "generate"),
        (["workload=chat"], "chat"),
        (["workload=vision"], "chat"),
        (["workload.task=embed"], "embed"),
    ],
)
def test_the_script_needs_only_vllm_and_asks_what_the_cell_asked(here, monkeypatch, overrides, task):
    words = [
        "model=distilgpt2",
        "parallel.tp=2",
        "engine.seed=3",
        "workload.rows=2",
        "env.HF_TOKEN=hf_0123456789",
    ]
    (cell,) = Selection(overrides=[*overrides, *words]).matrix("cpu").cells
    calls = []

    class LLM:
        def __init__(self, **arguments):
            calls.append(arguments)

        def __getattr__(self, name):
            return lambda prompts, *_, **__: calls.append((name, len(prompts))) or []

    monkeypatch.setitem(
        sys.modules, "vllm", types.SimpleNamespace(LLM=LLM, SamplingParams=dict, PoolingParams=dict)
    )
    monkeypatch.setattr("os.environ", environ := {})
    text = script(cell.config)

    exec(text, {"__name__": "__main__"})

    nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert {getattr(node, "module", node.names[0].name) for node in nodes} == {"os", "vllm"}
    assert calls == [{"model": "distilbert/distilgpt2", "tensor_parallel_size": 2, "seed": 3}, (task, 2)]
    assert (environ["VLLM_NO_USAGE_STATS"], environ["VLLM_HOST_IP"]) == ("1", "127.0.0.1")
    assert "hf_0123456789" not in text
