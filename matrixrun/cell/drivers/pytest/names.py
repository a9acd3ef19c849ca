"""Test ids, and the paths that a cell gives to pytest. This module does not import pytest."""

import os

from matrixrun.core.config import PytestConfig
from matrixrun.core.pytest_result import PLANNED


def file_of(name: str) -> str:
    return name.partition("::")[0]


def function_of(name: str) -> str:
    """Return a test's id without its parameters. Its path may contain brackets too."""
    path, colons, rest = name.partition("::")
    return path + colons + rest.partition("[")[0]


def relative_to(folder: str | os.PathLike[str], name: str) -> str:
    path, colons, rest = name.partition("::")
    return os.path.relpath(os.path.join(folder, path), folder) + colons + rest  # noqa: PTH118


def contains(outer: str, name: str) -> bool:
    """Whether the test id `name` is `outer`, or lies inside that folder, file, class or function."""
    if outer in (".", name, function_of(name)):
        return True
    return outer == function_of(outer) and name.startswith((f"{outer}::", f"{outer}/"))


def targets(config: PytestConfig) -> list[str]:
    """Return what pytest collects for a cell: `pytest.tests`, and the file of a `pytest.test` outside it."""
    if planned := config.raw.get(PLANNED):
        return list(planned["tests"])
    test, tests = relative_to(".", config.test or "."), [relative_to(".", name) for name in config.tests]
    if any(contains(name, test) or contains(test, name) for name in tests):
        return list(config.tests)
    return [*config.tests, file_of(test)]
