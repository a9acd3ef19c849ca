"""The search behind `shrink`, with a function in place of real cells, and the script that it writes."""

import ast
import sys
import types

import builders
import pytest

from matrixrun.core import events
from matrixrun.core.baseline import GateBaseline
from matrixrun.core.config import CellConfig
from matrixrun.runner.request import RunRequest
from matrixrun.triage.shrink.bug_report import repro_script, write_report
from matrixrun.triage.shrink.reductions import CellReducer, changed_settings
from matrixrun.triage.shrink.shrink import _pick_cell
from matrixrun.triage.shrink.shrinker import Shrinker

MISMATCH = builders.cause("the answers differ", type="Mismatch", kind="mismatch")


@pytest.fixture
def shrink(project):
    def search(suite, fails, *, workarounds=(), runs=100):
        """Shrinks the suite's last cell. With a baseline, `fails` stands for the comparison."""
        project.write("suites/s.yaml", suite)
        selection = RunRequest(overrides=["suite=s"])
        cells = {cell.key: cell for cell in selection.matrix("cpu").cells}
        *_, last = cells.values()
        pair = [last, cells[last.baseline]] if last.baseline else [last]
        runs_left = iter(range(runs))

        def run(trials):
            if next(runs_left, None) is None:
                return builders.run(trials, stop="interrupted")
            run_events = []
            for cell in trials:
                does_fail = fails(changed_settings(cell.config))
                run_events += builders.attempt_events(
                    cell, "failed" if does_fail and not last.baseline else "passed"
                )
                if does_fail and cell.baseline:
                    run_events.append(
                        events.CellCompared(cell=cell.key, baseline=cell.baseline, cause=MISMATCH)
                    )
            return builders.run(trials, *run_events)

        reducers = [CellReducer(selection.loaded, cell, workarounds) for cell in pair]
        return Shrinker(reducers, MISMATCH if last.baseline else builders.cause(), run, print).shrink()

    return search


def remaining_settings(result):
    settings = changed_settings(result.cell.config)
    return {
        key: value for key, value in settings.items() if key.startswith(("engine", "parallel", "vars", "env"))
    }


def test_settings_that_are_removable_alone_may_not_be_removable_together(shrink):
    suite = "set: {command: [a], engine.a: 1, engine.b: 1, engine.c: 1}"

    result = shrink(suite, lambda s: "engine.a" in s or "engine.b" in s)

    assert remaining_settings(result) in ({"engine.a": 1}, {"engine.b": 1})


def test_a_setting_is_tried_again_after_another_is_removed(shrink):
    suite = "set: {command: [a], engine.a: 1, engine.b: 1}"

    assert remaining_settings(shrink(suite, lambda s: "engine.a" in s or "engine.b" not in s)) == {}


def test_a_key_that_the_command_needs_moves_down_its_axis(shrink):
    suite = "set: {command: [a, '${vars.n}']}\nmatrix: {vars.n: [1, 2, 4, 8, 16, 32]}"

    result = shrink(suite, lambda s: s["vars.n"] >= 4)

    assert result.cell.config["command"] == ["a", "4"]


def test_rows_halve_and_an_engine_behind_ray_data_is_tried_alone(shrink):
    suite = (
        "set: {model: distilgpt2, driver: ray_data, workload.rows: 60, parallel.replicas: {min: 1, max: 4}}"
    )

    config = shrink(suite, lambda s: s["workload.rows"] >= 7).cell.config

    assert (config["workload"]["rows"], config["driver"], config["parallel"]["replicas"]) == (8, "vllm", 1)


def test_memory_limits_are_kept_and_the_report_says_so(shrink, tmp_path):
    result = shrink("set: {model: distilgpt2, engine.kv_cache_memory_bytes: 1024, engine.seed: 1}", bool)

    assert remaining_settings(result) == {"engine.kv_cache_memory_bytes": 1024}
    assert "to limit memory use: engine.kv_cache_memory_bytes" in write_report(result, tmp_path, tmp_path)


def test_a_workaround_is_reduced_like_any_other_setting(shrink):
    rule = "{issue: o/r#1, reason: Known., action: workaround, set: {engine.a: 1, engine.b: 1}}"

    result = shrink(
        f"set: {{command: [a]}}\nknown_issues: {{w: {rule}}}", lambda s: "engine.a" in s, workarounds=["w"]
    )

    assert remaining_settings(result) == {"engine.a": 1}


def test_a_mismatch_shrinks_with_its_baseline(shrink, project):
    suite = (
        "set: {model: distilgpt2, engine.seed: 1, compare: {parallel.tp: 1}}\nmatrix: {parallel.tp: [1, 2]}"
    )

    write_report(shrink(suite, bool), project.path, project.path)

    baseline, failing = RunRequest(overrides=["suite=./suite.yaml"]).matrix("cpu").cells
    assert [(c.config["parallel"]["tp"], c.config["engine"]) for c in (baseline, failing)] == [
        (1, {}),
        (2, {}),
    ]
    assert failing.baseline == baseline.key


def test_an_interrupted_search_keeps_its_progress(shrink, tmp_path):
    result = shrink("set: {command: [a], engine.a: 1}", bool, runs=1)

    assert remaining_settings(result) == {"engine.a": 1}
    assert "it may shrink further" in write_report(result, tmp_path, tmp_path)


def test_users_text_survives_the_suite_and_the_report(shrink, project):
    suite = r"""set: {command: [a, '\${HOME} ``` no'], vars.a: '2.10'}"""
    result = shrink(suite, lambda s: "vars.a" in s)

    assert "\n````yaml\n" in write_report(result, project.path, project.path)
    (cell,) = RunRequest(overrides=["suite=./suite.yaml"]).matrix("cpu").cells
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
def test_the_script_needs_only_vllm_and_sends_the_same_requests(project, monkeypatch, overrides, task):
    base_overrides = [
        "model=distilgpt2",
        "parallel.tp=2",
        "engine.seed=3",
        "workload.rows=2",
        "env.HF_TOKEN=hf_0123456789",
    ]
    (cell,) = RunRequest(overrides=[*overrides, *base_overrides]).matrix("cpu").cells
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
    text = repro_script(CellConfig(cell.config))

    exec(text, {"__name__": "__main__"})

    nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert {getattr(node, "module", node.names[0].name) for node in nodes} == {"os", "vllm"}
    assert calls == [{"model": "distilbert/distilgpt2", "tensor_parallel_size": 2, "seed": 3}, (task, 2)]
    assert (environ["VLLM_NO_USAGE_STATS"], environ["VLLM_HOST_IP"]) == ("1", "127.0.0.1")
    assert "hf_0123456789" not in text


def test_the_named_cell_is_picked_although_the_sibling_of_its_gates_failed_too():
    sibling = builders.cell({"vars.n": 1})
    named = builders.cell({"vars.n": 2}, gate_baseline=GateBaseline(source=sibling.id, cell=sibling.key))
    run = builders.run([sibling, named], *(builders.attempt_events(c, "failed") for c in (sibling, named)))

    assert _pick_cell(run, named.id).cell is named
