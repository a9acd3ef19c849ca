"""Keeps secrets out of what an attempt leaves: its log, its stacks and the files in MATRIXRUN_OUT."""

import contextlib
import mmap
import os
import re
import shutil
import stat
from collections.abc import Mapping
from pathlib import Path

from matrixrun.cell import outputs
from matrixrun.core.secrets import placeholder, spellings

_BLOCK = 1 << 20
_JSON_TEXT = re.compile(rb'"(?:[^"\\]|\\.)*"?')


class Masker:
    """Masks secrets in a stream, also where one is split between two chunks.

    With `same_length`, a secret gives way to as many asterisks, which keeps a binary file's offsets.
    """

    def __init__(self, secrets: Mapping[str, str], *, same_length: bool = False) -> None:
        self._masks = {
            (spelt := os.fsencode(each)): b"*" * len(spelt) if same_length else os.fsencode(placeholder(name))
            for name, value in secrets.items()
            for each in spellings(value)
        }
        self._held = b""

    def occurs_in(self, data: mmap.mmap) -> bool:
        return any(data.find(secret) >= 0 for secret in self._masks)

    def whole(self, data: bytes) -> bytes:
        return self._masked(data, len(data))

    def feed(self, chunk: bytes) -> bytes:
        chunk = self._held + chunk
        return self._masked(chunk, min((_begins_at(each, chunk) for each in self._masks), default=len(chunk)))

    def rest(self) -> bytes:
        return self.whole(self._held)

    def _masked(self, chunk: bytes, cut: int) -> bytes:
        """Up to the cut, or to the end of a secret that lies across it. What follows is held."""
        parts, done = [], 0
        # One pass, so that a secret such as "password" is not found again in a mask.
        if present := sorted((each for each in self._masks if each in chunk), key=len, reverse=True):
            for found in re.finditer(b"|".join(map(re.escape, present)), chunk):
                if found.start() >= cut:
                    break
                parts += [chunk[done : found.start()], self._masks[found[0]]]
                done = found.end()
        self._held = chunk[max(cut, done) :]
        return b"".join([*parts, chunk[done:cut]])


def mask_files(folder: str, secrets: Mapping[str, str]) -> list[str]:
    """Returns a note for each file that was removed because it could not be masked. Follows no link."""
    notes = []
    for parent, _, names in os.walk(folder) if secrets and not Path(folder).is_symlink() else ():
        for path in (Path(parent, name) for name in names):
            try:
                _mask_file(path, secrets)
            except OSError as error:
                with contextlib.suppress(OSError):
                    path.unlink()
                    notes.append(f"{path.name} is not kept: it could not be masked ({error.strerror}).")
    return notes


def _mask_file(path: Path, secrets: Mapping[str, str]) -> None:
    found = path.lstat()
    if not (stat.S_ISREG(found.st_mode) and found.st_size):
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        masker = Masker(secrets, same_length=data.find(b"\0") >= 0)
        if not masker.occurs_in(data):
            return
        # Never in place: the file may be a hard link to one of the user's own.
        masked = path.with_name(f".masked-{os.urandom(4).hex()}")
        try:
            with masked.open("xb") as copy:
                if path.name == outputs.FILE:
                    # The checks read it next, and a password such as 123456 may be part of any number.
                    copy.writelines(_JSON_TEXT.sub(lambda text: masker.whole(text[0]), line) for line in file)
                else:
                    copy.writelines(masker.feed(data[at : at + _BLOCK]) for at in range(0, len(data), _BLOCK))
                    copy.write(masker.rest())
            shutil.copymode(path, masked)
            masked.replace(path)
        finally:
            masked.unlink(missing_ok=True)


def _begins_at(secret: bytes, chunk: bytes) -> int:
    """Where the end of the chunk could be the start of the secret."""
    at = max(len(chunk) - len(secret), -1)
    while (at := chunk.find(secret[:1], at + 1)) >= 0:
        if secret.startswith(chunk[at:]):
            return at
    return len(chunk)
