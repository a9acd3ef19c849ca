"""Drivers, functions and a program that were written against the release run unchanged."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.ray

VERDICTS = {"echo": "passed", "shout": "passed", "skips": "skipped", "fails": "failed", "variables": "passed"}


@pytest.fixture(scope="module")
def printed(shared_project):
    """What the program prints after it has planned and run the suite `sdk`."""
    command = [sys.executable, "release_program.py", "."]
    done = subprocess.run(command, cwd=shared_project.path, env=shared_project.env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def test_the_program_plans_and_runs_the_drivers(printed):
    assert {cell["axes"]["case"]: cell["verdict"] for cell in printed["cells"].values()} == VERDICTS
    assert [cell["id"] for cell in printed["planned"]] == [cell["id"] for cell in printed["selected"]]
    assert (printed["exit_code"], printed["cells"]["case=fails"]["cause"]["type"]) == (1, "Broke")
    assert "this engine has one rank" in printed["refused"]["problem"]


def test_a_driver_that_calls_super_gets_replicas_and_metrics(printed):
    lines = Path(printed["cells"]["case=shout"]["out"], "outputs.jsonl").read_text().splitlines()
    answers = sorted((answer["replica"], answer["text"]) for answer in map(json.loads, lines))
    assert answers == [(0, "HELLO!"), (1, "HELLO AGAIN!")]
    cells = json.loads(Path(printed["folder"], "results.json").read_text())["cells"]
    metrics = next(cell for cell in cells if cell["id"] == "case=shout")["attempts"][0]["metrics"]
    assert (metrics["loudness"], metrics["batches"]) == (11, 1)
    assert {"load_seconds", "tokens_per_second"} <= set(metrics)


def test_a_cell_gets_the_same_variables(printed, assert_contains):
    found = json.loads(Path(printed["cells"]["case=variables"]["out"], "variables.json").read_text())
    assert (found["MATRIXRUN_ATTEMPT"], found["CUDA_VISIBLE_DEVICES"]) == ("1", "")
    ports = range(int(found["MATRIXRUN_PORT"]), int(found["MATRIXRUN_PORT"]) + 100)
    assert int(found["MASTER_PORT"]) in ports
    expected = {"driver": "python", "parallel": {"tp": 1, "pp": 1}, "resources": {"memory": 64 * 2**20}}
    assert_contains(found["config"], expected)


def test_cells_run_in_an_interpreter_that_has_only_the_standard_library(project):
    python = project.write("bare/python", f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    python.chmod(0o755)
    outcome = project.run("suite=sdk", "device=cpu", f"environment.python={python}")
    assert outcome.verdicts == VERDICTS, outcome.output
    assert not outcome.cells["echo"]["attempts"][0]["versions"].get("ray")
