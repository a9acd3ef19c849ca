"""Keeps attempts apart although collection has used the fork server's temp folder."""

import os
import sys
import tempfile
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

import pytest

# A call that comes through one of these modules creates a file or a folder.
_CREATING_MODULES = ("tempfile", "_pytest.tmpdir", "_pytest.legacypath")


class TempPaths:
    """Records who asks for the temp folder, from its creation, before pytest starts, until `stop_watching`.

    A conftest.py that only builds paths there, as vLLM's does, gets them moved to each attempt's folder.
    """

    def __init__(self) -> None:
        self._get_folder = tempfile.gettempdir
        self._folder = self._get_folder()
        self._users: dict[Path, dict[str, Any]] = {}  # The global variables of each file.
        self._creators: set[Path] = set()
        self._is_watching = True
        tempfile.gettempdir = self._note_user

    def stop_watching(self) -> None:
        self._is_watching = False
        if tempfile.gettempdir == self._note_user:
            tempfile.gettempdir = self._get_folder

    def sharing_files(self, session: pytest.Session) -> Iterator[Path]:
        """Yield the tests' own files whose use of the folder cannot be moved."""
        # Libraries name the temp folder when they are imported, but only the tests' own code fills it.
        test_folders = {item.path.parent for item in session.items}
        for file, variables in sorted(self._users.items()):
            if file.name == "conftest.py":
                paths = [Path(variables[name]) for name in self._names_of_paths(variables)]
                has_files = any(path.exists() for path in paths if path != Path(self._folder))
                if file in self._creators or has_files or not paths:
                    yield file
            elif file.parent in test_folders:
                yield file

    def move_to_attempt(self) -> None:
        """Change the paths that a conftest.py keeps in global variables, or has put in the environment."""
        owners: list[MutableMapping[str, Any]] = [
            variables for file, variables in self._users.items() if file.name == "conftest.py"
        ]
        for variables in [*owners, os.environ] if owners else ():
            for name in self._names_of_paths(variables):
                old = variables[name]
                if Path(old) == Path(self._folder) or not Path(old).exists():
                    variables[name] = type(old)(str(old).replace(self._folder, tempfile.gettempdir(), 1))

    def _names_of_paths(self, variables: MutableMapping[str, Any]) -> list[str]:
        return [
            name
            for name, value in variables.items()
            if issubclass(type(value), str | Path) and f"{value}/".startswith(f"{self._folder}/")
        ]

    def _note_user(self) -> str:
        caller: Any = sys._getframe(1) if self._is_watching else None
        frame = caller
        while frame and frame.f_globals.get("__name__") in _CREATING_MODULES:
            frame = frame.f_back
        if frame:
            file = Path(frame.f_code.co_filename)
            self._users[file] = frame.f_globals
            if frame is not caller:
                self._creators.add(file)
        return self._get_folder()
