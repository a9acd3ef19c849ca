"""The agent answers every request, and lists the versions that each cell imports. No Ray is started."""

import dataclasses
import os
import socket
import subprocess
import sys

import builders
import pytest
from project import eventually

from matrixrun.cell import json_lines
from matrixrun.core.settings import Settings
from matrixrun.node import supervisor_client
from matrixrun.node.agent import Agent
from matrixrun.node.devices.gpu_monitor import GpuMonitor
from matrixrun.node.folders import full_folder_cause, make_work_folder
from matrixrun.node.janitor import Janitor
from matrixrun.node.messages import TaskRequest, TaskResult
from matrixrun.node.supervisor_messages import SupervisorHeartbeat, SupervisorStarted
from matrixrun.runner.cluster_session import ClusterSession


@pytest.fixture
def run_task(tmp_path):
    work = make_work_folder()
    janitor = Janitor(work)
    setup = ClusterSession(Settings(), tmp_path, ())._setup
    agent = Agent(
        dataclasses.replace(setup, work=work, environ=dict(os.environ), folder=str(tmp_path / "run"))
    )

    def run(prefix="task", **keys):
        config = builders.cell({}, set=keys).config
        agent.accept([TaskRequest(id=1, task="environment", config=config, path_prefix=prefix)])
        return eventually(lambda: [m for m in agent.collect(0.1) if isinstance(m, TaskResult)])[0]

    yield run
    agent._supervisors._servers.close()
    janitor.close()


def test_a_path_that_cannot_be_examined_is_answered(run_task):
    result = run_task("x" * 300)
    assert (result.ending, result.cause.type) == ("error", "OSError")


def test_an_exception_after_the_task_is_answered(run_task, monkeypatch):
    monkeypatch.setattr(GpuMonitor, "finish_task", lambda self, result: 1 / 0)
    assert str(run_task().cause) == "ZeroDivisionError: could not be finished: division by zero"


def test_versions_are_those_of_the_cells_own_folders(run_task, tmp_path):
    for version in "12":
        (tmp_path / f"v{version}" / f"kernels-{version}.0.dist-info").mkdir(parents=True)
    assert run_task(**{"env.PYTHONPATH": "v1"}).versions["kernels"] == "1.0"
    assert run_task(**{"env.PYTHONPATH": "v1", "environment.paths": ["v2"]}).versions["kernels"] == "2.0"
    assert "kernels" not in run_task().versions


def test_a_supervisor_that_misses_its_heartbeat_is_killed():
    agent_end, supervisor_end = socket.socketpair()
    with agent_end, supervisor_end, subprocess.Popen(["sleep", "600"]) as stuck:
        started = SupervisorStarted(pid=stuck.pid, cold_reason=None, import_seconds=0)
        supervisor_end.sendall(json_lines.encode(started) + json_lines.encode(SupervisorHeartbeat(1)))
        *_, last = supervisor_client._receive(agent_end)
        assert "did not respond" in last.error and stuck.wait() == -9


def test_a_full_temp_folder_is_named(tmp_path):
    assert full_folder_cause(str(tmp_path)) is None
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4k full "$0" && exec "$@"', str(tmp_path)]
    if subprocess.run([*mount, "true"], capture_output=True, check=False).returncode:
        pytest.skip("mounting is not permitted here")
    code = f"from matrixrun.node.folders import *; print(full_folder_cause({str(tmp_path)!r}))"
    assert "TMPDIR is full" in subprocess.check_output([*mount, sys.executable, "-c", code], text=True)
