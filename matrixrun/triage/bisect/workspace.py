"""Makes a cell run on a checkout of one commit, in place of the user's working tree."""

import contextlib
import os
import re
import subprocess
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import matrixrun
from matrixrun.cell.workload.rows import data_sources
from matrixrun.core.cell import Cell, Config, assign
from matrixrun.core.config import CellConfig
from matrixrun.core.errors import ConfigError
from matrixrun.node.checkouts import editable_installs, git
from matrixrun.node.environments import base_interpreter
from matrixrun.node.folders import cache_folder, locked, remove_tree
from matrixrun.node.overlays import interpreter_import_path
from matrixrun.runner.request import RunRequest
from matrixrun.triage.bisect import repository

# The checkout gets copies of this many of the folders above the repository, so that `../x` still works.
_LEVELS_ABOVE = 2
_CONFIG_FOLDERS = ("suites", "conf")


@dataclass(frozen=True, kw_only=True)
class Workspace:
    """How the trials use a repository. It is decided once, so that it is the same at every commit."""

    root: str
    cwd: str  # The user's working folder.
    scratch: str  # The checkouts are made under this folder.
    holds_cwd: bool  # Whether the trials run inside their checkouts.
    tracked: tuple[str, ...]  # The top-level names that git tracks.
    provided: tuple[str, ...] = ()  # The user's files and folders that a checkout gets if it lacks them.
    installed: Mapping[str, str] = field(default_factory=dict)  # The folders to install, by package.
    imported: tuple[str, ...] = ()  # The folders to put on the import path.

    def checkout(self, commit: str) -> Path:
        return Path(self.scratch, commit[:12], *Path(self.root).parts[1:][-1 - _LEVELS_ABOVE :])

    @contextlib.contextmanager
    def checked_out(self, commit: str) -> Iterator[Path]:
        """Make the commit's checkout, and yield the working folder of its trial."""
        top, root, checkout = Path(self.scratch, commit[:12]), Path(self.root), self.checkout(commit)
        # The trial of a bisection that was killed may still be using this folder.
        with locked(top.with_suffix(".lock")):
            remove_tree(top)
            try:
                repository.check_out(root, commit, checkout)
                for path in map(Path, self.provided):
                    repository.provide(path, checkout / path.relative_to(root))
                for source, target in list(zip(root.parents, checkout.parents, strict=False))[:_LEVELS_ABOVE]:
                    _link_entries(source, target)
                cwd = checkout / Path(self.cwd).relative_to(root) if self.holds_cwd else Path(self.cwd)
                cwd.mkdir(parents=True, exist_ok=True)
                yield cwd
            finally:
                remove_tree(top)

    def relocate(self, config: Config, commit: str) -> Config:
        """Return the config with the checkout wherever it names the repository's tracked files."""
        moved = self.relocate_code(config, commit)
        pytest = CellConfig(moved).pytest
        if pytest.test:
            moved = assign(moved, "pytest.test", self._moved_test(pytest.test, commit))
            moved = assign(moved, "pytest.tests", [self._moved_test(name, commit) for name in pytest.tests])
        return moved

    def relocate_code(self, config: Config, commit: str) -> Config:
        """Like `relocate`, but leave pytest's tests, which do not show how the cell gets its code."""
        moved: Config = self._in_values(config, commit)
        view = CellConfig(moved)
        environment = view.environment
        if environment.paths is not None or self.imported:
            paths = [*self.imported, *environment.import_folders]
            moved = assign(moved, "environment.paths", [self._moved_entry(path, commit) for path in paths])
        for key, packages in (
            ("environment.packages", environment.packages),
            ("environment.overlay", {**self.installed, **environment.overlay}),
        ):
            if packages:
                sources = {name: self._moved_word(text, commit) for name, text in packages.items()}
                moved = assign(moved, key, sources)
        if view.command:
            moved = assign(moved, "command", [self._moved_word(word, commit) for word in view.command])
        if python_path := view.env.get("PYTHONPATH", os.environ.get("PYTHONPATH")):
            entries = [entry and self._moved_entry(entry, commit) for entry in python_path.split(os.pathsep)]
            if (joined := os.pathsep.join(entries)) != python_path:
                moved = assign(moved, "env.PYTHONPATH", joined)
        return moved

    def _in_values(self, value: Any, commit: str) -> Any:
        """Move the absolute paths, also inside a longer text such as a shell command."""
        if isinstance(value, dict):
            return {key: self._in_values(inner, commit) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._in_values(inner, commit) for inner in value]
        if not isinstance(value, str) or self.root not in value:
            return value
        pattern = rf"(?<![\w./-]){re.escape(self.root)}(?:/[\w./-]*)?(?![\w.-])"
        return re.sub(pattern, lambda match: self.moved_path(match[0], commit), value)

    def _moved_word(self, word: str, commit: str) -> str:
        is_path = word and "://" not in word and (word[0] == "." or "/" in word) and "\0" not in word
        return self._moved_entry(word, commit) if is_path else word

    def _moved_test(self, name: str, commit: str) -> str:
        path, colons, rest = name.partition("::")
        return self._moved_entry(path, commit) + colons + rest

    def _moved_entry(self, text: str, commit: str) -> str:
        is_relative = not text.startswith(("/", "~"))
        return text if is_relative and self.holds_cwd else self.moved_path(text, commit)

    def moved_path(self, text: str, commit: str) -> str:
        """Return where a path is in the checkout, or the text itself if git does not track that path."""
        path = _resolve(self.cwd, text)
        if not path.is_relative_to(self.root):
            return text
        inner = path.relative_to(self.root)
        return (
            str(self.checkout(commit) / inner) if not inner.parts or inner.parts[0] in self.tracked else text
        )


def plan_workspace(root: Path, cell: Cell, request: RunRequest, name: str) -> Workspace:
    """Find out how the cell uses the repository. `name` distinguishes this bisection's checkouts."""
    config, cwd = CellConfig(cell.config), request.cwd.resolve()
    tracked = {path.partition("/")[0] for path in git(root, "ls-files", "-z").split("\0") if path}
    workspace = Workspace(
        root=str(root),
        cwd=str(cwd),
        scratch=str(cache_folder(os.environ) / "checkouts" / name),
        holds_cwd=cwd.is_relative_to(root) and repository.find_root(cwd, "bisect") == root,
        tracked=tuple(sorted(tracked)),
    )
    import_path = [] if request.settings.cluster.address else _import_path(config, cwd)
    installed = {
        package: str(folder)
        for package, folder in editable_installs(import_path).items()
        if package != "matrixrun" and workspace.moved_path(str(folder), "") != str(folder)
    }
    imported = [
        folder
        for folder in import_path
        if workspace.moved_path(folder, "") != folder
        and not any(Path(folder).is_relative_to(source) for source in installed.values())
        and Path(folder) != Path(matrixrun.__file__).parents[1]
    ]
    workspace = replace(workspace, installed=installed, imported=tuple(imported))
    if workspace.holds_cwd:
        provided = _files_to_provide(workspace, config, request.config_dirs)
        return replace(workspace, provided=tuple(map(str, provided)))
    if workspace.relocate_code(cell.config, "") != cell.config:
        return workspace
    if package := _project_name(root):
        return replace(workspace, installed={package: str(root)})
    return replace(workspace, imported=(str(root),))


def _import_path(config: CellConfig, cwd: Path) -> list[str]:
    """Return the folders of the cell's interpreter, unless the cell has an environment built for it."""
    python, is_version = base_interpreter(config.environment, str(cwd), os.environ)
    if is_version or config.environment.packages:
        return []
    try:
        return interpreter_import_path(python)
    except (OSError, subprocess.CalledProcessError) as error:
        raise ConfigError("environment.python", f"cannot run {python}: {error}") from error


def _project_name(root: Path) -> str | None:
    try:
        name: str | None = tomllib.loads((root / "pyproject.toml").read_text()).get("project", {}).get("name")
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise ConfigError(str(root / "pyproject.toml"), f"cannot be read: {error}") from error
    return name


def _files_to_provide(workspace: Workspace, config: CellConfig, config_dirs: Sequence[Path]) -> list[Path]:
    """Return the config files, the inputs that the cell names, and the files that git does not know.

    Other ignored files are left out, since what was built from one commit must not be used for another.
    """
    root, cwd, environment = Path(workspace.root), Path(workspace.cwd), config.environment
    folders = [_resolve(cwd, str(folder)) for folder in (*_CONFIG_FOLDERS, *config_dirs)]
    config_files = [path for folder in folders for path in folder.rglob("*.yaml")]
    data = [source for _, source in data_sources(config.workload)]
    inputs = [text for text in (config.model.id, config.baseline, *data) if isinstance(text, str)]
    code = (environment.python, *(environment.paths or ()), *environment.packages.values())
    inputs += [text for text in code if text and workspace.moved_path(text, "") == text]
    named = [Path(os.path.normpath(cwd / text)) for text in inputs]
    named += [path.parent for folder in (root, cwd) for path in folder.glob("*/pyvenv.cfg")]
    generated = [cwd / "reports", Path(workspace.scratch).parents[1]]
    untracked = repository.untracked_files(root, [*named, *generated])
    paths = dict.fromkeys([*named, *config_files, *untracked])
    return [path for path in paths if path.is_relative_to(root) and os.path.exists(path)]  # noqa: PTH110


def _resolve(cwd: str | Path, text: str) -> Path:
    return Path(os.path.realpath(Path(cwd, os.path.expanduser(text))))  # noqa: PTH111


def _link_entries(source: Path, target: Path) -> None:
    with contextlib.suppress(PermissionError):
        for entry in source.iterdir():
            with contextlib.suppress(FileExistsError):
                (target / entry.name).symlink_to(entry)
