"""Lists a session's tests, so that a cell can find in one process the test that another has planned.

An id is not enough for that. It may hold a uuid or the time, or number parameters that come from a set.
"""

import os
import re
import reprlib
from collections import Counter, defaultdict
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

import pytest

from matrixrun.cell.drivers.pytest.names import contains, file_of, function_of
from matrixrun.core.cell import digest

_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
_MAX_REPR_LENGTH = 200


class NotAsPlanned(Exception):
    """The session has tests that no cell would run."""


class Listing:
    """A plugin that records the selected tests, and the files and folders that failed or skipped whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._positions: dict[pytest.Item, int] = {}  # From before any plugin has shuffled the tests.
        self.tests: dict[str, list[pytest.Item]] = {}  # By id, which pytest does not require to be unique.
        self.uncollected: dict[str, pytest.CollectReport] = {}
        self.errors: dict[str, BaseException] = {}  # Of those that failed.
        self._variants: dict[str, list[str]] = defaultdict(list)  # The ids of each function's tests.
        self._function_counts: Counter[str] = Counter()  # By file.
        self._file_count = 0
        self._uncollected_files: set[str] = set()  # Those with any part in `uncollected`. Some are folders.
        self._has_uncollected_folder = False
        self._ranks: dict[str, dict[str, int]] = defaultdict(dict)  # See `_rank`.
        self._repr = reprlib.Repr()
        self._repr.maxother = self._repr.maxstring = _MAX_REPR_LENGTH

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._positions[item] = len(self._positions)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        outcome = yield
        if not outcome.excinfo and not outcome.get_result().passed:
            self.uncollected[self._name(collector)] = outcome.get_result()

    def pytest_exception_interact(self, node: Any, call: pytest.CallInfo[Any]) -> None:
        if call.excinfo and isinstance(node, pytest.Collector):
            error = call.excinfo.value
            if isinstance(error, pytest.Collector.CollectError):
                error = error.__cause__ or error
            self.errors[self._name(node)] = error

    def finish(self, session: pytest.Session) -> None:
        """Index the tests. Call this once every plugin has had its say on which are selected."""
        for item in session.items:
            self.tests.setdefault(self._name(item), []).append(item)
        for name in sorted(self.tests, key=lambda name: self._positions.get(self.tests[name][0], -1)):
            self._variants[function_of(name)].append(name)
        self._function_counts.update(map(file_of, self._variants))
        self._uncollected_files = set(map(file_of, self.uncollected))
        self._has_uncollected_folder = any((self._folder / name).is_dir() for name in self._uncollected_files)
        self._file_count = len({*self._function_counts, *self._uncollected_files})
        for names in self._variants.values():
            self._rank(names)

    def describe(self, name: str) -> dict[str, Any]:
        """Return what `select` needs to find a test or a file again."""
        # Planning cannot count what is inside a folder or a class that it could not collect.
        described: dict[str, Any] = {} if self._has_uncollected_folder else {"files": self._file_count}
        if name in self.tests:
            if file_of(name) not in self._uncollected_files:
                described["functions"] = self._function_counts[file_of(name)]
            described |= {"variants": len(self._variants[function_of(name)]), "ranks": self._ranks[name]}
        return described

    def select(self, name: str, planned: Mapping[str, Any]) -> list[str]:
        """Return the ids of a cell's tests in this session, or raise `NotAsPlanned`."""
        variants = self._variants.get(function_of(name), [])
        for key, found, what, remedy in (
            ("variants", len(variants), f"tests of {function_of(name)}", "pytest.per=file"),
            ("functions", self._function_counts[file_of(name)], "test functions here", "pytest.per=file"),
            ("files", self._file_count, "files with tests", "pytest.test to a folder"),
        ):
            if found > planned.get(key, found):
                raise NotAsPlanned(
                    f"pytest finds {found} {what}, and found {planned[key]} when the run was planned, so no"
                    f" cell runs the others; if that depends on the node or its GPUs, set {remedy}"
                )
        for order, rank in planned.get("ranks", {}).items():
            if same := [variant for variant in variants if self._ranks[variant].get(order) == rank]:
                return same
        return [name] if name in self.tests else [test for test in self.tests if contains(name, test)]

    def _rank(self, names: list[str]) -> None:
        """Sort one function's tests in four ways, and record each test's rank under a digest of the order.

        Two processes that agree on a digest agree on the ranks. The ways are, from the most reliable: by
        parameters and id, by parameters, by id, and by position.
        """
        if len(names) == 1 and names[0] == function_of(names[0]):
            return
        values = [self._describe_parameters(self.tests[name][0]) for name in names]
        ways = (list(map(str.__add__, values, names)), values, names, [""] * len(names))
        for way, keys in enumerate(ways):
            order = digest([way, sorted(keys)])[:8]
            for rank, index in enumerate(sorted(range(len(names)), key=keys.__getitem__)):
                self._ranks[names[index]][order] = rank

    def _describe_parameters(self, item: pytest.Item) -> str:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        return _ADDRESS.sub("", " ".join(map(self._describe_value, parameters.values())))

    def _describe_value(self, value: object) -> str:
        if type(value).__repr__ is object.__repr__:
            return type(value).__name__ + self._repr.repr(getattr(value, "__dict__", None))
        return self._repr.repr(value)

    def _name(self, node: pytest.Item | pytest.Collector) -> str:
        """Return the node's id relative to the working folder, as on a command line, not to the rootdir."""
        _, colons, rest = node.nodeid.partition("::")
        return os.path.relpath(node.path, self._folder) + colons + rest
