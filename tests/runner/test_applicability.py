"""A `compare` or a check applies wherever it can, and is refused if it can apply nowhere."""

import pytest

from matrixrun.core.errors import ConfigError
from matrixrun.runner.request import RunRequest
from matrixrun.triage.known_issues.inventory import load_inventory

EAGER = "compare: {engine.eager: true}"
AXIS = "matrix: {engine.eager: [true, false]}"
PAIRED = "matrix: {mode: {a: {engine.eager: true}, b: {engine.eager: false}}}"
CASES = "cases: {a: {set: {engine.eager: true}}, b: {set: {engine.eager: false}}}"


@pytest.fixture
def request_for(tmp_path):
    """Write a suite whose second line is `setting`."""

    def build(setting, rest="", *overrides, **filters):
        files = {
            "suites/s.yaml": f"set:\n  {setting}\n  model: distilgpt2\n{rest}\n",
            "conf/model/a.yaml": "id: org/a\ndtype: float32\n",
            "conf/model/b.yaml": "id: org/b\ndtype: float16\n",
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return RunRequest(overrides=["suite=s", *overrides], multirun=True, cwd=tmp_path, **filters)

    return build


def baselines(request):
    return {cell.id: cell.baseline[2:] for cell in request.matrix("cpu").cells if cell.baseline}


@pytest.mark.parametrize(
    ("setting", "rest", "overrides", "expected"),
    [
        (EAGER, AXIS, [], {"engine.eager=false": "engine.eager=true"}),
        (EAGER, "", ["engine.eager=true,false"], {"engine.eager=false": "engine.eager=true"}),
        (EAGER, PAIRED, [], {"mode=b": "mode=a"}),
        (EAGER, CASES, [], {"case=b": "case=a"}),
        ("compare: {case: a}", CASES, [], {"case=b": "case=a"}),
        ("compare: {model.dtype: float32}", "matrix: {model: [a, b]}", [], {"model=b": "model=a"}),
        (
            "compare: {model: a}",
            "cases: {x: {set: {model: a}}, y: {set: {model: b}}}",
            [],
            {"case=y": "case=x"},
        ),
        (
            EAGER,
            "matrix: {engine: [{eager: true}, {eager: false}]}",
            [],
            {"engine={eager:false}": "engine={eager:true}"},
        ),
        (
            EAGER,
            "matrix: {vars.n: [1]}\ninclude: [{vars.n: 1, engine.eager: true}]",
            [],
            {"vars.n=1": "engine.eager=true,vars.n=1"},
        ),
        (
            EAGER,
            "matrix: {vars.n: [1, 2]}\nadjust: [{when: {vars.n: 2}, set: {engine.eager: true}}]",
            [],
            {"vars.n=1": "vars.n=2"},
        ),
        (
            f"{EAGER}\n  engine.eager: ${{vars.on}}",
            "matrix: {vars.on: [true, false]}",
            [],
            {"vars.on=false": "vars.on=true"},
        ),
        (
            EAGER,
            PAIRED,
            ["vars.n=1,2"],
            {"mode=b,vars.n=1": "mode=a,vars.n=1", "mode=b,vars.n=2": "mode=a,vars.n=2"},
        ),
        (
            EAGER,
            "cases: {a: {set: {engine.eager: true}}, b: {matrix: {vars.n: [1, 2]}}}",
            [],
            {"case=b,vars.n=1": "case=a", "case=b,vars.n=2": "case=a"},
        ),
        (
            "compare: {engine.eager: true, parallel.tp: 1}",
            PAIRED,
            ["parallel.tp=1,2"],
            dict.fromkeys(
                ["mode=a,parallel.tp=2", "mode=b,parallel.tp=1", "mode=b,parallel.tp=2"],
                "mode=a,parallel.tp=1",
            ),
        ),
        ("compare: {engine.eager: true, parallel.tp: 1}", PAIRED, [], {"mode=b": "mode=a"}),
    ],
)
def test_a_comparison_applies_whichever_axis_changes_its_key(request_for, setting, rest, overrides, expected):
    assert baselines(request_for(setting, rest, *overrides)) == expected


@pytest.mark.parametrize(
    ("setting", "rest", "problem"),
    [
        ("compare: {engine.eagre: true}", AXIS, "did you mean 'engine.eager'"),
        ("compare: {engine.eager: true, engine.typo: null}", AXIS, "no cell has the key 'engine.typo'"),
        ("compare: {parallel.tp: 1}", "matrix: {parallel.tp: [2, 4]}", "baseline value parallel.tp=1"),
        ("compare: {mode: c}", PAIRED, "baseline value mode=c"),
        ("compare: {parallel.tp: 1}", AXIS, "nothing would be compared"),
        (EAGER, f"{AXIS}\nexclude: [{{engine.eager: false}}]", "nothing would be compared"),
        (
            EAGER,
            "include: [{engine.eager: true, vars.n: 1}, {engine.eager: false, vars.n: 2}]",
            "nothing would",
        ),
        (EAGER, "cases: {a: {set: {engine.eager: true, model: a}}, b: {}}", "nothing would be compared"),
        ("workload.checks.exact: true", AXIS, "no cell with it has `compare`"),
        ("workload.checks.regex: a\n  command: [a]", "", "the driver command runs no workload"),
        ("workload.checks.max_peak_memory: 1GiB\n  function: a:b", "", "could never fail"),
    ],
)
@pytest.mark.parametrize("overrides", [[], ["vars.other=1,2"]])
def test_what_can_apply_to_no_cell_is_refused_at_its_line(request_for, setting, rest, problem, overrides):
    with pytest.raises(ConfigError) as caught:
        request_for(setting, rest, *overrides).matrix("cpu")
    assert caught.value.where.endswith("s.yaml:2") and problem in str(caught.value)


def test_a_compare_in_one_case_is_not_excused_by_the_same_in_another(request_for):
    cases = f"cases:\n  a: {{set: {{{EAGER}}}, {AXIS}}}\n  b: {{set: {{{EAGER}, model: a}}}}"
    with pytest.raises(ConfigError, match=r"s\.yaml:6"):
        request_for("vars.n: 1", cases).matrix("cpu")


def test_a_compare_on_the_command_line_is_refused_too(request_for):
    with pytest.raises(ConfigError, match=r"^compare\.parallel\.tp=1"):
        request_for("vars.n: 1", AXIS, "compare.parallel.tp=1").matrix("cpu")


def test_cells_that_would_wait_for_each_other_are_refused(request_for):
    rest = f"{AXIS}\nadjust: [{{when: {{engine.eager: true}}, set: {{compare: {{engine.eager: false}}}}}}]"
    with pytest.raises(ConfigError, match="each a baseline of the other"):
        request_for(EAGER, rest).matrix("cpu")


@pytest.mark.parametrize(
    ("rest", "overrides", "filters", "count", "notice"),
    [
        (AXIS, [], {"cells": ["engine.eager=true"]}, 1, None),
        (PAIRED, [], {"only": ["mode=b"]}, 2, None),
        (AXIS, ["engine.eager=true"], {}, 1, None),
        (AXIS, ["engine.eager=false"], {}, 1, "The baseline is not in this run"),
        (AXIS, ["~compare"], {}, 2, None),
        (AXIS, ["~engine.eager"], {}, 1, "compare finds no baseline"),
        (PAIRED, ["mode=a"], {}, 1, None),
        (CASES, ["case=b"], {}, 1, "compare finds no baseline"),
        (f"{AXIS}\nexclude: [{{device: cpu, engine.eager: false}}]", [], {}, 1, None),
    ],
)
def test_a_narrowed_run_is_accepted(request_for, rest, overrides, filters, count, notice):
    matrix = request_for(f"{EAGER}\n  workload.checks.top_n: 9", rest, *overrides, **filters).matrix("cpu")
    assert len(matrix.cells) == count
    assert [text[: len(notice or "")] for text in matrix.notices] == ([notice] if notice else [])


@pytest.mark.parametrize(
    ("overrides", "notice"),
    [
        (["gates.accuracy.min=0.5"], "accuracy is gated in 1 cell without workload.score"),
        (["gates.accuracy.min=0.5", "workload.score=exact", "workload.data={generator:copying}"], None),
        (["gates.ttft_p99.max=1s"], "ttft_p99 is gated in 1 cell without workload.load"),
        (["gates.ttft_p99.max=1s", "workload.load.rate=2"], None),
        (["gates.tokens_per_second.min=1"], None),
    ],
)
def test_a_gate_on_what_the_workload_does_not_measure_is_announced(request_for, overrides, notice):
    notices = request_for("driver: vllm_serve", "", *overrides).matrix("cpu").notices

    assert [text.partition(",")[0] for text in notices] == ([notice] if notice else [])


def test_a_check_for_the_whole_suite_needs_only_one_cell_with_a_workload(request_for):
    request = request_for("workload.checks.regex: a", "cases: {a: {}, b: {set: {command: [a]}}}")
    assert len(request.matrix("cpu").cells) == 2


def test_an_excluded_baseline_is_not_replaced_by_another_cell_and_check_reports_it(request_for):
    request = request_for(EAGER, f"{PAIRED}\nexclude: [{{mode: a, vars.n: 2}}]", "vars.n=1,2")
    assert baselines(request)["mode=b,vars.n=2"] == "engine.eager=true,mode=b,vars.n=2"
    (finding,) = load_inventory(request).typos
    assert finding.where.endswith("s.yaml:2") and "mode=b,vars.n=2" in str(finding)
