"""Masks secrets in the files that an attempt leaves in MATRIXRUN_OUT."""

import contextlib
import errno
import mmap
import os
import re
import shutil
import stat
from collections.abc import Mapping
from pathlib import Path

from matrixrun.cell import outputs, score_file
from matrixrun.core.files import atomic_write
from matrixrun.core.masking import Masker
from matrixrun.node.folders import make_accessible

_BLOCK_BYTES = 1 << 20
_MAX_LINKED_BYTES = 1 << 30
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"?')


def mask_files(folder: str, secrets: Mapping[str, str]) -> list[str]:
    """Mask the files under a folder. Delete any that cannot be masked, and return a note on it."""
    if not secrets:
        return []
    make_accessible(Path(folder).parent)
    if Path(folder).is_symlink():
        Path(folder).unlink()
        return ["MATRIXRUN_OUT is not kept: it was replaced with a link, whose target cannot be masked."]
    masker, notes, root = Masker(secrets), [], os.path.realpath(folder)
    for parent, folders, names in os.walk(folder, topdown=False):
        for path in (Path(parent, name) for name in (*names, *folders)):
            try:
                if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(root):
                    _replace_link(path)
                _mask_file(path, masker)
                if (masked_name := masker.mask_text(path.name)) != path.name:
                    path.rename(path.with_name(masked_name))
            except OSError as error:
                with contextlib.suppress(OSError):
                    path.unlink()
                    notes.append(f"{path.name} is not kept: it could not be masked ({error.strerror}).")
    return notes


def _replace_link(path: Path) -> None:
    """Replace a link with a copy of its target, since whatever sends or archives the folder may follow it."""
    if not path.is_file() or path.stat().st_size > _MAX_LINKED_BYTES:
        raise OSError(errno.EINVAL, "it links to something other than a file of at most 1 GiB")
    with path.open("rb") as target:
        path.unlink()
        with path.open("xb") as copy:
            shutil.copyfileobj(target, copy)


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
            if path.name in (outputs.FILE, score_file.FILE):
                # The checks parse this file next, and a password such as 123456 may be part of any number.
                for line in map(os.fsdecode, file):
                    copy.write(os.fsencode(_JSON_STRING.sub(lambda match: masker.mask_text(match[0]), line)))
            else:
                stream = masker.stream(same_length=data.find(b"\0") >= 0)
                for offset in range(0, len(data), _BLOCK_BYTES):
                    copy.write(stream.feed(data[offset : offset + _BLOCK_BYTES]))
                copy.write(stream.flush())
