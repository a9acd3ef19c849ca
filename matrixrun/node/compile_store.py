"""Stores what passing attempts have compiled, and copies it into the cache folders of later attempts.

An entry is one zip file, which is written under another name and then renamed. A reader therefore needs no
lock, and keeps a whole entry even if another run replaces or evicts it meanwhile.

Absolute paths in the files are replaced byte for byte, which `cache_paths` makes safe.
"""

import contextlib
import json
import os
import zipfile
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from matrixrun.node.folders import locked

FORMAT = 1
# An attempt also gets other cells' entries, for the kernels that cells have in common, up to this size.
_MAX_RELATED_BYTES = 128 * 2**20

# A file's size and CRC-32, neither of which changes when the paths in it are replaced.
Checksum = tuple[int, int]


@dataclass(frozen=True)
class EntryId:
    """Three digests, from the most general to the most specific. They make up the entry's file name."""

    platform: str  # The code and the hardware. No file is ever shared between two platforms.
    family: str  # The model, or the suite of a cell without one.
    config: str

    @property
    def file_name(self) -> str:
        return f"{self.platform}-{self.family}-{self.config}.zip"


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    last_used: float = field(compare=False)
    inode: int  # The inode distinguishes an entry from a later one of the same name.


class CompileStore:
    """A folder of entries with a size limit. Several runs may use it at once."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder, self.max_bytes = folder, max_bytes

    def entries(self, prefix: str = "") -> list[Entry]:
        """Return all entries, or those whose names start so, the most recently used first."""
        entries = []
        for path in self.folder.glob(f"{prefix}*.zip"):
            with contextlib.suppress(FileNotFoundError):  # Another run has evicted it.
                status = path.stat()
                entries.append(Entry(path, status.st_size, status.st_mtime, status.st_ino))
        return sorted(entries, key=lambda entry: -entry.last_used)

    def select(self, wanted: EntryId) -> list[Entry]:
        """Return the entries to seed an attempt with: its own, then its family's, then any others."""
        family = f"{wanted.platform}-{wanted.family}-"
        exact, related, bytes_left = [], [], _MAX_RELATED_BYTES
        for entry in sorted(
            self.entries(wanted.platform), key=lambda entry: not entry.path.name.startswith(family)
        ):
            if entry.path.name == wanted.file_name:
                exact.append(entry)
            elif entry.size <= bytes_left:
                related.append(entry)
                bytes_left -= entry.size
        return exact + related

    def extract(self, entry: Entry, target: Path, skip: Container[str] = ()) -> dict[str, Checksum]:
        """Copy the entry's files into the folder, except those in `skip`. Return their checksums by name.

        Raises ValueError for a damaged entry, and FileNotFoundError for one that has been evicted.
        """
        checksums = {}
        with entry.path.open("rb") as file:
            for member, content in _read_archive(file, target, skip):
                _write_file(target / member.filename, member, content)
                checksums[member.filename] = (member.file_size, member.CRC)
        with contextlib.suppress(OSError):  # A store that cannot be written can still be read.
            os.utime(entry.path)
        return checksums

    def add(self, entry_id: EntryId, source: Path, names: Iterable[str], known: Collection[Entry]) -> bool:
        """Add these files of an attempt's folder to an entry, and evict others to make room.

        `known` are the entries from when the attempt began. If this entry has changed since, an attempt with
        the same config has compiled the same code meanwhile. Then nothing is added, and the result is false.
        """
        path, temporary = self.folder / entry_id.file_name, self.folder / "partial"
        with locked(self.folder / "lock"):
            if any(entry not in known for entry in self.entries(path.stem)):
                return False
            try:
                _write_archive(temporary, source, set(names), earlier=path)
                if temporary.stat().st_size > self.max_bytes:
                    raise ValueError("what it compiled is larger than compile_cache_size")
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)
            self.evict()
        return True

    def delete(self, entries: Collection[Entry]) -> None:
        """Delete these entries, but not later ones that have replaced them."""
        for entry in self.entries():
            if entry in entries:
                entry.path.unlink(missing_ok=True)

    def evict(self) -> None:
        """Delete the least recently used entries until the rest fit the size limit."""
        total = 0
        for entry in self.entries():
            total += entry.size
            if total > self.max_bytes:
                entry.path.unlink(missing_ok=True)


def _write_file(path: Path, member: zipfile.ZipInfo, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(member.external_attr >> 16 & 0o777 | 0o600)
    # ninja and Python's bytecode cache judge a file by its time of modification.
    os.utime(path, ns=(int(member.comment), int(member.comment)))


def _write_archive(path: Path, source: Path, names: set[str], earlier: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = json.dumps({"format": FORMAT, "root": str(source)}).encode()
        for name in sorted(names):
            member = zipfile.ZipInfo.from_file(source / name, name, strict_timestamps=False)
            member.comment = b"%d" % (source / name).stat().st_mtime_ns
            archive.writestr(member, (source / name).read_bytes())
        with contextlib.suppress(FileNotFoundError), earlier.open("rb") as file:
            for member, content in _read_archive(file, source, skip=names):
                archive.writestr(member, content)


def _read_archive(
    file: IO[bytes], root: Path, skip: Container[str]
) -> Iterator[tuple[zipfile.ZipInfo, bytes]]:
    """Yield each file of an entry, with the absolute paths in it changed to lie under `root`."""
    try:
        with zipfile.ZipFile(file) as archive:
            header = json.loads(archive.comment)
            old, new = os.fsencode(header["root"]), os.fsencode(root)
            if header["format"] != FORMAT or len(old) != len(new):
                raise ValueError("it has another format")
            for member in archive.infolist():
                if member.filename.startswith("/") or ".." in member.filename.split("/"):
                    raise ValueError(f"{member.filename} lies outside the cache")
                if member.filename not in skip:
                    yield member, archive.read(member).replace(old, new)
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{file.name} was damaged: {error}") from error
