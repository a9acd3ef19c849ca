"""Reads of regular files, atomic writes and file locks."""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def open_regular_file(path: Path, flags: int = os.O_RDONLY) -> BinaryIO:
    """Open a file to read it. Raise OSError for a device or a FIFO, which may block or have no end."""
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    if not stat.S_ISREG(mode := os.fstat(descriptor).st_mode):
        os.close(descriptor)
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        raise OSError(errno.EINVAL, "Not a regular file")
    return os.fdopen(descriptor, "rb")


@contextlib.contextmanager
def atomic_write(path: Path, *, sole_writer: bool = False) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block succeeds.

    With `sole_writer` the temporary name is fixed, so the next write removes what a killed one left.
    """
    temporary = path.with_name(f".{path.name if sole_writer else os.urandom(8).hex()}.part")
    try:
        with temporary.open("wb" if sole_writer else "xb") as file:
            yield file
        temporary.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def try_lock(descriptor: int) -> bool:
    """Take an exclusive lock without waiting. Return False if another open file holds it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some network file systems have no locks, and matrixrun must still work on them.
    return True
