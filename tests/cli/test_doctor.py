"""Tests `matrixrun doctor`."""

import http.server
import os
import shutil
import subprocess
import threading
from types import SimpleNamespace

import pytest
from project import Project

from matrixrun.cli import health_checks
from matrixrun.cluster.local_machine import LocalMachine
from matrixrun.core.machine import Gpu
from matrixrun.node.devices.interface import MemoryReading

GIB = 2**30


@pytest.fixture
def hub(tmp_path):
    """A local stand-in for the hub, and a project that uses it."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests.append(dict(self.headers))
            self.send_response(server.status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.status, server.project = [], 307, Project(tmp_path)
    kept = {k: v for k, v in server.project.env.items() if not k.lower().endswith(("_proxy", "_offline"))}
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.project.env = {**kept, "HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf")}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def without_ray(hub):
    hub.project.write("broken/ray/__init__.py", "raise ImportError('no Ray here')")
    hub.project.env["PYTHONPATH"] = str(hub.project.path / "broken")
    return hub.project


@pytest.mark.ray
def test_doctor_covers_each_topic_contacts_the_hub_once_and_leaves_nothing(hub):
    outcome = hub.project.run("doctor", env={"HF_TOKEN": "hf_secret_value"})

    assert outcome.code == 0, outcome.output
    for expected in (
        " GPUs ",
        " engines ",
        "/dev/shm",
        "py-spy",
        f"{hub.url} answers, and a token is set",
        "loopback",
    ):
        assert expected in outcome.output
    assert len(hub.requests) == 1
    assert "hf_secret_value" not in f"{outcome.output}{hub.requests}"
    assert hub.project.processes() == []


def test_offline_contacts_no_hub_and_a_broken_ray_exits_1(hub, without_ray):
    outcome = without_ray.run("doctor", env={"HF_HUB_OFFLINE": "1"})

    assert (outcome.code, hub.requests) == (1, [])
    assert "offline mode is on" in outcome.output
    assert "cannot be started: no Ray here" in outcome.output


def test_a_hub_that_refuses_is_named_without_its_password(hub, without_ray):
    hub.status = 403

    output = without_ray.run("doctor", env={"HF_ENDPOINT": hub.url.replace("//", "//me:hunter22@")}).output

    assert f"{hub.url} answers 403" in output
    assert "HF_HUB_OFFLINE=1" in output
    assert "hunter22" not in output
    assert [request["Authorization"] for request in hub.requests] == ["Basic bWU6aHVudGVyMjI="]


@pytest.mark.parametrize(("scheme", "host"), [("http://", "127.0.0.1:port"), ("", "127.0.0.1")])
def test_an_invalid_hub_address_is_named_without_its_password(hub, without_ray, scheme, host):
    output = without_ray.run("doctor", env={"HF_ENDPOINT": f"{scheme}me:hunter22@{host}"}).output

    assert f"{scheme}{host} cannot be reached" in output
    assert "hunter22" not in output


def test_a_hub_that_cannot_be_reached_is_a_warning(hub, without_ray):
    hub.shutdown()
    hub.server_close()

    assert f"{hub.url} cannot be reached" in without_ray.run("doctor").output


def test_without_the_right_to_mount_it_warns_that_shared_memory_is_shared(without_ray):
    drop = ("setpriv", "--bounding-set=-sys_admin") if os.geteuid() == 0 else ()
    if drop and (not shutil.which("setpriv") or subprocess.run([*drop, "true"]).returncode):
        pytest.skip("setpriv cannot drop a capability here")

    output = without_ray.run("doctor", prefix=drop, env={"HF_HUB_OFFLINE": "1"}).output

    assert "private /dev/shm for each attempt is not permitted" in output


def test_gpus_are_listed_with_who_holds_them():
    readings = {
        "0": MemoryReading(0, {}),
        "1": MemoryReading(9 * GIB, {os.getpid(): 9 * GIB}),
        "2": MemoryReading(GIB, {}),
    }
    devices = {
        id: SimpleNamespace(gpu=Gpu(id=id, name="L4", memory=24 * GIB), read=lambda id=id: readings[id])
        for id in readings
    }

    absent, free, held, hidden = health_checks.check_gpus(LocalMachine(["0", "1", "2", "7"], devices))

    assert absent.text.endswith("not here: 7")
    assert (free.state, free.text) == ("ok", "GPU 0: L4, 24 GiB, free")
    assert f"9 GiB held by pid {os.getpid()} (" in held.text
    assert "cannot be seen" in hidden.text


@pytest.mark.parametrize(
    ("versions", "has_gpus", "advice"),
    [
        ({}, True, ["pip install vllm"]),
        ({"vllm": "0.32.0", "torch": "2.13.0+cpu"}, True, ["To use the GPUs"]),
        ({"vllm": "0.32.0", "torch": "2.13.0"}, False, ["install a CPU build"]),
        ({"vllm": "0.32.0", "torch": "2.13.0"}, True, []),
    ],
)
def test_an_engine_that_does_not_suit_the_machine_gets_advice(versions, has_gpus, advice):
    checks = health_checks.check_engines({**versions, "pandas": "2", "pyarrow": "20"}, has_gpus=has_gpus)

    given = [check.advice for check in checks if check.advice]
    assert all(expected in text for expected, text in zip(advice, given, strict=True))
