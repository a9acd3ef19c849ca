"""Tests that `-v` logs what the runner and the nodes do on stderr, and changes nothing else."""

import json
import logging
import os
import pty
import socket
import subprocess

import pytest
from project import MATRIXRUN

import matrixrun
from matrixrun.cli.commands import COMMANDS
from matrixrun.cli.completion import complete
from matrixrun.cli.verbose import log_to_stderr
from matrixrun.core.logs import PACKAGE_LOGGER
from matrixrun.report.terminal.screen import open_screen

SECRET = "sekrit-Value-0123"


@pytest.fixture
def project(workplace):
    workplace.write("suites/s.yaml", "set: {command: [echo]}")
    return workplace


def run(project, *arguments):
    command = [MATRIXRUN, *arguments]
    return subprocess.run(command, cwd=project.path, env=project.env, capture_output=True, text=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_offers_it(cli, command):
    assert "--verbose" in cli(command, "--help")[1]
    assert complete(f"matrixrun {command} --verb") == ["--verbose"]


def test_json_output_is_unchanged(project):
    quiet, verbose = (run(project, *flags, "plan", "suite=s", "--json") for flags in ([], ["-v"]))

    assert json.loads(verbose.stdout) == json.loads(quiet.stdout)
    assert quiet.stderr == ""


def test_a_record_is_masked_and_escaped(monkeypatch, capsys):
    monkeypatch.setenv("MY_TOKEN", SECRET)

    with log_to_stderr():
        logging.getLogger("matrixrun.test").debug("sent %s \x1b[2J", SECRET)

    output, errors = capsys.readouterr()
    assert output == ""
    assert "matrixrun.test: sent ***MY_TOKEN***" in errors
    assert "\x1b" not in errors


def test_the_progress_display_is_off_only_while_it_logs(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("BUILDKITE", raising=False)
    controller, device = pty.openpty()

    with os.fdopen(controller), os.fdopen(device, "w") as terminal:
        with log_to_stderr():
            assert not open_screen(terminal).live
        assert open_screen(terminal).live


def test_the_python_api_configures_no_logging(project):
    root_handlers = list(logging.root.handlers)

    matrixrun.load("suite=s", cwd=project.path).plan()

    assert (PACKAGE_LOGGER.handlers, PACKAGE_LOGGER.level) == ([], logging.NOTSET)
    assert logging.root.handlers == root_handlers


@pytest.mark.ray
def test_a_run_logs_the_runner_and_its_node_with_the_suites_secrets_masked(project):
    # The secret is a name that the log of the patches contains. Only the suite declares it as one.
    project.write("suites/s.yaml", "set: {command: [echo, hello], env.MY_TOKEN: start_log_monitor}")

    verbose, quiet = run(project, "suite=s", "-v"), run(project, "suite=s")

    assert (verbose.returncode, quiet.returncode, quiet.stderr) == (0, 0, "")
    assert "Patched ray._private.node:Node.***env.MY_TOKEN***" in verbose.stderr
    assert f"[{socket.gethostname()}] Started the agent" in verbose.stderr
    assert "DEBUG" not in verbose.stdout
