"""Tests compatibility with the files and API of release 0.1.0. `make_samples.py` wrote `samples/`."""

import shutil
from pathlib import Path

import pytest
from project import Project

HERE = Path(__file__).parent


def _copy_project(folder):
    project = Project(shutil.copytree(HERE / "user_project", folder / "project"))
    project.env["PYTHONPATH"] = str(project.path / "site")
    return project


@pytest.fixture
def project(tmp_path):
    """A user's project, with suites, drivers and functions that were written against the release."""
    return _copy_project(tmp_path)


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    return _copy_project(tmp_path_factory.mktemp("shared"))


@pytest.fixture
def samples(tmp_path):
    """A copy of the samples, which a test may change."""
    return shutil.copytree(HERE / "samples", tmp_path / "samples")


@pytest.fixture
def assert_contains():
    """Assert that a JSON value has all that the release's had. Mappings may have gained keys."""

    def check(found, expected, ignored=(), path=""):
        if isinstance(expected, dict):
            assert set(expected) <= set(found), path
            for key in expected.keys() - set(ignored):
                check(found[key], expected[key], ignored, f"{path}/{key}")
        elif isinstance(expected, list):
            assert len(found) == len(expected), path
            for index, item in enumerate(expected):
                check(found[index], item, ignored, f"{path}/{index}")
        else:
            assert found == expected, path

    return check
