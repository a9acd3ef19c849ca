"""Generated projects have the same verdicts under matrixrun as under plain pytest.

PYTEST_PROJECT_SEEDS=100-140 tries other projects.
"""

import json
import os

import pytest
from generated_tests import generate
from project import Project
from pytest_verdicts import cell_verdicts, differences, plain_verdicts

pytestmark = pytest.mark.ray

SEEDS = range(*map(int, os.environ.get("PYTEST_PROJECT_SEEDS", "0-4").split("-")))
# Cold starts are slow, so they are tried with a cell for each file.
MODES = {"test": {}, "file": {"pytest.per": "file"}, "cold": {"pytest.per": "file", "start": "cold"}}


def modes_of(seed):
    return ("test", "cold" if seed % 4 == 3 else "file")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("generated"))
    project.env["PYTHONHASHSEED"] = "0"
    for seed in SEEDS:
        for name, text in generate(seed).items():
            project.write(f"p{seed}/{name}", text)
    return project


@pytest.fixture(scope="module")
def cells(project):
    cases = {
        f"{mode}{seed}": {"set": {"pytest.tests": [f"p{seed}"], **MODES[mode]}}
        for seed in SEEDS
        for mode in modes_of(seed)
    }
    project.write("suites/s.yaml", json.dumps({"set": {"retry.attempts": 1}, "cases": cases}))
    return project.run("suite=s", timeout=3000).results["cells"]


@pytest.mark.parametrize("seed", SEEDS)
def test_each_test_has_the_verdict_that_pytest_gives(project, cells, seed):
    plain = plain_verdicts(project.path, [f"p{seed}", "-n0"], project.env)
    assert {"passed", "failed"} <= set(plain.values())
    for mode in modes_of(seed):
        own = [cell for cell in cells if cell["axes"]["case"] == f"{mode}{seed}"]
        assert differences(plain, cell_verdicts(own)) == [], mode
        assert {cell["attempts"][0]["warm"] for cell in own} == {mode != "cold"}
