"""Masks secrets in the files that an attempt leaves in MATRIXRUN_OUT."""

import contextlib
import mmap
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path

from matrixrun.cell import outputs
from matrixrun.core.files import atomic_write
from matrixrun.core.masking import Masker

_BLOCK_BYTES = 1 << 20
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"?')


def mask_files(folder: str, secrets: Mapping[str, str]) -> list[str]:
    """Mask the regular files under a folder. Delete any that cannot be masked, and return a note on it."""
    if not secrets or Path(folder).is_symlink():
        return []
    masker, notes = Masker(secrets), []
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            try:
                _mask_file(path, masker)
            except OSError as error:
                with contextlib.suppress(OSError):
                    path.unlink()
                    notes.append(f"{path.name} is not kept: it could not be masked ({error.strerror}).")
    return notes


def _mask_file(path: Path, masker: Masker) -> None:
    status = path.lstat()
    if not (stat.S_ISREG(status.st_mode) and status.st_size):
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if all(data.find(os.fsencode(spelling)) < 0 for spelling in masker):
            return
        # The file is replaced and not edited, because it may be a hard link to one of the user's own.
        with atomic_write(path) as copy:
            os.fchmod(copy.fileno(), stat.S_IMODE(status.st_mode))
            if path.name == outputs.FILE:
                # The checks parse this file next, and a password such as 123456 may be part of any number.
                for line in map(os.fsdecode, file):
                    copy.write(os.fsencode(_JSON_STRING.sub(lambda match: masker.mask_text(match[0]), line)))
            else:
                stream = masker.stream(same_length=data.find(b"\0") >= 0)
                for offset in range(0, len(data), _BLOCK_BYTES):
                    copy.write(stream.feed(data[offset : offset + _BLOCK_BYTES]))
                copy.write(stream.flush())
