"""The driver against a stand-in for the `vllm` command, which misbehaves on demand."""

import pytest
import stand_in_vllm
from project import Project

from matrixrun.cell.drivers.vllm.serve import command_line
from matrixrun.cell.outputs import read
from matrixrun.core.errors import ConfigError
from matrixrun.runner.request import RunRequest

COMMAND = """
import json, os, signal, sys, threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def main():
    *words, _, config = sys.argv
    flags = dict(word[2:].partition("=")[::2] for word in words[3:])
    key = json.load(open(config))["api-key"]
    assert os.stat(config).st_mode & 0o077 == 0 and key not in str([sys.argv, dict(os.environ)])
    assert os.environ["VLLM_WORKER_MULTIPROC_METHOD"] == flags.get("start-method", "fork")
    fault = flags.get("fault")
    if fault == "at_start":
        raise IndexError("no such layer")
    if fault == "at_shutdown":
        signal.signal(signal.SIGTERM, lambda *_: os._exit(3))
    together = threading.Barrier(int(flags.get("together", 1)), timeout=120)

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            schema = {"properties": {"top_p": {}}}
            post = {"requestBody": {"content": {"application/json": {"schema": schema}}}}
            self.reply(200, json.dumps({"paths": {"/v1/completions": {"post": post}}}))

        def do_POST(self):
            assert self.headers["Authorization"] == "Bearer " + key
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            together.wait()
            if fault == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "refuses":
                return self.reply(400, json.dumps({"error": {"message": "the prompt is too long"}}))
            events = [json.dumps({"choices": [{"text": word}]}) for word in ("port ", flags["port"])]
            last = {"cut": [], "in_stream": ['{"error": {"message": "it broke"}}', "[DONE]"]}
            events += last.get(fault, ["[DONE]"])
            assert body["stream"]
            self.reply(200, "".join(f"data: {event}\\n\\n" for event in events))

    ThreadingHTTPServer.request_queue_size = 64
    ThreadingHTTPServer((flags["host"], int(flags["port"])), Handler).serve_forever()
"""
SUITE = """
set:
  driver: stand_in
  model.id: ./weights
  workload.sampling.stream: true
  resources: {cpus: 0.5, memory: 64MiB}
  retry.attempts: 1
cases:
  together: {set: {engine.together: 8, workload.rows: 8, workload.sampling.top_p: 0.5}}
  replicas:
    set: {parallel.replicas: 2, env.VLLM_WORKER_MULTIPROC_METHOD: spawn, engine.start_method: spawn}
  typo: {set: {workload.sampling.top_q: 0.5}}
  at_start: {set: {engine.fault: at_start}}
  killed: {set: {engine.fault: killed}}
  refuses: {set: {engine.fault: refuses}}
  at_shutdown: {set: {engine.fault: at_shutdown}}
  cut: {set: {engine.fault: cut}}
  in_stream: {set: {engine.fault: in_stream}}
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("serve"))
    env = stand_in_vllm.install(project, COMMAND)
    # A cold attempt, which follows a failure at a warm start, must not reach the real command.
    project.write("site/vllm/__init__.py", "raise IndexError('no such layer')")
    project.write("suites/faults.yaml", SUITE)
    outcome = project.run("suite=faults", "device=cpu", env=env)
    assert project.processes() == []
    return outcome


@pytest.mark.ray
def test_all_rows_are_in_flight_at_once(outcome):
    assert outcome.verdicts["together"] == "passed", outcome.output


@pytest.mark.ray
def test_a_server_that_fails_while_it_shuts_down_is_a_leak(outcome):
    assert outcome.verdicts["at_shutdown"] == "passed", outcome.output
    assert outcome.cells["at_shutdown"]["attempts"][0]["leaks"] == [
        {"kind": "shutdown", "detail": "the server exited with status 3 while it shut down"}
    ]
    assert outcome.cells["together"]["attempts"][0]["leaks"] == []


@pytest.mark.ray
def test_each_replica_is_a_server_on_its_own_port(outcome):
    out = (outcome.folder / outcome.cells["replicas"]["attempts"][0]["log"]).with_suffix("")
    first, second, third, fourth = (answer.text for answer in read(out))
    assert first == third != second == fourth


@pytest.mark.ray
@pytest.mark.parametrize(
    ("case", "kind", "words"),
    [
        ("typo", "WorkloadError", "top_q: /v1/completions has no such parameter"),
        ("at_start", "IndexError", "no such layer"),
        ("killed", "ServerDied", "killed by SIGKILL while it was serving"),
        ("refuses", "RequestRefused", "HTTP 400: the prompt is too long"),
        ("cut", "InternalServerError", "ended without [DONE]"),
        ("in_stream", "InternalServerError", "it broke"),
    ],
)
def test_a_fault_of_the_server_is_the_cause(outcome, case, kind, words):
    cell = outcome.cells[case]
    attempt = cell["attempts"][0]
    assert (cell["verdict"], attempt["cause"]["type"], attempt["leaks"]) == ("failed", kind, [])
    assert words in attempt["cause"]["message"]


def test_the_engines_arguments_become_flags():
    engine = {
        "model": "/a folder/m",
        "revision": None,
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "disable_log_stats": False,
        "seed": -1,
        "hf_overrides": {"a": {"b": 1.5}},
        "cudagraph_capture_sizes": [1, 2],
    }
    assert command_line(engine, {"x=y": "/lora"}, 7) == [
        *(
            "serve",
            "/a folder/m",
            "--generation-config=vllm",
            "--enforce-eager",
            "--no-enable-prefix-caching",
        ),
        *("--seed=-1", '--hf-overrides={"a": {"b": 1.5}}', "--cudagraph-capture-sizes", "1", "2"),
        *("--host=127.0.0.1", "--port=7", "--lora-modules", '{"name": "x=y", "path": "/lora"}'),
    ]


@pytest.mark.parametrize(
    "overrides",
    [
        "engine.host=localhost",
        "engine.port=8000",
        "engine.config=serve.yaml",
        "workload.sampling.stream=true workload.task=embed",
    ],
)
def test_what_the_driver_cannot_do_is_refused_by_its_key(tmp_path, overrides):
    selection = RunRequest(overrides=["driver=vllm_serve", "model=smollm", *overrides.split()], cwd=tmp_path)
    with pytest.raises(ConfigError, match=overrides.partition("=")[0]):
        selection.matrix("cpu")
