"""Creates, locks and removes a node's folders."""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

from matrixrun.core.cause import Cause

# A socket's path may have 107 bytes. Ray and vLLM add about 70 to a cell's temp folder.
_MAX_BASE_LENGTH = 12
_PROBE_BYTES = 1 << 16


def make_work_folder() -> str:
    """Create a private temp folder and return a short path to it, which is a symlink if TMPDIR is long."""
    import tempfile  # It imports `random`, whose hook would run at every fork of the fork server.

    folder = tempfile.mkdtemp(prefix="mr-")
    if len(os.fsencode(Path(folder).parent)) <= _MAX_BASE_LENGTH:
        return folder
    link = Path("/tmp", Path(folder).name)
    try:
        link.symlink_to(folder)
    except OSError:
        return folder
    return str(link)


def full_folder_cause(folder: str) -> Cause | None:
    """Return a cause if this temp folder has no room. A trial write also detects a quota."""
    import tempfile

    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_PROBE_BYTES))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"the node's TMPDIR is full ({error.strerror}): {os.path.realpath(folder)}"
            return Cause(type="TempFolderFull", message=message, kind="resources")
    return None


def cache_folder(environ: Mapping[str, str]) -> Path:
    """Return the folder for files that are kept between runs."""
    if configured := environ.get("MATRIXRUN_CACHE"):
        return Path(configured).absolute()
    return Path(environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "matrixrun")


def remove_tree(folder: str | Path) -> None:
    with contextlib.suppress(OSError):
        Path(folder).rmdir()  # Most cache folders are empty, and this is one system call.
        return
    shutil.rmtree(folder, ignore_errors=True)
    if not os.path.lexists(folder):
        return
    make_accessible(folder)
    shutil.rmtree(folder, ignore_errors=True)


def make_accessible(folder: str | Path) -> None:
    """Give the owner full access to each folder of a tree. A cell may leave some that it cannot enter."""
    _grant_access(folder)
    for parent, names, _ in os.walk(folder):
        for name in names:
            _grant_access(f"{parent}/{name}")


def _grant_access(path: str | Path) -> None:
    with contextlib.suppress(OSError):
        mode = os.lstat(path).st_mode
        if stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
            Path(path).chmod(stat.S_IMODE(mode) | stat.S_IRWXU)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for an exclusive lock on the file. The lock is also released if this process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def file_identity(path: Path) -> list[int] | None:
    """Return a value that distinguishes a file from a later one of the same name, or None if it is gone."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_ino, status.st_mtime_ns]
