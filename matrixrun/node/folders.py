"""Creates, locks and removes a node's folders."""

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

# A socket's path may have 107 bytes. Ray and vLLM add about 70 to a cell's temp folder.
_MAX_BASE_LENGTH = 12


def make_work_folder() -> str:
    """Create a private temp folder and return a short path to it, which is a symlink if TMPDIR is long."""
    folder = tempfile.mkdtemp(prefix="mr-")
    if len(os.fsencode(Path(folder).parent)) <= _MAX_BASE_LENGTH:
        return folder
    link = Path("/tmp", Path(folder).name)
    try:
        link.symlink_to(folder)
    except OSError:
        return folder
    return str(link)


def cache_folder(environ: Mapping[str, str]) -> Path:
    """Return the folder for files that are kept between runs."""
    if configured := environ.get("MATRIXRUN_CACHE"):
        return Path(configured).absolute()
    return Path(environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "matrixrun")


def remove_tree(folder: str | Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if not os.path.lexists(folder):
        return
    # A cell may leave folders that it cannot itself write to.
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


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
