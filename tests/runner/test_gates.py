"""Gates, baselines and further rounds, from a suite's text to its verdicts."""

import itertools
import json
import math

import builders
import pytest
from gated_runs import GatedProject, judgements

from matrixrun.cli.main import main
from matrixrun.core.errors import ConfigError
from matrixrun.core.machine import Gpu, Node
from matrixrun.storage.history.fingerprints import Fingerprints

COMMAND = "set: {command: ['true'], retry.backoff: 0}\nmatrix: {vars.v: [old, new]}\n"
MODEL = """
    set:
      model: {id: org/model, heads: 8, kv_heads: 8, layers: 2, head_dim: 8, weights: 1MiB, dtype: bfloat16}
      workload: {data: [{prompt: q, expected: "4"}], score: exact}
    matrix: {vars.v: [old, new]}
"""
SIBLING = "baseline={vars.v:old}"
NEW = "vars.v=new"
RULE = "known_issues: {slow: {issue: 'a/b#1', reason: known, %s}}\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return GatedProject(tmp_path, COMMAND)


def by_side(old, new):
    """Measure these metrics. A list has one item for each attempt, and its last repeats."""

    def measure(vars, round):
        values = {"old": old, "new": new}[vars["v"]]
        return values[min(round, len(values)) - 1] if isinstance(values, list) else values

    return measure


def rows(wrong=(), total=200):
    return {"rows": [number not in wrong for number in range(1, total + 1)]}


def attempts_of(run, id=NEW):
    return run.records[f"demo:{id}"].attempts


@pytest.mark.parametrize(
    ("gate", "metrics", "verdict", "text"),
    [
        ("loss.max=0.5", {"loss": 0.5}, "passed", ""),
        ("loss.max=0.5", {"loss": 0.51}, "failed", "loss is 0.51, and the limit is max 0.5"),
        ("loss.min=-1", {"loss": -2}, "failed", "loss is -2, and the limit is min -1"),
        ("ttft_p99.max=800ms", {"ttft_p99": 0.9}, "failed", "ttft_p99 is 0.9 s, and the limit is max 0.8 s"),
        ("accuracy.min=80%", {"accuracy": 0.8}, "passed", ""),
        ("kv_bytes.max=1GiB", {"kv_bytes": 2**31}, "failed", "2 GiB, and the limit is max 1 GiB"),
        ("eval.loss.max=1", {"eval.loss": 2}, "failed", "eval.loss is 2"),
        ("los.max=1", {"loss": 0}, "error", "has no metric los; did you mean 'loss'?"),
        ("loss.max=1", {"loss": math.nan}, "error", "not finite"),
        ("loss.min=1", {"loss": math.inf}, "error", "not finite"),
        ("loss.max_rise=5%", {}, "error", "has no metric loss"),
        ("loss.max=1", {"text": '\ufeff{"loss": 0}\r\n'}, "passed", ""),
        ("loss.max=1", {"text": '{"loss": 0'}, "error", "metrics.json is not JSON"),
        ("loss.max=1", {"text": "[1]"}, "error", "one flat object"),
        ("loss.max=1", {"loss": True}, "error", "only numbers"),
        ("loss.max=1", {"loss": 0, "peak_memory": 1}, "error", "measures itself"),
    ],
)
def test_a_fixed_gate(project, gate, metrics, verdict, text):
    judgement = judgements(project.run(by_side(metrics, metrics), f"gates.{gate}"))[NEW]
    assert judgement.verdict == verdict
    assert text in judgement.reason
    assert (verdict == "failed") == bool(judgement.cause and judgement.cause.kind == "regression")


def test_a_cell_without_gates_may_keep_another_kind_of_metrics_file(project):
    judgement = judgements(project.run(by_side({"a": 1}, {"a": {"b": 1}})))[NEW]
    assert judgement.verdict == "passed"
    assert "must hold only numbers" in judgement.attempt.notes[0]


@pytest.mark.parametrize(
    ("override", "text"),
    [
        ("gates.loss=1", "must be a mapping of limits"),
        ("gates.loss.maximum=1", "no limit named 'maximum'"),
        ("gates.loss.max=fast", "must be a number"),
        ("gates.loss.max=true", "must be a number"),
        ("gates.loss={min:2,max:1}", "above the max"),
        ("gates.loss.max_drop=-5%", "negative"),
        ("gates.accuracy.min=80", "from 0 to 1"),
        ("gates.ttft_p99.max=5%", "not a share"),
        ("gates.tokens_per_second.min=5s", "must be a number"),
        ("baseline=nowhere.json", "No such file"),
        ("baseline=suites", "not a run's folder"),
        ("baseline=suites/demo.yaml", "not a baseline"),
        ("baseline={vars.v:oldd}", "no cell has the baseline value"),
        ("baseline={paralel:1}", "no key and no axis"),
        ("retry.kinds=[regression]", "must be one of"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(project, override, text):
    with pytest.raises(ConfigError, match=text):
        project.plan(override)


@pytest.mark.parametrize("rule", ["", RULE % "action: flaky"])
def test_a_lucky_retry_cannot_hide_a_regression(project, rule):
    project.write(COMMAND + rule)
    run = project.run(by_side({"n": 1}, [{"n": 0}, {"n": 1}]), "gates.n.min=1", "retry.kinds=[any]")
    assert judgements(run)[NEW].verdict == "failed"
    assert len(attempts_of(run)) == 1


def test_a_fixed_gate_must_hold_in_every_round(project):
    run = project.run(by_side({"n": 1}, [{"n": 0}, {"n": 1}]), "gates.n.min=1", "repeat=3")
    assert judgements(run)[NEW].reason.startswith("failed in 1 of 3 rounds")


@pytest.mark.parametrize(
    ("rule", "new", "verdict"),
    [
        ("kind: regression", {"n": 0, "m": 1}, "xfailed"),
        ("error: n is 0", {"n": 0, "m": 0}, "failed"),
        ("kind: regression", {"n": 0}, "error"),
        ("kind: regression, action: flaky", [{"n": 0, "m": 1}, {"n": 1, "m": 1}], "flaky"),
    ],
)
def test_a_rule_covers_only_the_regression_that_it_describes(project, rule, new, verdict):
    project.write(COMMAND + RULE % rule)
    run = project.run(by_side({"n": 1, "m": 1}, new), "gates={n:{min:1},m:{min:1}}")
    assert judgements(run)[NEW].verdict == verdict


@pytest.mark.parametrize(
    ("limit", "value", "verdict"),
    [
        ("max_drop=5%", 95, "passed"),
        ("max_drop=5%", 94.9, "failed"),
        ("max_drop=5%", 500, "passed"),
        ("max_rise=2", 102, "passed"),
        ("max_rise=2", 103, "failed"),
    ],
)
@pytest.mark.parametrize("baseline", [SIBLING, "baseline=before", "baseline=null"])
def test_each_kind_of_baseline_gives_the_same_verdict(project, baseline, limit, value, verdict):
    project.run(by_side({"n": 100}, {"n": 100}), name="before")
    if baseline == "baseline=null":
        assert main(["accept", "before"]) == 0
    judgement = judgements(project.run(by_side({"n": 100}, {"n": value}), baseline, f"gates.n.{limit}"))[NEW]
    assert judgement.verdict == verdict
    assert [(gate.value, gate.baseline) for gate in judgement.gates] == [(value, 100)]


def test_a_cell_that_the_baseline_lacks_is_new_and_keeps_its_fixed_gates(project):
    project.run(by_side({"n": 100}, None), name="before", only=["vars.v=old"])
    gates = "baseline=before", "gates.n={min:10,max_drop:1%}"
    new = judgements(project.run(by_side({"n": 100}, {"n": 10}), *gates))[NEW]
    assert (new.verdict, new.gates[0].state) == ("passed", "new")
    assert judgements(project.run(by_side({"n": 100}, {"n": 9}), *gates, name="low"))[NEW].verdict == "failed"


def test_a_sibling_that_fails_is_an_error(project):
    crash = {"result": {"ending": "failed", "cause": builders.cause()}}
    judgement = judgements(project.run(by_side(crash, {"speed": 1}), SIBLING, "gates.speed.max_drop=5%"))[NEW]
    assert judgement.verdict == "error"
    assert "the baseline vars.v=old did not pass" in judgement.reason


def test_gates_and_a_path_are_no_part_of_an_id_or_of_history(project):
    project.run(by_side({}, {}), name="before")
    plain, gated = project.plan().cells, project.plan("baseline=before", "gates.n.min=1").cells
    assert [(cell.id, Fingerprints().compute(cell)) for cell in plain] == [
        (cell.id, Fingerprints().compute(cell)) for cell in gated
    ]


def test_filters_and_shards_keep_a_cell_with_its_sibling(project):
    assert len(project.plan(SIBLING, only=[NEW]).cells) == 2
    assert sorted(len(project.plan(SIBLING, f"shard={n}/2").cells) for n in (1, 2)) == [0, 2]


def test_a_resumed_run_keeps_the_baseline_that_it_started_with(project):
    project.run(by_side({"n": 100}, {"n": 100}), name="before")
    main(["accept", "before"])
    project.run(by_side({"n": 100}, {"n": 50}), "gates.n.max_drop=5%", steps=1)
    (project.path / "baselines/demo.json").unlink()
    assert judgements(project.run(by_side({"n": 100}, {"n": 50})))[NEW].verdict == "failed"


def test_accept_keeps_other_cells_and_takes_a_regression_on_purpose(project, capsys):
    project.run(by_side({"n": 1, "a": math.nan}, {"n": 2}), name="first")
    main(["accept", "first"])
    project.run(by_side(None, {"n": 0}), "gates.n.max_drop=0", name="second", only=[NEW])
    assert main(["accept", "second"]) == 0
    stored = json.loads((project.path / "baselines/demo.json").read_text())
    assert stored["format"] == 1
    assert {id: cell[0]["metrics"] for id, cell in stored["cells"].items()} == {
        NEW: {"n": 0},
        "vars.v=old": {"n": 1},
    }
    assert "vars.v=new is accepted although it is red" in capsys.readouterr().out


def test_accuracy_is_gated_without_being_asked_and_lists_the_rows(project):
    project.write(MODEL)
    run = project.run(by_side(rows([1]), rows(range(10, 25))), SIBLING)
    judgement = judgements(run)[NEW]
    assert "accuracy is 0.925 against the baseline's 0.995" in judgement.reason
    assert "15 of 200 rows turned wrong: rows 10, 11" in judgement.reason
    assert judgement.gates[0].turned_wrong == tuple(range(10, 25))
    assert judgement.gates[0].examples[0].prompt == "q10"
    assert len(attempts_of(run)) == 1


def test_rows_that_flip_both_ways_pass_with_the_smallest_drop(project):
    project.write(MODEL)
    run = project.run(by_side(rows(range(1, 9)), rows(range(20, 30))), SIBLING)
    (gate,) = judgements(run)[NEW].gates
    assert (gate.state, len(attempts_of(run))) == ("passed", 1)
    assert 0.09 < gate.smallest_drop < 0.12


@pytest.mark.parametrize(("again", "verdict"), [(range(1, 9), "failed"), ((), "passed")])
def test_a_close_call_is_measured_again_on_both_sides(project, again, verdict):
    project.write(MODEL)
    run = project.run(by_side(rows(), [rows(range(1, 6)), rows(again)]), SIBLING)
    assert (len(attempts_of(run)), len(attempts_of(run, "vars.v=old"))) == (2, 2)
    assert judgements(run)[NEW].gates[0].rounds == 2
    assert judgements(run)[NEW].verdict == verdict


def test_a_baseline_with_other_rows_is_an_error(project):
    project.write(MODEL)
    project.run(by_side(rows(total=50), rows(total=50)), name="before")
    judgement = judgements(project.run(by_side(rows(), rows()), "baseline=before"))[NEW]
    assert judgement.verdict == "error"
    assert "has other rows" in judgement.reason


def test_a_stored_timing_needs_the_same_rows_and_hardware(project):
    project.write(MODEL)
    measure, gate = by_side(*[{**rows(), "speed": 1}] * 2), "gates.speed.max_drop=5%"
    project.run(measure, name="before")
    main(["accept", "before"])
    other = (Node(name="n", cpus=8, memory=2**36, gpus=(Gpu(id="0", memory=2**35, name="NVIDIA L4"),)),)
    assert "other hardware (NVIDIA H100" in judgements(project.run(measure, gate, nodes=other))[NEW].reason
    assert judgements(project.run(measure, nodes=other, name="untimed"))[NEW].verdict == "passed"
    run = project.run(measure, gate, "workload.data=[{prompt:other,expected:'4'}]", name="rows")
    assert "has other rows" in judgements(run)[NEW].reason


@pytest.mark.parametrize(
    "change",
    [
        "workload.data=[{prompt:other,expected:'4'}]",
        "workload.data=[{prompt:q,expected:'4',sampling:{max_tokens:3}}]",
        "workload.sampling.max_tokens=3",
    ],
)
@pytest.mark.parametrize("metric", ["speed", "hits"])
def test_no_metric_is_compared_with_one_of_another_workload(project, metric, change):
    project.write(MODEL)
    measure = by_side(*[{**rows(), metric: 1}] * 2)
    project.run(measure, name="before")
    run = project.run(measure, "baseline=before", f"gates.{metric}.max_drop=5%", change)
    judgement = judgements(run)[NEW]
    assert (judgement.verdict, judgement.gates[-1].state) == ("error", "error")
    assert "has other rows, sampling parameters or load" in judgement.gates[-1].detail


@pytest.mark.parametrize(
    ("limit", "old", "new", "verdict"),
    [
        ("max_drop=0.2", rows(), rows(range(1, 31)), "passed"),
        ("max_drop=0.01", rows(), rows(range(1, 4)), "failed"),
        ("max_rise=0.1", rows(), rows(range(1, 31)), "failed"),
        ("max_rise=0.1", rows(range(1, 31)), rows(), "failed"),
        ("max_rise=0.1", rows(range(1, 11)), rows(), "passed"),
        ("min=0.5", rows(), rows(range(1, 31)), "failed"),
    ],
)
def test_only_max_drop_takes_the_place_of_the_paired_test(project, limit, old, new, verdict):
    project.write(MODEL)
    run = project.run(by_side(old, new), SIBLING, f"gates.accuracy.{limit}")
    assert judgements(run)[NEW].verdict == verdict


@pytest.mark.parametrize("baseline", [SIBLING, "baseline=before"])
def test_many_cells_share_the_false_alarms_of_a_run_also_in_a_rerun_of_one(project, baseline):
    project.write(MODEL.replace("[old, new]", f"[old, new], vars.n: {list(range(25))}"))
    project.run(by_side(rows(), rows()), name="before")
    cells = project.plan(baseline, "gates.speed.max_drop=5%", only=[f"{NEW},vars.n=0"]).cells
    tests = 2 * (25 if baseline == SIBLING else 50)
    assert {cell.gate_baseline.false_alarm_rate for cell in cells} == {0.05 / tests}


@pytest.mark.parametrize(
    ("speeds", "state", "rounds"),
    [
        ([99], "passed", 1),
        ([80, 99], "passed", 3),
        ([80], "failed", 3),
        ([80, 84, 78, 81, 80, 82, 79], "failed", 5),
        ([80, 90, 110] * 4, "noisy", 10),
    ],
)
def test_a_timing_past_a_stored_baseline_is_measured_again(project, speeds, state, rounds):
    project.run(by_side({"speed": 100}, {"speed": 100}), name="before")
    measure = by_side({"speed": 100}, [{"speed": speed} for speed in speeds])
    run = project.run(measure, "baseline=before", "gates.speed.max_drop=5%")
    assert (judgements(run)[NEW].gates[0].state, len(attempts_of(run))) == (state, rounds)
    assert judgements(run)[NEW].red == (state == "failed")


def latencies(*values):
    return [{"latency_p50": value} for value in values]


TIMED = SIBLING, "gates.latency_p50.max_rise=5%", "resources.gpus=1", "resources.gpu_memory=1GiB"


@pytest.mark.parametrize(
    ("new", "state", "rounds"),
    [
        (latencies(1.2, 1.21, 1.2), "failed", 3),
        (latencies(1.04), "passed", 3),
        (latencies(1.01, 0.98, 1.02), "passed", 3),
        (latencies(1.1, 1, 1.01, 1), "passed", 6),
        (latencies(0.95, 1.3, 1.04, 1.3), "failed", 9),
        (latencies(*[1.3, 1.3, 0.6] * 4), "noisy", 10),
    ],
)
def test_a_timing_fails_only_when_the_change_is_real_and_past_the_limit(project, new, state, rounds):
    run = project.run(by_side(latencies(1), new), *TIMED)
    assert (judgements(run)[NEW].gates[0].state, len(attempts_of(run))) == (state, rounds)
    assert judgements(run)[NEW].red == (state == "failed")
    assert "rounds" not in judgements(run)[NEW].reason


def test_timings_are_taken_in_turns_on_gpus_that_nothing_else_uses(project):
    cases = {
        "timed": {"set": {"baseline.vars.v": "old", "gates.latency_p50.max_rise": "5%"}},
        "other": {"matrix": {"vars.n": list(range(60))}},
    }
    project.write(f"{COMMAND}cases: {json.dumps(cases)}")
    nodes = (builders.node(gpus=2),)
    run = project.run(by_side(latencies(1), latencies(1)), *TIMED[2:], nodes=nodes)
    attempts = sorted(
        ((attempt, record.cell) for record in run.records.values() for attempt in record.attempts),
        key=lambda pair: pair[0].start,
    )
    timed = [(attempt, cell.axes["vars.v"]) for attempt, cell in attempts if cell.axes["case"] == "timed"]
    assert [side for _, side in timed] == ["new", "old", "old", "new", "new", "old"]
    assert all(before.end <= after.start for (before, _), (after, _) in itertools.pairwise(timed))
    (gpus,) = {attempt.gpus for attempt, _ in timed}
    during = [a for a, _ in attempts if a.end > timed[0][0].start and a.start < timed[-1][0].end]
    assert sum(attempt.gpus == gpus for attempt in during) == 6 < len(during)


def test_a_cell_with_a_gate_on_time_shares_neither_its_gpu_nor_without_one_its_cores(project):
    def demand(*overrides):
        return project.plan(*overrides).schedule.jobs[f"demo:{NEW}"].demand

    assert demand("gates.loss.max=1", *TIMED[2:]).gpu_memory == 2**30
    assert demand("gates.startup.max=5s", *TIMED[2:]).gpu_memory is None
    assert (demand("gates.loss.max=1").cpus, demand("gates.ttft_p50.max=1").cpus) == (1, 8)


@pytest.mark.parametrize("steps", range(1, 12))
def test_turns_survive_an_interruption_at_any_step(project, steps):
    measure = by_side(latencies(1), latencies(1.2))
    project.run(measure, *TIMED, steps=steps)
    judgement = judgements(project.run(measure))[NEW]
    assert (judgement.verdict, judgement.gates[0].rounds) == ("failed", 3)
