"""Servers of several parts, against stand-ins for `vllm` and for a router."""

import json
import sys
from pathlib import Path

import pytest
import stand_in_vllm
import stub_server
from project import Project

from matrixrun.cell.drivers.vllm.serve import VllmServe
from matrixrun.cell.outputs import read
from matrixrun.core.errors import ConfigError
from matrixrun.runner.planning import plan_request
from matrixrun.runner.request import RunRequest

COMMAND = """
import json, os, signal, socket, sys, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def main():
    *words, _, config = sys.argv
    flags = dict(word[2:].partition("=")[::2] for word in words[3:])
    key, fault = json.load(open(config))["api-key"], flags.get("fault")
    transfer = json.loads(flags.get("kv-transfer-config", "{}"))
    folder = transfer.get("kv_connector_extra_config", {}).get("shared_storage_path")
    assert "VLLM_PORT" not in os.environ
    master = flags.get("master-addr"), int(flags.get("master-port", 0))
    if "headless" in flags:
        while socket.socket().connect_ex(master):
            time.sleep(0.05)
        # The real follower also exits with 0 when its worker has died.
        return None if fault == "follower_exits" else signal.pause()
    if "nnodes" in flags:
        socket.create_server(master).accept()
    tokens = {"local_compute": 0, "external_kv_transfer": 0}

    class Handler(BaseHTTPRequestHandler):
        def reply(self, text):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            line = 'vllm:prompt_tokens_by_source_total{{engine="0",source="{}"}} {}.0\\n'
            lines = [line.format(*each) for each in tokens.items()]
            self.reply("" if fault == "no_counter" else "".join(lines))

        def do_POST(self):
            assert self.headers["Authorization"] == "Bearer " + key
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if fault == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "follower_exits":
                signal.pause()
            text = flags["port"]
            if transfer.get("kv_role") == "kv_producer" and fault != "stores_nothing":
                with open(f"{folder}/{body['request_id']}", "w") as file:
                    file.write(text)
            elif folder and os.path.exists(cache := f"{folder}/{body['request_id']}"):
                text = f"{open(cache).read()} {text} {folder}"
                tokens["external_kv_transfer"] += 3
            tokens["local_compute"] += 1
            self.reply(json.dumps({"choices": [{"text": text}]}))

    ThreadingHTTPServer((flags["host"], int(flags["port"])), Handler).serve_forever()
"""
# The router asks its worker once, so it fails if the cell has not waited for that worker.
ROUTER = """
import sys, urllib.request, stub_server


class Handler(stub_server.Handler):
    def do_POST(self):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sys.argv[2] + "/v1/models")
        super().do_POST()


router = stub_server.Stub(int(sys.argv[1]))
router.RequestHandlerClass = Handler
router.serve_forever()
"""
SUITE = f"""
set:
  driver: stand_in
  model.id: ./weights
  workload.rows: 4
  resources: {{cpus: 0.1, memory: 64MiB}}
  retry.attempts: 1
  engine.kv_transfer_config.kv_connector: ExampleConnector
cases:
  moved: {{set: {{roles: {{prefill: {{}}, decode: {{}}}}}}}}
  replicas:
    set: {{parallel.replicas: 3, roles: {{prefill: {{}}, decode: {{parallel.replicas: 1}}}}}}
  stores_nothing: {{set: {{roles: {{prefill: {{engine.fault: stores_nothing}}, decode: {{}}}}}}}}
  no_counter: {{set: {{roles: {{prefill: {{}}, decode: {{engine.fault: no_counter}}}}}}}}
  killed: {{set: {{roles: {{prefill: {{engine.fault: killed}}, decode: {{}}}}}}}}
  nodes: {{set: {{parallel: {{tp: 2, nodes: 2, replicas: 2}}}}}}
  follower_exits: {{set: {{parallel: {{tp: 2, nodes: 2}}, engine.fault: follower_exits}}}}
  router:
    set:
      driver: openai
      roles:
        router:
          server.command: [{sys.executable}, router.py, "{{port}}", "http://{{worker.host}}:{{worker.port}}"]
        worker:
          server.command: [sh, -c, 'sleep 2; exec {sys.executable} -m stub_server --port {{port}}']
        cache:
          command: [sleep, "1000"]
          companion: true
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("parts"))
    env = stand_in_vllm.install(project, COMMAND)
    project.write("site/stub_server.py", Path(stub_server.__file__).read_text())
    project.write("router.py", ROUTER)
    project.write("suites/parts.yaml", SUITE)
    arguments = ("suite=parts", "device=cpu", "cluster.nodes=2", "leaks=fail")
    outcome = project.run(*arguments, env=env)
    assert project.processes() == []
    return outcome


def passed_answers(outcome, case):
    assert outcome.verdicts[case] == "passed", outcome.output
    log = outcome.folder / outcome.cells[case]["attempts"][0]["log"]
    return [answer.text.split() for answer in read(log.with_suffix(""))]


@pytest.mark.ray
def test_a_cache_that_moved_is_counted_and_its_folder_is_removed(outcome):
    ((prefill, decode, folder),) = set(map(tuple, passed_answers(outcome, "moved")))
    metrics = outcome.cells["moved"]["attempts"][0]["metrics"]
    assert (metrics["kv_transfer_tokens"], metrics["kv_transfer_rate"]) == (12, 0.75)
    assert prefill != decode
    assert not Path(folder).is_symlink()


@pytest.mark.ray
def test_each_replica_of_prefill_gets_prompts(outcome):
    prefills, decodes, _ = zip(*passed_answers(outcome, "replicas"), strict=True)
    assert (len(set(prefills)), len(set(decodes))) == (3, 1)


@pytest.mark.ray
def test_each_replica_meets_its_own_follower(outcome):
    assert len({port for (port,) in passed_answers(outcome, "nodes")}) == 2


@pytest.mark.ray
def test_a_router_is_told_where_its_worker_is_and_gets_no_request_before_that_is_ready(outcome):
    assert len(passed_answers(outcome, "router")) == 4


@pytest.mark.ray
@pytest.mark.parametrize(
    ("case", "part", "words"),
    [
        ("stores_nothing", "decode", "no KV cache reached the role decode, which computed 4 prompt tokens"),
        ("no_counter", "decode", "has no counter vllm:prompt_tokens_by_source"),
        ("killed", "prefill", "killed by SIGKILL while it was serving"),
        ("follower_exits", "main", "exited with status 0 while it was serving"),
    ],
)
def test_a_fault_in_any_part_fails_the_cell(outcome, case, part, words):
    assert outcome.verdicts[case] in ("failed", "error"), outcome.output
    cause = outcome.cells[case]["attempts"][0]["cause"]
    assert words in cause["message"]
    assert cause["part"].startswith(f"{part} on ")


def test_the_driver_leaves_the_address_and_the_interface_to_the_node():
    assert not {"VLLM_HOST_IP", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} & set(VllmServe().variables({}))


def plan(tmp_path, settings):
    (tmp_path / "suites").mkdir()
    base = {"driver": "vllm_serve", "model": "distilgpt2"}
    (tmp_path / "suites/t.yaml").write_text(json.dumps({"set": base | settings}))
    machine = ["device=cuda", "cluster.nodes=6", "cluster.gpus=8", "cluster.cpus=64", "cluster.memory=512GiB"]
    return plan_request(RunRequest(overrides=["suite=t", *machine], cwd=tmp_path))


PAIR = {"roles": {"prefill": {}, "decode": {}}}
SERVER = {"driver": "openai", "server.command": ["serve", "{port}", "{wroker.port}"]}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"roles": {"prefill": {}}}, "the roles prefill and decode together"),
        ({"roles": {"prefill": {}, "decoder": {}}}, "did you mean 'decode'"),
        (PAIR | {"workload.task": "embed"}, "nothing to decode"),
        (PAIR | {"engine.disable_log_stats": True}, "only the counters"),
        (PAIR | {"engine.kv_transfer_config": [1]}, "must be a mapping"),
        (PAIR | {"env.VLLM_PORT": "9000"}, "find each other"),
        (PAIR | {"parallel.replicas": 23}, "92 ports"),
        ({"parallel.dp": 2, "engine.data_parallel_rank": 0}, "places the ranks"),
        ({"parallel": {"tp": 2, "nodes": 2}, "engine.master_port": 5}, "places the ranks"),
        (SERVER | {"roles": {"router": {}, "worker": {}}}, "did you mean 'worker'"),
        (
            SERVER | {"server.command": ["serve", "{port}", "{worker.prot}"], "roles": {"worker": {}}},
            "did you mean 'port'",
        ),
        (SERVER | {"parallel": {"tp": 2, "nodes": 2}}, "needs {master_addr}"),
    ],
)
def test_a_mistake_stops_the_plan(tmp_path, settings, words):
    with pytest.raises(ConfigError) as caught:
        plan(tmp_path, settings)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"parallel": {"nodes": 2, "replicas": 2}}, "cannot be split evenly"),
        ({"parallel": {"nodes": 2, "dp": 3, "tp": 2}}, "dp=3 to divide nodes=2"),
        ({"parallel": {"nodes": 2, "tp": 2}, "engine.distributed_executor_backend": "ray"}, "cannot combine"),
        (
            PAIR | {"parallel.tp": 2, "engine.kv_transfer_config.kv_connector": "ExampleConnector"},
            "overwrite",
        ),
    ],
)
def test_a_layout_that_cannot_work_is_skipped(tmp_path, settings, words):
    (skip,) = plan(tmp_path, settings).skips.values()
    assert words in skip.reason
