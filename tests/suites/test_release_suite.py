"""The packaged suite `release`, and a release gate between two versions of vLLM."""

import json
from importlib.util import find_spec

import pytest
from gated_runs import GatedProject
from project import Project

from matrixrun.runner.request import RunRequest

TWO_VERSIONS = """
    set:
      model: llama_1b
      driver: vllm_serve
      share_engine: true
      baseline: {environment.packages.vllm: 0.31.0}
    matrix:
      environment.packages.vllm: [0.31.0, 0.32.0]
    cases:
      gsm8k:
        set:
          workload: {task: chat, data: gsm8k.jsonl, score: number, sampling: {max_tokens: 512}}
          gates.accuracy.min: 0.80
      serving:
        set:
          workload: {data: {generator: tokens, length: 1024}, rows: 500, load: {concurrency: 32}}
          gates:
            ttft_p99: {max: 800ms}
            tokens_per_second: {max_drop: 5%}
"""


@pytest.mark.parametrize(
    ("device", "model", "rows"), [("cpu", "distilgpt2", 200), ("cuda", "llama_1b", 2000)]
)
def test_the_suite_suits_the_device(tmp_path, device, model, rows):
    accuracy, *serving = RunRequest(overrides=["suite=release"], cwd=tmp_path).matrix(device).cells
    assert (accuracy.groups["model"], accuracy.value("workload.rows")) == (model, rows)
    assert [cell.value("workload.load.concurrency") for cell in serving] == [1, 4, 16]


def test_each_case_of_the_new_version_is_gated_against_the_old_and_their_engines_take_turns(tmp_path):
    (tmp_path / "gsm8k.jsonl").write_text(json.dumps({"question": "1 and 1?", "answer": "#### 2"}))
    plan = GatedProject(tmp_path, TWO_VERSIONS).plan()
    old_gsm8k, _, old_serving, _ = plan.cells
    assert [cell.sibling for cell in plan.cells] == [None, old_gsm8k.key, None, old_serving.key]
    jobs = [plan.schedule.jobs[cell.key] for cell in plan.cells]
    assert [job.turns for job in jobs] == [jobs[0].turns] * 4 and jobs[0].turns
    assert jobs[0].engine == jobs[2].engine != jobs[1].engine == jobs[3].engine


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
def test_on_a_cpu_the_suite_passes_and_then_is_judged_against_its_accepted_run(tmp_path):
    project = Project(tmp_path)
    first = project.run("suite=release", "device=cpu", "leaks=fail", timeout=1500)
    assert first.code == 0, first.output
    assert project.run("accept", "reports/latest").code == 0
    second = project.run("suite=release", "device=cpu", "--only", "case=accuracy", timeout=1500)
    (gate,) = second.cells["accuracy"]["gates"]
    assert (gate["state"], gate["baseline"] > 0.8, gate["smallest_drop"] < 0.1) == ("passed", True, True)
