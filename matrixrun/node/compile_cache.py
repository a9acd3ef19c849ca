"""Gives each attempt a compile cache of its own: seeded from the store, and saved there if it passes."""

import contextlib
import dataclasses
import functools
import os
import stat
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from matrixrun.core.attempt import Slowdown
from matrixrun.core.cell import digest
from matrixrun.core.secrets import find_secrets, is_plain_word
from matrixrun.node.code_version import UnknownCode, code_version
from matrixrun.node.compile_store import FORMAT, CompileStore, Entry, EntryId
from matrixrun.node.folders import cache_folder, remove_tree
from matrixrun.node.messages import Ended, Order, Setup

# A cache folder's path is padded to a multiple of this length. See `compile_store` for the reason.
_PATH_STEP = 96
_NOT_STORED = (".lock", ".tmp", ".log")
# Attempts that start together would otherwise each read all of the code.
_hashing = threading.Lock()


def open_store(environ: Mapping[str, str], max_bytes: int) -> CompileStore:
    return CompileStore(cache_folder(environ) / "compile-cache", max_bytes)


class AttemptCache:
    """The cache folder of one attempt. Call `seed` before the attempt starts, and `finish` after it."""

    def __init__(self, setup: Setup, order: Order, import_path: Sequence[str], platform: str) -> None:
        self._setup, self._order, self._import_path, self._platform = setup, order, import_path, platform
        self._store = open_store(setup.environ, setup.compile_cache_size)
        prefix = os.fsencode(f"{os.path.realpath(setup.work)}/{order.id}-cache")
        self.folder = Path(os.fsdecode(prefix + b"_" * (-len(prefix) % _PATH_STEP)))
        self._seeds: list[Entry] = []
        self._seeded_files: dict[str, tuple[int, int]] = {}
        self._problems: list[str] = []

    def seed(self) -> None:
        self.folder.mkdir()
        if self._order.compile_cache not in ("seeded", "shared") or not self._store.entries(self._kind):
            return
        try:
            for entry in self._store.select(self._entry_id()):
                self._extract(entry)
        except (OSError, ValueError, UnknownCode) as error:
            self._problems.append(f"nothing could be read from it: {_describe(error)}")
            self._seeds.clear()
            remove_tree(self.folder)
            self.folder.mkdir()
        self._seeded_files = _files_in(self.folder)

    def finish(self, ended: Ended) -> Ended:
        """Save what a passing attempt compiled, and return `ended` with what the cache did for it."""
        mode = self._order.compile_cache
        try:
            if ended.ending == "passed" and mode != "private":
                self._save(replace=mode == "rebuild")
            elif ended.ending in ("failed", "timeout") and mode == "shared":
                _delete(self._seeds)
        except (OSError, ValueError, UnknownCode) as error:
            self._problems.append(f"nothing could be saved to it: {_describe(error)}")
        finally:
            remove_tree(self.folder)
        slowdowns = [Slowdown(path="compile_cache", reason=problem) for problem in self._problems[:1]]
        return dataclasses.replace(ended, seeded=bool(self._seeds), slowdowns=(*ended.slowdowns, *slowdowns))

    def _extract(self, entry: Entry) -> None:
        try:
            with contextlib.suppress(FileNotFoundError):  # Another run has just evicted the entry.
                self._store.extract(entry, self.folder)
                self._seeds.append(entry)
        except ValueError:
            _delete([entry])
            raise

    def _save(self, *, replace: bool) -> None:
        if replace:
            # The cell failed with these entries and passed without them, so they would fail the next run too.
            _delete(self._store.select(self._entry_id()))
        files = _files_in(self.folder)
        new = [name for name in files if files[name] != self._seeded_files.get(name)]
        if not new:
            return
        # A CI keeps the store between jobs, so it must hold no secret.
        secrets = {**find_secrets(self._setup.environ), **find_secrets(self._order.config)}
        for name in new if secrets else ():
            content = (self.folder / name).read_bytes()
            if found := next((key for key, value in secrets.items() if _occurs(value, content)), None):
                raise ValueError(f"a compiled file holds the secret {found}")
        self._store.add(self._entry_id(), self.folder, new)

    @functools.cached_property
    def _kind(self) -> str:
        """The part of the platform that is cheap to compute, so that an empty store costs no walk."""
        return digest([FORMAT, len(os.fsencode(self.folder)), self._platform, self._order.compile_ids.kind])[
            :8
        ]

    def _entry_id(self) -> EntryId:
        with _hashing:
            code = code_version(self._import_path, self._setup.started)
        ids = self._order.compile_ids
        return EntryId(self._kind + code, ids.family, ids.config)


def _files_in(folder: Path) -> dict[str, tuple[int, int]]:
    """Return the size and time of modification of each file worth storing, by its relative name."""
    files = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names if not name.endswith(_NOT_STORED)):
            if stat.S_ISREG((status := path.lstat()).st_mode):
                files[str(path.relative_to(folder))] = (status.st_size, status.st_mtime_ns)
    return files


def _occurs(secret: str, content: bytes) -> bool:
    # A plain word such as "password" is in compiled code by chance.
    return not is_plain_word(secret) and os.fsencode(secret) in content


def _delete(entries: Sequence[Entry]) -> None:
    for entry in entries:
        entry.path.unlink(missing_ok=True)


def _describe(error: Exception) -> str:
    """Leaves out the file's name, which differs between attempts that fail for one reason."""
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)
