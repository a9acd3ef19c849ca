"""Drivers that another package offers through an entry point."""

import pytest
from project import Project

pytestmark = pytest.mark.ray

PACKAGE = """
import atexit, os, signal
from contextlib import contextmanager
from pathlib import Path

from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.model_driver import ModelDriver
from matrixrun.cell.outputs import Answer


class Parrot(ModelDriver):
    def validate(self, config):
        if config["parallel"]["tp"] > 1:
            raise WorkloadError("parallel.tp", "a parrot has one head")

    def requires(self, config):
        return (config["vars"].get("needs", "json"),)

    def variables(self, config):
        return {"PARROT_SAYS": "Polly:"}

    def fetch_key(self, config):
        return "crackers"

    def fetch(self, config):
        with open("fetched", "a") as file:
            file.write("crackers ")

    @contextmanager
    def engine(self, config):
        yield self
        if config["vars"].get("stuck"):
            raise RuntimeError("the cage is stuck")
        if config["vars"].get("dies"):
            atexit.register(os.kill, os.getpid(), signal.SIGKILL)

    def answer(self, batch):
        prefix = f"{os.environ['PARROT_SAYS']} {Path('fetched').read_text()}"
        return [Answer(row=row.number, text=prefix + row.prompt) for row in batch.rows]


NOT_A_DRIVER = 3
"""
POINTS = """
[matrixrun.drivers]
parrot = parrots:Parrot
twice = parrots:Parrot
broken = no_such_module:Driver
number = parrots:NOT_A_DRIVER
"""


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("site/parrots.py", PACKAGE)
    for name, points in {"parrots": POINTS, "rivals": "[matrixrun.drivers]\ntwice = rivals:Driver"}.items():
        project.write(f"site/{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")
        project.write(f"site/{name}-1.dist-info/entry_points.txt", points)
    project.env["PYTHONPATH"] = str(tmp_path / "site")
    return project


def test_an_installed_driver_fetches_once_gets_its_variables_and_is_held_to_the_checks(project):
    suite = """
    set: {driver: parrot, workload.checks.contains: "Polly: crackers hello"}
    cases:
      warm: {set: {workload.data: [hello]}}
      cold: {set: {workload.data: [hello], start: cold, parallel.replicas: 2, resources.cpus: 1}}
      wrong: {set: {workload.data: [goodbye]}}
    """
    project.write("suites/birds.yaml", suite)
    outcome = project.run("suite=birds", "device=cpu", "resources.memory=64MiB")
    assert outcome.verdicts == {"warm": "passed", "cold": "passed", "wrong": "failed"}, outcome.output
    assert "Polly: crackers goodbye" in outcome.cells["wrong"]["attempts"][-1]["cause"]["message"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("driver=parrot parallel.tp=2", "a parrot has one head"),
        ("driver=parrot vars.needs=no_such_engine", "needs no_such_engine"),
        ("driver=broken", "cannot load no_such_module:Driver: ModuleNotFoundError"),
        ("driver=number", "parrots:NOT_A_DRIVER is not a subclass"),
        ("driver=twice", "parrots:Parrot, rivals:Driver"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(project, overrides, words):
    outcome = project.run("model.id=bird", "device=cpu", "resources.memory=64MiB", *overrides.split())
    assert (outcome.code, words in " ".join(outcome.output.split())) == (2, True), outcome.output
    assert not (project.path / "fetched").exists()


@pytest.mark.parametrize(("leaks", "verdict"), [("report", "passed"), ("fail", "failed")])
def test_an_error_while_its_engine_stops_is_red_only_under_leaks_fail(project, leaks, verdict):
    overrides = ["driver=parrot", "model.id=bird", "vars.stuck=true", "resources.memory=64MiB"]
    outcome = project.run(*overrides, "device=cpu", f"leaks={leaks}")
    (cell,) = outcome.cells.values()
    detail = "stopping the engine raised RuntimeError: the cage is stuck"
    assert (cell["verdict"], cell["attempts"][0]["leaks"]) == (
        verdict,
        [{"kind": "shutdown", "detail": detail}],
    )
    assert detail in " ".join(outcome.output.split())


def test_a_process_that_dies_at_exit_after_its_result_passes_with_a_leak(project):
    outcome = project.run(
        "driver=parrot", "model.id=bird", "vars.dies=true", "resources.memory=64MiB", "device=cpu"
    )
    (cell,) = outcome.cells.values()
    leak = {"kind": "shutdown", "detail": "the process was killed by SIGKILL at exit"}
    assert (cell["verdict"], cell["attempts"][0]["leaks"]) == ("passed", [leak]), outcome.output
