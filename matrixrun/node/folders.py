"""Folders that a node makes and removes."""

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

# A socket's path may have 107 bytes. Ray and vLLM add about 70 to a cell's temp folder.
_LONGEST_BASE = 12


def make_work_folder() -> str:
    """A private temp folder with a short path: a link to it, where TMPDIR is long."""
    folder = tempfile.mkdtemp(prefix="mr-")
    if len(os.fsencode(Path(folder).parent)) <= _LONGEST_BASE:
        return folder
    link = Path("/tmp", Path(folder).name)
    try:
        link.symlink_to(folder)
    except OSError:
        return folder
    return str(link)


def cache_folder(environ: Mapping[str, str]) -> Path:
    """Where things are kept from one run to the next."""
    if own := environ.get("MATRIXRUN_CACHE"):
        return Path(own).absolute()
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
def locked(path: Path, *, wait: bool) -> Iterator[bool]:
    """Yields whether the lock was had. It ends with its holder, however that ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            had = True
        except BlockingIOError:
            had = False
        yield had


def identity(path: Path) -> list[int] | None:
    """Tells a file from a later one of the same name."""
    try:
        found = path.stat()
    except OSError:
        return None
    return [found.st_ino, found.st_mtime_ns]
