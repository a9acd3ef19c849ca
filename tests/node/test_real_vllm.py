"""Attempts that run real vLLM."""

import json
import signal
from pathlib import Path

import psutil
import pytest
from junitparser import JUnitXml
from project import eventually

pytestmark = pytest.mark.engine


def test_a_suite_runs_end_to_end(workplace):
    run = workplace.run("suite=vlm", "parallel.tp=1,2", "-m", "device=cpu", "cluster.cpus=2", timeout=1500)

    assert run.code == 0, run.output
    passed = {id for id, verdict in run.verdicts.items() if verdict == "passed"}
    assert passed == {
        "model=smolvlm,parallel.replicas=1,parallel.tp=1",
        "model=smolvlm,parallel.replicas=2,parallel.tp=1",
        "model=smolvlm_shrunk,parallel.replicas=1,parallel.tp=2",
    }
    assert all(
        cell["verdict"] == "skipped" and cell["reason"] for id, cell in run.cells.items() if id not in passed
    )
    assert [attempt["leaks"] for id in passed for attempt in run.cells[id]["attempts"]] == [[], [], []]
    out = run.folder / run.cells["model=smolvlm,parallel.replicas=1,parallel.tp=1"]["attempts"][0]["out"]
    answers = [json.loads(line)["text"].lower() for line in (out / "outputs.jsonl").read_text().splitlines()]
    assert [colour in answer for colour, answer in zip(("red", "blue", "green"), answers, strict=True)] == [
        True
    ] * 3
    assert "rank=1" in run.log("model=smolvlm_shrunk,parallel.replicas=1,parallel.tp=2")
    junit = JUnitXml.fromfile(str(run.folder / "junit.xml"))
    assert (junit.tests, junit.failures, junit.errors) == (len(run.cells), 0, 0)
    assert workplace.processes() == []


@pytest.mark.slow
def test_a_rank_that_is_killed_in_mid_run_is_the_cause_and_nothing_remains(workplace):
    workplace.write(
        "suites/s.yaml",
        """
        defaults: [_cpu, _self_]
        set:
          device: cpu
          model: distilgpt2
          parallel.tp: 2
          workload: generate
          workload.rows: 400
          workload.sampling: {max_tokens: 400, ignore_eos: true}
          retry.attempts: 1
        """,
    )
    segments, events = set(Path("/dev/shm").iterdir()), workplace.path / "reports/latest/events.jsonl"
    process = workplace.start("suite=s")
    eventually(lambda: (events.exists() and '"run"' in events.read_text()) or process.poll() is not None, 900)
    # vLLM's process titles overwrite the environment, by which the other tests find their processes.
    tree = psutil.Process(process.pid).children(recursive=True)
    (rank,) = [child for child in tree if "Worker_TP1" in " ".join(child.cmdline())]
    rank.send_signal(signal.SIGKILL)
    run = workplace.finish(process)

    print(run.output)
    cause = run.cells["default"]["attempts"][0]["cause"]
    assert (run.code, run.verdicts["default"], cause["kind"]) == (1, "failed", "crash"), cause
    assert [child for child in tree if child.is_running() and child.status() != psutil.STATUS_ZOMBIE] == []
    assert workplace.processes() == [] and set(Path("/dev/shm").iterdir()) <= segments


@pytest.mark.slow
def test_an_engine_that_starts_only_cold_is_flaky_and_the_report_says_why(workplace):
    workplace.write(
        "fussy.py",
        """
        import sys
        from vllm.v1.worker.cpu_worker import CPUWorker

        class Worker(CPUWorker):
            def load_model(self, *arguments, **options):
                if "matrixrun.node.supervisor" in sys.modules:
                    raise RuntimeError("this worker cannot be forked")
                super().load_model(*arguments, **options)
        """,
    )
    workplace.write(
        "suites/s.yaml",
        """
        defaults: [_cpu, _self_]
        set: {device: cpu, model: distilgpt2, workload: generate, workload.rows: 2, retry.attempts: 2,
              engine.worker_cls: fussy.Worker}
        """,
    )
    run = workplace.run("suite=s", timeout=1500)
    warm, cold = run.cells["default"]["attempts"]
    assert (run.code, run.verdicts["default"]) == (0, "flaky"), run.output
    assert (warm["cause"]["message"], cold["cause"]) == ("this worker cannot be forked", None)
    assert "started cold" in run.cells["default"]["reason"]
