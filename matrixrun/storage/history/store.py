"""Reads and writes the history file. A problem with the file is reported, and never stops a run."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from matrixrun.core.files import atomic_write, open_regular_file, try_lock
from matrixrun.core.settings import Settings
from matrixrun.results.run import Run
from matrixrun.storage.history.encoding import FILE_HEADER, FORMAT, NewerFormatError, decode, encode
from matrixrun.storage.history.fingerprints import Fingerprints
from matrixrun.storage.history.records import History
from matrixrun.storage.history.update import with_run

_MAX_BYTES = 2**28
_LOCK_TIMEOUT_SECONDS = 60.0


def history_path(settings: Settings, cwd: Path) -> Path | None:
    """Return the history file's path, or None if history is turned off."""
    if settings.history is None:
        return None
    return cwd / os.path.expanduser(settings.history)  # noqa: PTH111, Path's raises on ~x


def load_history(path: Path | None) -> History:
    """Load the history. It is empty if the file is missing, and also has a `problem` if it is unusable."""
    if path is None:
        return History()
    try:
        with open_regular_file(path) as file:
            return _read(file, path)
    except (FileNotFoundError, NotADirectoryError):
        return History()
    except OSError as error:
        return _unusable(path, f"cannot be read ({error.strerror})", "Name another file with history=PATH.")


def record_run(path: Path, run: Run, name: str, fingerprints: Fingerprints | None = None) -> str | None:
    """Add the run's finished cells to the file, under its lock. Return a warning if anything went wrong."""
    target = Path(os.path.realpath(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(target) as file:
            history = _read(file, path)
            if not history.read_only:
                with atomic_write(target) as new_file:
                    new_file.write(encode(with_run(history, run, name, fingerprints)))
                    new_file.flush()
                    os.fsync(new_file.fileno())
                    with contextlib.suppress(OSError):
                        os.fchmod(new_file.fileno(), stat.S_IMODE(os.fstat(file.fileno()).st_mode))
            return history.problem
    except OSError as error:
        return f"This run is not in the history: cannot write {path} ({error.strerror})."


def _read(file: BinaryIO, path: Path) -> History:
    try:
        if os.fstat(file.fileno()).st_size > _MAX_BYTES:
            raise ValueError("it is larger than 256 MiB")
        return decode(file.read())
    except NewerFormatError as error:
        problem = f"has format {error}, and this matrixrun reads up to format {FORMAT}"
        return _unusable(path, problem, "Upgrade matrixrun, or name another file with history=PATH.")
    except ValueError as error:
        file.seek(0)
        # Reset a damaged history, or a CI cache would restore it for ever. Leave any other file alone.
        if FILE_HEADER.match(file.read(64)):
            return History(problem=f"The history {path} is damaged ({error}), so it starts anew.")
        return _unusable(path, f"is no history ({error})", "Delete it, or name another with history=PATH.")


def _unusable(path: Path, problem: str, hint: str) -> History:
    return History(problem=f"{path} {problem}, so this run has no history. {hint}", read_only=True)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    """Open and lock the file. There is no separate lock file, so that CI has only one file to cache."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with open_regular_file(path, os.O_RDWR | os.O_CREAT) as file:
            # The previous holder of the lock may have replaced the file. If so, open it again.
            if try_lock(file.fileno()) and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield file
                return
        time.sleep(0.02)
    raise OSError(errno.EBUSY, "Another process holds its lock")
