import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from project import Project

from matrixrun.cli.main import main


@dataclass
class CliResult:
    code: int
    out: str
    err: str


def _project_with_faults(path):
    shutil.copy(Path(__file__).parents[1] / "helpers/faults.py", path)
    return Project(path)


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    """A project that has faults.py, for a module's tests to share."""
    return _project_with_faults(tmp_path_factory.mktemp("project"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project that has faults.py, as the working folder."""
    created = _project_with_faults(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MATRIXRUN_CACHE", created.env["MATRIXRUN_CACHE"])
    return created


@pytest.fixture
def cli(project, capsys):
    """Run a command in this process. It suits only commands that do not start Ray."""

    def run(*arguments):
        code = main(list(map(str, arguments)))
        return CliResult(code, *capsys.readouterr())

    return run
