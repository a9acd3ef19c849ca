import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from project import Project

from matrixrun.cli.main import main


@dataclass
class Said:
    code: int
    out: str
    err: str


def _with_faults(path):
    shutil.copy(Path(__file__).with_name("faults.py"), path)
    return Project(path)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """A project that has faults.py, for a module's tests to share."""
    return _with_faults(tmp_path_factory.mktemp("project"))


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A project that has faults.py, as the working folder."""
    project = _with_faults(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MATRIXRUN_CACHE", project.env["MATRIXRUN_CACHE"])
    return project


@pytest.fixture
def cli(here, capsys):
    """For commands that start no Ray, and so can run in this process."""

    def run(*arguments):
        code = main(list(map(str, arguments)))
        return Said(code, *capsys.readouterr())

    return run
