"""Gives each attempt a compile cache of its own: seeded from the store, and saved there if it passes."""

import contextlib
import dataclasses
import functools
import logging
import os
import re
import shutil
import stat
import threading
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from matrixrun.core.attempt import Slowdown
from matrixrun.core.cell import digest
from matrixrun.core.secrets import find_secrets, is_plain_word
from matrixrun.node.cache_paths import interchangeable_path
from matrixrun.node.code_version import UnknownCode, code_version
from matrixrun.node.compile_store import FORMAT, Checksum, CompileStore, Entry, EntryId
from matrixrun.node.folders import cache_folder, remove_tree
from matrixrun.node.messages import NodeSetup, TaskRequest, TaskResult

logger = logging.getLogger(__name__)

_TRITON_KERNEL = re.compile(r"triton/[^/]+/__grp__[^/]*\.json")
_NOT_STORED = (".lock", ".tmp", ".log")

# Threads that seed at once share the GIL and all finish late. Their engines would then queue to start CUDA.
_seeding = threading.Lock()


def open_store(environ: Mapping[str, str], max_bytes: int) -> CompileStore:
    return CompileStore(cache_folder(environ) / "compile-cache", max_bytes)


class AttemptCache:
    """The cache folder of one attempt. Call `seed` before the attempt starts, and `finish` after it."""

    def __init__(
        self,
        setup: NodeSetup,
        store: CompileStore,
        request: TaskRequest,
        import_path: Sequence[str],
        platform: str,
    ) -> None:
        self._setup, self._request, self._import_path, self._platform = setup, request, import_path, platform
        self._store = store
        self.folder = interchangeable_path(f"{os.path.realpath(setup.work)}/{request.id}-cache")
        self._lock = threading.Lock()
        self._entries: list[Entry] = []  # What the store had for this attempt when it began.
        self._copied: dict[str, tuple[int, int]] = {}  # The files that the attempt did not compile itself.
        self._checksums: dict[str, Checksum] = {}  # Those of the files that came from the store.
        self._accepts_kernels = False  # From attempts that pass meanwhile.
        self._problems: list[str] = []

    @property
    def seeded(self) -> bool:
        return bool(self._copied)

    def seed(self) -> None:
        self.folder.mkdir()
        mode = self._request.compile_cache
        try:
            if mode != "private" and self._store.entries(self._kind):
                self._entries = self._store.select(self._find_entry_id())
            if self._entries and mode != "rebuild":
                with _seeding:
                    for entry in self._entries:
                        self._extract(entry)
        except (OSError, ValueError, UnknownCode) as error:
            self._problems.append(f"nothing could be read from it: {_describe_error(error)}")
            remove_tree(self.folder)
            self.folder.mkdir()
            self._checksums = {}
        self._copied = _list_files(self.folder) if self._entries else {}
        if self._copied:
            logger.debug("Seeded task %d with %d compiled files", self._request.id, len(self._copied))
        self._accepts_kernels = mode in ("seeded", "shared") and not self._problems

    def finish(self, result: TaskResult, running: Sequence["AttemptCache"]) -> TaskResult:
        """Save what a passing attempt compiled, and return `result` with what the cache did for it."""
        with self._lock:
            self._accepts_kernels = False
        mode = self._request.compile_cache
        try:
            if result.ending == "passed" and mode != "private":
                self._save(running)
            elif result.ending in ("failed", "timeout") and mode == "shared":
                self._store.delete(self._entries)
        except (OSError, ValueError, UnknownCode) as error:
            self._problems.append(f"nothing could be saved to it: {_describe_error(error)}")
        finally:
            remove_tree(self.folder)
        slowdowns = [Slowdown(path="compile_cache", reason=problem) for problem in self._problems[:1]]
        return dataclasses.replace(result, seeded=self.seeded, slowdowns=(*result.slowdowns, *slowdowns))

    def _extract(self, entry: Entry) -> None:
        try:
            with contextlib.suppress(FileNotFoundError):  # Another run has just evicted the entry.
                self._checksums |= self._store.extract(entry, self.folder, skip=self._checksums)
        except ValueError:
            self._store.delete([entry])
            raise

    def _save(self, running: Sequence["AttemptCache"]) -> None:
        if self._request.compile_cache == "rebuild":
            # The cell failed with these entries and passed without them, so they would fail the next run too.
            self._store.delete(self._entries)
        if not (new := self._find_new_files()):
            return
        # A CI keeps the store between jobs, so it must hold no secret.
        secrets = {**find_secrets(self._setup.environ), **find_secrets(self._request.config)}
        for name in new if secrets else ():
            content = (self.folder / name).read_bytes()
            if found := next(
                (key for key, value in secrets.items() if _contains_secret(value, content)), None
            ):
                raise ValueError(f"a compiled file holds the secret {found}")
        if self._store.add(self._find_entry_id(), self.folder, new, self._entries):
            logger.debug("Saved %d compiled files of task %d", len(new), self._request.id)
            kernels = [str(Path(name).parent) for name in new if _TRITON_KERNEL.fullmatch(name)]
            for other in running if kernels else ():
                if (other._kind, other._import_path) == (self._kind, self._import_path):
                    other._receive_kernels(self.folder, kernels)

    def _find_new_files(self) -> list[str]:
        """Return the files that the attempt wrote, or none if it only wrote again what the store gave it.

        Inductor unpacks its artifacts at every load, into files that it names by their content. That content
        has the attempt's path in it, so each attempt would add another copy to the entry, without end.
        """
        stored = {(name.rpartition("/")[0], checksum) for name, checksum in self._checksums.items()}
        written, has_changes = [], False
        for name, status in _list_files(self.folder).items():
            if status == self._copied.get(name):
                continue
            content = (self.folder / name).read_bytes()
            checksum = (len(content), zlib.crc32(content))
            is_copy = name not in self._checksums and (name.rpartition("/")[0], checksum) in stored
            if is_copy and bytes(self.folder) in content:
                continue
            # A file with only a new time is stored beside the changed ones, because ninja compares the times.
            written.append(name)
            has_changes |= checksum != self._checksums.get(name)
        return written if has_changes else []

    def _receive_kernels(self, source: Path, kernels: Sequence[str]) -> None:
        """Copy the folders of Triton kernels from an attempt that has just passed into this running one.

        An engine that compiles its graph needs the same kernels as an eager one, and needs them later. Only
        Triton's cache can take files while it is in use, since each kernel is a folder that appears at once.
        """
        staging = self.folder / "incoming.tmp"
        with self._lock:
            for kernel in kernels if self._accepts_kernels else ():
                # The rename fails if the attempt has begun to compile this kernel itself.
                with contextlib.suppress(OSError):
                    shutil.copytree(source / kernel, staging)
                    for index in staging.glob("__grp__*.json"):
                        index.write_bytes(index.read_bytes().replace(bytes(source), bytes(self.folder)))
                    files = {f"{kernel}/{name}": status for name, status in _list_files(staging).items()}
                    (self.folder / kernel).parent.mkdir(exist_ok=True)
                    staging.rename(self.folder / kernel)
                    self._copied |= files
                remove_tree(staging)

    @functools.cached_property
    def _kind(self) -> str:
        """The part of the platform that is cheap to compute, so that an empty store costs no walk."""
        parts = [FORMAT, len(os.fsencode(self.folder)), self._platform, self._request.compile_ids.kind]
        return digest(parts)[:8]

    def _find_entry_id(self) -> EntryId:
        code = code_version(self._import_path, self._setup.started)
        ids = self._request.compile_ids
        return EntryId(self._kind + code, ids.family, ids.config)


def _list_files(folder: Path) -> dict[str, tuple[int, int]]:
    """Return the size and time of modification of each file worth storing, by its relative name."""
    files = {}
    for parent, _, names in os.walk(folder):
        # pathlib would take most of the time.
        for path in (f"{parent}/{name}" for name in names if not name.endswith(_NOT_STORED)):
            if stat.S_ISREG((status := os.lstat(path)).st_mode):
                files[path.removeprefix(f"{folder}/")] = (status.st_size, status.st_mtime_ns)
    return files


def _contains_secret(secret: str, content: bytes) -> bool:
    # A plain word such as "password" is in compiled code by chance.
    return not is_plain_word(secret) and os.fsencode(secret) in content


def _describe_error(error: Exception) -> str:
    """Describe the error without the file's name, which differs between attempts that fail for one reason."""
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)
