"""The driver `openai`, in one run against servers that it starts and one that is running."""

import socket
from pathlib import Path

import pytest
import stub_server
from project import Project

from matrixrun.cell import outputs
from matrixrun.cell.drivers.openai.command import fill, takes_engine
from matrixrun.core.config import CellConfig
from matrixrun.core.errors import ConfigError
from matrixrun.runner.request import RunRequest
from matrixrun.scheduler.demand import compute_demand

KEY = "key-of-the-stub"
STUB = '[python, stub.py, "--port={port}", "{engine}"]'
SUITE = """
set:
  driver: openai
  model.id: nobody/no-such-model
  model: {heads: 1, kv_heads: 1, layers: 1, head_dim: 1, weights: 1MiB, dtype: float32}
  workload: {data: [one two three], sampling.stream: true}
  resources: {cpus: 0.25, memory: 64MiB}
  retry.attempts: 1
cases:
  running:
    set: {server: {url: URL, api_key: KEY}, workload: {rows: 4, load.concurrency: 2}, engine.seed: 1}
  wrong_key: {set: {server.url: URL}}
  nobody_there: {set: {server: {url: CLOSED, ready_timeout: 0.2s}}}
  started: {set: {server: {command: STUB, api_key: KEY}, engine.key: KEY}}
  script: {set: {server.command: [sh, -c, "python stub.py --port {port}; echo done"]}}
  replicas:
    set: {server.command: STUB, parallel.replicas: 2, workload: {rows: 4, load.concurrency: 2}}
  no_program: {set: {server.command: [no-such-server, "{port}"]}}
  at_start: {set: {server.command: [python, -c, "raise IndexError('no such layer')", "{port}"]}}
  native:
    set:
      server.command: [sh, -c, "echo 'main: error: failed to load model m.gguf'; exit 1", "{port}"]
  never_ready: {set: {server: {command: STUB, ready_timeout: 8s}, engine.status: 503}}
  hangs_after_error:
    set:
      server.ready_timeout: 3s
      server.command:
        - sh
        - -c
        - python -c "raise KeyError('lm_head')"; exec sleep 600
        - "{port}"
  dies: {set: {server.command: STUB, workload.data: [one die]}}
  some_fail:
    set:
      server.command: STUB
      workload: {data: [a, b, c, refuse], load.concurrency: 1}
      gates.error_rate.max: 0.25
  breaks: {set: {server.command: STUB, workload.data: [one break]}}
  scored:
    set: {server.command: STUB, workload.score: contains}
    matrix:
      fault:
        refused: {workload.data: [{prompt: one refuse, expected: one}]}
        broken: {workload.data: [{prompt: one break, expected: one}]}
        cut: {workload.data: [{prompt: one cut, expected: one}]}
        dead: {workload.data: [{prompt: one die, expected: one}]}
        counted:
          workload.data: [{prompt: one, expected: one}, {prompt: refuse, expected: one}]
          workload.load.concurrency: 1
          gates.error_rate.max: 0.5
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("openai"))
    project.write("stub.py", Path(stub_server.__file__).read_text())
    with stub_server.running(key=KEY) as stub, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        suite = SUITE.replace("CLOSED", f"'http://127.0.0.1:{closed.getsockname()[1]}/v1'")
        suite = suite.replace("URL", repr(stub.url)).replace("KEY", KEY)
        project.write("suites/servers.yaml", suite.replace("STUB", STUB))
        outcome = project.run("suite=servers", "device=cpu", "leaks=fail")
    assert project.processes() == []
    return outcome, stub


@pytest.mark.ray
@pytest.mark.parametrize("case", ["started", "script", "replicas"])
def test_a_command_starts_a_server_that_is_stopped_again(run, case):
    outcome, _ = run
    assert outcome.verdicts[case] == "passed", outcome.output
    out = (outcome.folder / outcome.cells[case]["attempts"][0]["log"]).with_suffix("")
    assert outputs.read(out)[0].text == "one two three "


@pytest.mark.ray
def test_a_running_server_gets_the_models_name_and_is_measured(run):
    outcome, stub = run
    assert outcome.verdicts["running"] == "passed", outcome.output
    (attempt,) = outcome.cells["running"]["attempts"]
    assert {request["model"] for request in stub.requests} == {"nobody/no-such-model"}
    assert min(attempt["metrics"][name] for name in ("ttft_p99", "latency_mean", "tokens_per_second")) > 0
    assert "The server was not given engine.seed." in attempt["notes"]


@pytest.mark.ray
def test_the_counters_of_replicas_are_added_and_leave_out_the_warm_up(run):
    metrics = run[0].cells["replicas"]["attempts"][0]["metrics"]
    assert (metrics["prefix_cache_hits"], metrics["prefix_cache_hit_rate"]) == (8, 0.25)


@pytest.mark.ray
def test_a_gate_on_the_error_rate_allows_some_requests_to_fail(run):
    assert run[0].verdicts["some_fail"] == "passed", run[0].output
    assert run[0].cells["some_fail"]["attempts"][0]["metrics"]["error_rate"] == 0.25


@pytest.mark.ray
def test_the_key_is_in_no_file_of_the_run(run):
    files = [path for path in run[0].folder.rglob("*") if path.is_file()]
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []


@pytest.mark.ray
@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("wrong_key", "/v1/models answers HTTP 401: wrong key"),
        ("nobody_there", "/v1/models gives no reply"),
        ("no_program", "cannot run no-such-server"),
        ("at_start", "no such layer"),
        ("native", "failed to load model m.gguf"),
        ("never_ready", "/v1/models answers HTTP 503: loading"),
        ("hangs_after_error", "lm_head"),
        ("dies", "killed by SIGKILL while it was serving"),
        ("breaks", "in the stream: it broke"),
    ],
)
def test_a_fault_of_the_server_is_the_cause(run, case, words):
    cell = run[0].cells[case]
    assert cell["verdict"] == "failed"
    assert words in cell["attempts"][0]["cause"]["message"]


@pytest.mark.ray
@pytest.mark.parametrize(
    ("fault", "verdict", "type"),
    [
        ("refused", "error", "RequestRefused"),
        ("broken", "error", "InternalServerError"),
        ("cut", "error", "ServerDisconnectedError"),
        ("counted", "error", "ScoringFailed"),
        ("dead", "failed", "ServerDied"),
    ],
)
def test_a_failed_request_of_a_scored_workload_is_an_error_and_no_wrong_answer(run, fault, verdict, type):
    (cell,) = (cell for cell in run[0].cells.values() if cell["axes"].get("fault") == fault)
    (attempt,) = cell["attempts"]
    assert (cell["verdict"], attempt["cause"]["type"]) == (verdict, type)
    assert "accuracy" not in attempt["metrics"]


def cells(tmp_path, *overrides):
    return (
        RunRequest(overrides=["driver=openai", "model=smollm", *overrides], cwd=tmp_path).matrix("cuda").cells
    )


def test_only_a_server_that_the_cell_starts_takes_gpus(tmp_path):
    (running,) = cells(tmp_path, "server.url=http://127.0.0.1:1/v1")
    (started,) = cells(tmp_path, "server.command=[serve,'{port}']", "parallel.tp=3")
    assert [compute_demand(CellConfig(cell.config)).gpus for cell in (running, started)] == [0, 3]


def test_the_engines_arguments_become_flags_or_a_file():
    engine = {"ctx_size": 8, "jinja": True, "mmap": False, "seed": None, "lora": ["a", "b"]}
    *words, path = fill(["serve", "--port={port}", '{"a": 1}', "{engine}", "{engine_file}"], 7, engine)
    assert " ".join(words) == 'serve --port=7 {"a": 1} --ctx-size 8 --jinja --no-mmap --lora a b'
    assert Path(path).read_text().startswith('{"ctx_size": 8, "jinja": true')
    Path(path).unlink()


URL = "server.url=http://127.0.0.1:1/v1"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("", "needs server.url"),
        (f"{URL} server.command=[a,'{{port}}']", "not both"),
        ("server.url=127.0.0.1:1", "it must be like"),
        ("server.url=http://127.0.0.1:port/v1", "it must be like"),
        (f"{URL}/chat/completions", "base of the endpoints"),
        ("server.command=[serve]", "must have {port}"),
        (f"{URL} server.ready=health", "must be a path"),
        (f"{URL} parallel.replicas=2", "cannot be given parallel"),
        (f"{URL} driver=vllm_serve", "vllm_serve would ignore it"),
        ("driver=vllm workload.load.rate=2", "vllm would ignore it"),
        (f"{URL} workload.load.concurency=2", "no key 'concurency'"),
        (f"{URL} workload.load.concurrency=0", "whole number from 1"),
        (f"{URL} workload.load.rate=-1", "above 0"),
        (f"{URL} workload.load.warmup=1", "needs a concurrency or a rate"),
        (f"{URL} workload.load.rate=1 workload.sampling.stream=false", "answers are streamed"),
        ("driver=vllm_serve parallel.replicas=2 workload.load.concurrency=3", "divided evenly"),
    ],
)
def test_bad_settings_are_refused_before_anything_starts(tmp_path, overrides, words):
    with pytest.raises(ConfigError, match=words):
        cells(tmp_path, *overrides.split())


@pytest.mark.parametrize(
    ("name", "flag"),
    [("sglang", "--tp-size=3"), ("trtllm", "--tp_size=3"), ("llama_cpp", "--model"), ("ray_serve", "-m")],
)
def test_a_packaged_server_chooses_the_driver_and_takes_the_engines_arguments(tmp_path, name, flag):
    request = RunRequest(overrides=[f"server={name}", "model=smollm", "parallel.tp=3"], cwd=tmp_path)
    (cell,) = request.matrix("cuda").cells
    config = CellConfig(cell.config)
    assert (config.driver, takes_engine(config.server.command)) == ("openai", True)
    assert flag in config.server.command
