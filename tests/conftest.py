import shutil
from pathlib import Path

import pytest
from no_hub import pytest_runtest_setup  # noqa: F401
from project import Project

pytest_plugins = ["ray_guard", "run_fixtures"]


def _with_cells(path):
    shutil.copy(Path(__file__).parent / "helpers/misbehaving.py", path)
    return Project(path)


@pytest.fixture
def workplace(tmp_path):
    """A project that has misbehaving.py."""
    return _with_cells(tmp_path)


@pytest.fixture(scope="module")
def shared_workplace(tmp_path_factory):
    return _with_cells(tmp_path_factory.mktemp("project"))
