"""The contract of every driver, tested with one real cell each in a single run of the command line."""

import socket
from importlib.util import find_spec

import network_isolation
import pytest
from project import Project

from matrixrun.cell import driver as drivers
from matrixrun.cell import outputs

pytestmark = pytest.mark.engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_DRIVERS = ("transformers", "vllm", "vllm_serve", "openai", "ray_data")
OTHER_DRIVERS = ("command", "python", "pytest")
SUITE = """
defaults: [_cpu, _self_]
set: {retry.attempts: 1, vars.word: hello, env.GREETING: hi}
cases:
  model:
    set:
      model: smollm
      workload: chat
      workload.sampling: {max_tokens: 12}
      workload.phases:
        - {}
        - {rows: 1, sampling: {max_tokens: 6}}
      compare: {driver: transformers}
    matrix: {driver: [transformers, vllm, vllm_serve, openai, ray_data]}
  command: {set: {command: [python, -c, "import test_job; test_job.note()"]}}
  python: {set: {function: "test_job:note"}}
  pytest: {set: {pytest.tests: [test_job.py]}}
adjust:
  - when: {driver: vllm_serve}
    set: {workload.sampling.stream: true}
  - when: {driver: openai}
    set:
      server.command: [vllm, serve, "${model.id}", --host=127.0.0.1, "--port={port}", "{engine}"]
  - when: {driver: ray_data}
    set:
      ray_data: {batch_size: 2, tokenize_stage: false, detokenize_stage: false}
      env.VLLM_ENABLE_V1_MULTIPROCESSING: "0"
"""
JOB = """
import json, os
from pathlib import Path


def note(config=None):
    word = json.loads(Path(os.environ["MATRIXRUN_CELL"]).read_text())["vars"]["word"]
    seen = [word, *map(os.environ.get, ("GREETING", "MATRIXRUN_ATTEMPT", "CUDA_VISIBLE_DEVICES"))]
    Path(os.environ["MATRIXRUN_OUT"], "seen").write_text(repr(seen))


def test_note():
    note()
"""
# The model's output in float32, whichever engine runs it.
PARIS = [504, 3575, 282, 4649, 314, 7042, 30, 2]
FIRST_STEP = {504: -0.185, 38634: -3.183, 1653: -4.002}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("contract"))


@pytest.fixture(scope="module")
def outcome(project):
    if not find_spec("vllm"):
        pytest.skip("needs vLLM")
    project.write("suites/contract.yaml", SUITE)
    project.write("test_job.py", JOB)
    # This proxy refuses every connection, since local requests must not go through the user's proxy.
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxied = (f"env.http_proxy='{address}'", "env.no_proxy=''", "env.NO_PROXY=''")
        return network_isolation.run(project, MODEL, "suite=contract", "device=cpu", "leaks=fail", *proxied)


def passed_attempt(outcome, driver):
    cells = outcome.cells.values()
    (cell,) = (cell for cell in cells if cell["axes"].get("driver", cell["axes"]["case"]) == driver)
    assert cell["verdict"] == "passed", outcome.output
    (attempt,) = cell["attempts"]
    return attempt, (outcome.folder / attempt["log"]).with_suffix("")


def test_no_driver_is_left_out():
    assert {*MODEL_DRIVERS, *OTHER_DRIVERS} == set(drivers.BUILT_IN)


@pytest.mark.parametrize("driver", [*MODEL_DRIVERS, *OTHER_DRIVERS])
def test_a_driver_passes_and_leaks_nothing(outcome, driver):
    attempt, _ = passed_attempt(outcome, driver)
    assert (attempt["cause"], attempt["leaks"]) == (None, [])


@pytest.mark.parametrize("driver", OTHER_DRIVERS)
def test_a_driver_is_given_its_config_its_variables_and_a_folder(outcome, driver):
    _, out = passed_attempt(outcome, driver)
    assert (out / "seen").read_text() == "['hello', 'hi', '1', '']"


@pytest.mark.parametrize("driver", MODEL_DRIVERS)
def test_a_driver_answers_each_row_as_the_model_does(outcome, driver):
    answers = outputs.read(passed_attempt(outcome, driver)[1])
    assert [(a.row, a.text, a.finish_reason, a.prompt_tokens) for a in answers] == [
        (1, "The capital of France is Paris.", "stop", 37),
        (2, "The capital of Japan is Tokyo.", "stop", 37),
        (3, "The capital of Italy is Rome.", "stop", 37),
        (4, "The capital of France is Paris", "length", 37),
    ]
    assert (answers[0].token_ids, answers[3].token_ids) == (PARIS, PARIS[:6])
    assert dict(answers[0].top_logprobs[0][:3]) == pytest.approx(FIRST_STEP, abs=0.01)
    for answer in answers:
        assert [top[0][0] for top in answer.top_logprobs] == answer.token_ids


@pytest.mark.parametrize("driver", MODEL_DRIVERS)
def test_a_driver_records_its_metrics(outcome, driver):
    metrics = passed_attempt(outcome, driver)[0]["metrics"]
    assert min(metrics[name] for name in ("load_seconds", "tokens_per_second", "peak_memory")) > 0


def test_the_run_is_green_and_no_process_outlives_it(project, outcome):
    assert (outcome.code, project.processes()) == (0, []), outcome.output


@pytest.mark.skipif(not network_isolation.is_possible(), reason="needs strace, ip and a network namespace")
def test_nothing_binds_or_connects_beyond_loopback(project, outcome):
    assert network_isolation.beyond_loopback(project) == set()
