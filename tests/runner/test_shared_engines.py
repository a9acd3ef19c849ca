"""Cells that use one engine in turn, with real Ray and a server that some prompts harm."""

import json
import os
import signal
import sys
from pathlib import Path

import fragile_server
import pytest
from project import Project, eventually
from ray_cluster import RayCluster

from matrixrun.cell import outputs

pytestmark = pytest.mark.ray

SECRET = "hf_0123456789abcdefghijklmnopqrstuv"
# Each value of env.ENGINE is another engine. The server answers with the words of the prompt.
SHARED = """
set:
  driver: openai
  model.id: stub
  share_engine: true
  server.command: COMMAND
  retry: {attempts: 1, backoff: 0}
  resources: {cpus: 1, memory: 1MiB}
  history: null
"""
SUITE = """
x-fine: &fine [{prompt: fine, expected: fine}]
cases:
  one: {set: {env.ENGINE: healthy, workload.data: [first]}}
  two: {set: {env.ENGINE: healthy, workload.data: [second, SECRET], timeout.total: 100}}
  three: {set: {env.ENGINE: healthy, workload: {data: *fine, score: contains}, gates.accuracy.min: 1}}
  poison: {set: {env.ENGINE: poisoned, workload.data: [poison]}}
  victim: {set: {env.ENGINE: poisoned, workload.data: *fine}}
  after_victim: {set: {env.ENGINE: poisoned, workload.data: *fine}}
  last: {set: {env.ENGINE: poisoned, workload.data: *fine}}
  poison_again: {set: {env.ENGINE: gated, workload.data: [poison]}}
  gated: {set: {env.ENGINE: gated, workload: {data: *fine, score: contains}, gates.accuracy.min: 1}}
  before_crash: {set: {env.ENGINE: crashing, workload.data: *fine}}
  crash: {set: {env.ENGINE: crashing, workload.data: [crash]}}
  after_crash: {set: {env.ENGINE: crashing, workload.data: *fine}}
  hang: {set: {env.ENGINE: crashing, workload.data: [hang], timeout.total: 4}}
  leak: {set: {env.ENGINE: leaking, workload.data: [leak]}}
  after_leak: {set: {env.ENGINE: leaking, workload.data: *fine}}
  copies:
    set: {env.ENGINE: copies, parallel.replicas: 2, workload.data: [a, b, c, d]}
    matrix: {workload.rows: [2, 4]}
"""
HANGS = """
matrix:
  prompt:
    a: {workload.data: [a]}
    b: {workload.data: [hang]}
    c: {workload.data: [c]}
    d: {workload.data: [d]}
"""
TIMED = """
  baseline: {env.ENGINE: old}
  gates.latency_p50.max_rise: 100000%
  workload: {data: [a, b], load.concurrency: 1}
matrix:
  env.ENGINE: [old, new]
  workload.rows: [1, 2]
"""
ACCURATE = """
  baseline: {env.ENGINE: old}
  repeat: 2
  workload: {data: ROWS, score: contains}
matrix:
  env.ENGINE: [old, new]
  vars.step: [1, 2, 3]
adjust:
  - {when: {vars.step: [1, 3]}, set: {workload.sampling.stop: poison}}
""".replace("ROWS", json.dumps([{"prompt": f"w{n}", "expected": f"w{n}"} for n in range(30)]))
ON_A_GPU = """
  resources.gpu_memory: 20GiB
matrix:
  env.ENGINE: [a, b]
  prompt:
    large: {workload.data: [allocate 30]}
    small: {workload.data: [allocate 2]}
"""


def write_suite(project, text):
    command = [sys.executable, fragile_server.__file__, "{port}", str(project.path)]
    project.write("suites/s.yaml", SHARED.replace("COMMAND", json.dumps(command)) + text.lstrip("\n"))


def loads(project, engine=""):
    return len((project.path / f"starts-{engine}").read_text())


def attempts(run, cell):
    """Return each attempt's ending, and its position on a shared engine."""
    return [
        (each["ending"], (each["shared_engine"] or {}).get("position"))
        for each in run.cells[cell]["attempts"]
    ]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("shared"))


@pytest.fixture(scope="module")
def run(project):
    write_suite(project, SUITE.replace("SECRET", SECRET))
    return project.run("suite=s", env={"HF_TOKEN": SECRET})


def test_only_the_cells_that_fail_alone_are_red(run, project):
    red = {cell: verdict for cell, verdict in run.verdicts.items() if verdict != "passed"}
    assert red == {"crash": "failed", "hang": "timeout"}, run.output
    assert project.processes() == []


def test_cells_use_one_engine_in_the_order_of_the_matrix(run, project):
    assert [attempts(run, cell) for cell in ("one", "two", "three")] == [[("passed", n)] for n in (1, 2, 3)]
    assert loads(project, "healthy") == 1


def test_each_cell_has_its_own_log_answers_and_metrics(run):
    one, two, three = (run.cells[cell]["attempts"][0] for cell in ("one", "two", "three"))
    assert "first" in run.log("one") and "second" not in run.log("one")
    assert "second" in run.log("two") and "first" not in run.log("two")
    assert [answer.text for answer in outputs.read(run.folder / one["out"])] == ["first "]
    assert [each["metrics"]["prefix_cache_hits"] for each in (one, two, three)] == [2, 4, 2]
    assert ["load_seconds" in each["metrics"] for each in (one, two, three)] == [True, False, False]
    assert ["accuracy" in each["metrics"] for each in (one, two, three)] == [False, False, True]
    assert two["metrics"]["cpu_seconds"] < one["metrics"]["cpu_seconds"]
    assert one["end"] <= two["start"] < two["end"] <= three["start"]


def test_a_secret_is_masked_in_the_files_of_a_cell_that_passes_its_engine_on(run):
    files = [path for path in (run.folder / run.cells["two"]["folder"]).rglob("*") if path.is_file()]
    assert len(files) >= 2 and not [path for path in files if SECRET in path.read_text()]


def test_no_cell_finds_the_prompts_of_another_in_the_prefix_cache(run):
    lines = [
        [line for line in run.log(cell).splitlines() if '"salt"' in line] for cell in ("one", "two", "three")
    ]
    salts = [{json.loads(line)["salt"] for line in each} for each in lines]
    assert [len(each) for each in salts] == [1, 1, 1] and len(set().union(*salts)) == 3


def test_a_wrong_answer_is_tried_alone_and_the_rest_get_a_new_engine(run, project):
    assert attempts(run, "victim") == [("failed", 2), ("passed", None)]
    assert (attempts(run, "after_victim"), attempts(run, "last")) == ([("passed", 1)], [("passed", 2)])
    assert loads(project, "poisoned") == 3
    assert "so it ran again alone" in run.cells["victim"]["notes"][0]


def test_a_broken_gate_is_tried_alone(run):
    assert [each["metrics"]["accuracy"] for each in run.cells["gated"]["attempts"]] == [0, 1]


def test_a_crash_and_a_timeout_are_blamed_only_once_they_happen_alone(run):
    assert attempts(run, "before_crash") == attempts(run, "after_crash") == [("passed", 1)]
    assert attempts(run, "crash") == [("failed", 2), ("failed", None)]
    assert attempts(run, "hang") == [("timeout", 2), ("timeout", None)]


def test_leaks_are_found_when_the_engine_ends(run):
    leaks = [run.cells[cell]["attempts"][0]["leaks"] for cell in ("leak", "after_leak")]
    assert [[leak["kind"] for leak in each] for each in leaks] == [[], ["process"]]


def test_every_replica_is_kept(run, project):
    (attempt,) = run.cells["copies,workload.rows=4"]["attempts"]
    lines = (run.folder / attempt["out"] / outputs.FILE).read_text().splitlines()
    assert sorted(json.loads(line)["replica"] for line in lines) == [0, 0, 1, 1]
    assert loads(project, "copies") == 2


def test_the_reports_say_which_cells_shared_an_engine(run):
    output = " ".join(run.output.split())
    assert "one engine served case=one, case=two, case=three" in output
    assert "2 cells failed on a shared engine and passed alone" in output
    assert "one load for `case=one`, `case=two`, `case=three`" in (run.folder / "summary.md").read_text()
    assert "turn 3 on the one that s:case=one started" in (run.folder / "junit.xml").read_text()


def test_siblings_are_timed_in_turns_with_one_load_for_each_side_and_round(workplace):
    write_suite(workplace, TIMED)
    run = workplace.run("suite=s")
    assert set(run.verdicts.values()) == {"passed"}, run.output
    ran = sorted(
        (attempt["start"], cell["axes"]["env.ENGINE"])
        for cell in run.cells.values()
        for attempt in cell["attempts"]
    )
    assert [engine for _, engine in ran[:12:2]] == ["old", "new", "new", "old", "old", "new"]
    assert loads(workplace, "old") + loads(workplace, "new") == len(ran) / 2


def test_a_drop_of_accuracy_over_all_rounds_is_measured_again_alone_in_each(workplace):
    write_suite(workplace, ACCURATE)
    run = workplace.run("suite=s")
    assert run.code == 0, run.output
    measured = run.cells["env.ENGINE=new,vars.step=2"]["attempts"]
    shared = [each for each in measured if (each["shared_engine"] or {}).get("position", 1) > 1]
    assert [each["metrics"]["accuracy"] for each in shared] == [0, 0]
    assert {each["round"]: each["metrics"]["accuracy"] for each in measured} == {
        each["round"]: 1 for each in measured
    }


def test_engines_with_a_budget_share_a_gpu_and_each_cell_has_its_own_peak(workplace):
    write_suite(workplace, ON_A_GPU)
    (workplace.path / "gpus").mkdir()
    fakes = {"PYTHONPATH": str(Path(fragile_server.__file__).parent / "fake_gpus")}
    run = workplace.run("suite=s", "cluster.cpus=2", env={**fakes, "FAKE_GPUS": str(workplace.path / "gpus")})
    a_large, a_small, b_large, b_small = (cell["attempts"][0] for cell in run.cells.values())
    assert [each["metrics"]["peak_gpu_memory"] for each in (a_large, a_small)] == [30 * 2**30, 2 * 2**30]
    assert [[leak["kind"] for leak in each["leaks"]] for each in (a_large, a_small)] == [["gpu_budget"], []]
    assert a_large["gpus"] == b_large["gpus"]
    assert a_large["start"] < b_small["end"] and b_large["start"] < a_small["end"]
    assert (loads(workplace, "a"), loads(workplace, "b")) == (1, 1)


def test_ctrl_c_keeps_the_finished_cells_and_resume_shares_an_engine_among_the_rest(workplace):
    write_suite(workplace, HANGS)
    process = workplace.start("suite=s")
    eventually((workplace.path / "hanging").exists)
    os.killpg(process.pid, signal.SIGINT)
    run = workplace.finish(process)
    assert (run.code, list(run.verdicts.values())) == (130, ["passed", *["not_run"] * 3]), run.output
    assert workplace.processes() == []
    (workplace.path / "go").touch()
    run = workplace.run("resume", run.folder)
    assert (run.code, loads(workplace)) == (0, 2), run.output
    assert attempts(run, "prompt=b") == [("interrupted", 2), ("passed", 1)]


def test_a_lost_node_costs_only_the_attempt_that_was_running(workplace):
    write_suite(workplace, HANGS)
    with RayCluster() as cluster:
        first = cluster.ask("add", 1, 0)
        arguments = ["suite=s", f"cluster.address={cluster.address}", "retry.attempts=2"]
        process = workplace.start(*arguments, env=cluster.env)
        eventually((workplace.path / "hanging").exists)
        cluster.ask("add", 1, 0)
        cluster.ask("kill", first)
        # The actor outlives its raylet for a moment, in which a released attempt could still pass.
        eventually(lambda: loads(workplace) > 1)
        (workplace.path / "go").touch()
        run = workplace.finish(process)
    assert run.verdicts["prompt=a"] == "passed" and run.code == 0, run.output
    assert [ending for ending, _ in attempts(run, "prompt=b")] == ["error", "passed"]
    assert (attempts(run, "prompt=c"), attempts(run, "prompt=d")) == ([("passed", 1)], [("passed", 2)])
    for name in "acd":
        (attempt,) = run.cells[f"prompt={name}"]["attempts"]
        assert f'"answers": "{name} "' in run.log(f"prompt={name}")
        assert Path(run.folder, attempt["out"], outputs.FILE).is_file()
