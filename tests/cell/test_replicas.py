"""Replicas as real processes, with an engine that answers with the GPUs and port that it was given."""

import json

import pytest
from cell_runner import COLD, cell_config, run_cell

from matrixrun.cell.replicas import replica_variables

ENGINE = """
import contextlib, json, os, pathlib, signal, time
from matrixrun.cell.model_driver import ModelDriver
from matrixrun.cell.outputs import Answer

class Echo(ModelDriver):
    @contextlib.contextmanager
    def engine(self, config):
        self.fault = config["vars"].get("fault")
        self.gpus = os.environ["CUDA_VISIBLE_DEVICES"]
        if self.gpus == "c,d":
            time.sleep(0.2)
        pathlib.Path(f"up-{self.gpus}").touch()
        try:
            yield self
        finally:
            pathlib.Path(f"down-{self.gpus}").touch()
            if self.gpus != "a,b":
                exec(config["vars"].get("at_shutdown", ""))

    def answer(self, batch):
        if self.fault and self.gpus == "c,d":
            time.sleep(0.2)
            exec(self.fault)
        if self.fault:
            time.sleep(600)
        up = len(list(pathlib.Path().glob("up-*")))
        seen = [self.gpus, os.environ["VLLM_PORT"], up, batch.sampling.get("logprobs")]
        return [Answer(row=row.number, text=json.dumps(seen), token_ids=[1]) for row in batch.rows]
"""
SCRIPT = f"from matrixrun.cell import driver; driver.BUILT_IN['echo'] = 'echo:Echo'; {COLD}"
ENV = {"CUDA_VISIBLE_DEVICES": "a,b,c,d", "MATRIXRUN_PORT": "20000", "VLLM_PORT": "20020"}


def run(folder, replicas=2, **changes):
    (folder / "echo.py").write_text(ENGINE)
    config = cell_config(driver="echo", parallel={"tp": 2, "replicas": replicas}, **changes)
    return run_cell(folder, config, script=SCRIPT, env=ENV)


@pytest.mark.parametrize("replicas", [2, {"min": 1, "max": 2}])
def test_replicas_are_up_at_once_on_their_own_gpus_and_split_the_rows(tmp_path, replicas):
    ran = run(tmp_path, replicas, workload={"rows": 3})
    first, second = ["a,b", "20020", 2, None], ["c,d", "20060", 2, None]
    found = [(line["row"], line["replica"], json.loads(line["text"])) for line in ran.lines]
    assert found == [(1, 0, first), (2, 1, second), (3, 0, first)]
    assert (ran.status, ran.phases) == (0, ["load", "run", "shutdown"])
    assert ran.results[0]["metrics"]["load_seconds"] >= 0.2
    assert ran.results[0]["metrics"]["tokens_per_second"] > 0


def test_phases_run_on_one_engine_and_a_new_attempt_starts_its_outputs_afresh(tmp_path):
    for _ in range(2):
        ran = run(tmp_path, 1, workload={"rows": 1, "phases": [{"repeat": 2}, {"rows": 2}]})
    assert [(line["row"], line["phase"]) for line in ran.lines] == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert ran.phases == ["load", "run", "shutdown"]


def test_a_cell_that_is_compared_asks_for_logprobs(tmp_path):
    ran = run(tmp_path, 1, compare={"parallel.tp": 1})
    assert json.loads(ran.lines[0]["text"])[3] == 5


def test_one_replica_failing_stops_the_other_cleanly_and_leaves_one_traceback(tmp_path):
    ran = run(tmp_path, vars={"fault": "[][0]"})
    assert (ran.status, ran.results) == (1, [])
    assert ran.log.count("Traceback") == 1
    assert "IndexError" in ran.log
    assert (tmp_path / "down-a,b").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("os.kill(os.getpid(), 9)", "replica 1 was killed by SIGKILL"),
        ("os._exit(0)", "replica 1 exited with status 0"),
        ("os._exit(1)", "replica 1 exited with status 1"),
    ],
)
def test_a_replica_that_dies_without_an_error_is_the_cause(tmp_path, fault, message):
    ran = run(tmp_path, vars={"fault": fault})
    cause = ran.results[0]["cause"]
    assert (ran.status, cause["kind"], cause["message"]) == (1, "crash", message)


@pytest.mark.parametrize(
    ("replicas", "fault", "detail"),
    [
        (1, "raise OSError('no such process')", "stopping the engine raised OSError: no such process"),
        (1, "raise SystemExit(3)", "stopping the engine raised SystemExit: 3"),
        (2, "raise OSError('no such process')", "stopping the engine raised OSError: no such process"),
        (2, "os.kill(os.getpid(), 9)", "replica 1 was killed by SIGKILL while it stopped its engine"),
    ],
)
def test_an_error_after_the_last_answer_is_a_leak(tmp_path, replicas, fault, detail):
    ran = run(tmp_path, replicas, vars={"at_shutdown": fault}, workload={"rows": 2})
    assert (ran.status, len(ran.lines), ran.results[0]["cause"]) == (0, 2, None), ran.log
    assert ran.leaks == [{"kind": "shutdown", "detail": detail}]
    assert ran.results[0]["metrics"]["tokens_per_second"] > 0


def test_an_error_at_shutdown_does_not_excuse_one_before_it(tmp_path):
    ran = run(tmp_path, vars={"fault": "[][0]", "at_shutdown": "raise OSError('no such process')"})
    assert (ran.status, ran.results, ran.leaks) == (1, [], [])
    assert "IndexError" in ran.log


@pytest.mark.parametrize(
    ("gpus", "ranks", "shares"), [("7", 1, ["7", "7"]), ("x,y", 2, ["x,y", "x,y"]), ("", 1, [None, None])]
)
def test_replicas_share_gpus_only_when_there_are_too_few(gpus, ranks, shares):
    found = [replica_variables({"CUDA_VISIBLE_DEVICES": gpus}, replica, 2, ranks) for replica in range(2)]
    assert [share.get("CUDA_VISIBLE_DEVICES") for share in found] == shares
