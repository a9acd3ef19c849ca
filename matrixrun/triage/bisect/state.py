"""A bisection's folder, and `bisect.json` in it, from which an interrupted bisection goes on."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from matrixrun.core.errors import ConfigError
from matrixrun.storage import codec
from matrixrun.storage.run_folder import locked_folder, write_error, write_file

FORMAT = 1
FILE = "bisect.json"


@dataclass(frozen=True, kw_only=True)
class Try:
    """How one copy of the cell ended. It passed if it has no `problem`."""

    problem: str | None = None  # For people.
    # Tries that share one of these failed with the same cause. A try that could not be judged has none.
    signatures: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One run at one point."""

    at: str  # The point's name.
    folder: str  # The name of the run's folder.
    tries: tuple[Try, ...]


@dataclass(kw_only=True)
class State:
    """All that a bisection has found. What to try next is computed from it. The file stores these names."""

    question: str  # A hash of the cell's config and of both ends.
    trials: list[Trial] = field(default_factory=list)
    finished: bool = False


@contextlib.contextmanager
def open_state(dir: str | None, cwd: Path, question: str) -> Iterator[tuple[Path, State]]:
    """Lock `dir`, or by default the folder of an unfinished bisection of this question, or else a new one."""
    folder = _default_folder(cwd, question) if dir is None else cwd / os.path.expanduser(dir)  # noqa: PTH111
    where = str(folder) if dir is None else f"reports.dir={dir}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(folder, error) from error
    with locked_folder(folder, where):
        if (folder / FILE).exists():
            state = read_state(folder / FILE)
            if state.question != question:
                problem = "this folder holds a bisection of another cell, config or range"
                raise ConfigError(where, problem, "name a new or empty folder")
        elif entry := next(folder.iterdir(), None):
            problem = f"this folder is not empty: it holds {entry.name!r}"
            raise ConfigError(where, problem, "name a new or empty folder")
        else:
            write_state(folder, state := State(question=question))
            # With this, `git status` shows the same as before the bisection.
            write_file(folder / ".gitignore", [b"*\n"])
        yield folder.resolve(), state


def _default_folder(cwd: Path, question: str) -> Path:
    folders = (cwd / "reports/bisect" / f"{question[:8]}-{number}" for number in itertools.count(1))
    return next(path for path in folders if not ((path / FILE).exists() and read_state(path / FILE).finished))


def write_state(folder: Path, state: State) -> None:
    write_file(folder / FILE, [codec.dumps({"format": FORMAT, **codec.field_values(state)}), b"\n"])


def read_state(path: Path) -> State:
    try:
        data = codec.loads(path.read_bytes())
        if (version := data["format"]) > FORMAT:
            problem = f"has format {version}, and this matrixrun reads up to format {FORMAT}"
            raise ConfigError(str(path), problem, "upgrade matrixrun")
        state: State = codec.convert(State, data)
    except OSError as error:
        raise ConfigError(str(path), f"cannot be read: {error.strerror}") from error
    except (ValueError, TypeError, KeyError) as error:
        hint = "delete its folder to start again"
        raise ConfigError(str(path), f"this file is damaged: {error}", hint) from error
    return state
