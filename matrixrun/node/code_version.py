"""Hashes all the code that a cell can import, so that no kernel compiled before an edit is used after it.

Compilers check some of their inputs and not others. vLLM, for one, does not notice an edit to a custom
operator or to a function that a plugin has patched.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import stat
import threading
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from matrixrun.core.cell import digest

_SOURCE: tuple[str, ...] = (".py", ".pyx", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".cuh", ".jinja")
_CODE = (*_SOURCE, ".so")
# People edit these where pip installed them. For any other package, pip's list of hashes is enough.
_EDITED_IN_PLACE = re.compile(r"(vllm|flashinfer)[-_]", re.IGNORECASE)
_MAX_ENTRIES = 300_000

_lock = threading.Lock()
# By the arguments of `code_version`: when the latest walk of the files began, and its digest.
_latest: dict[tuple[tuple[str, ...], float], tuple[float, str]] = {}


class UnknownCode(Exception):
    """The code's version cannot be determined. The message says why."""


@dataclass(frozen=True)
class _Layout:
    """Where the code under one import path is."""

    records: str  # A digest of pip's lists of the installed files.
    installed: frozenset[str]  # The top-level names that those lists cover.
    editable_in_place: frozenset[str]
    checkouts: tuple[Path, ...]  # The source folders of editable installs.


def code_version(import_path: Sequence[str], since: float) -> str:
    """Return the digest. Raises UnknownCode if a file has changed after the Unix time `since`.

    A fork server may hold the code from before such a change, while a new interpreter gets that from after.
    """
    asked, key = time.monotonic(), (tuple(import_path), since)
    with _lock:
        # Attempts that start together share one walk. It began after they asked, so it misses no edit.
        if key not in _latest or _latest[key][0] <= asked:
            _latest[key] = (time.monotonic(), _hash_code(import_path, since))
        return _latest[key][1]


def _hash_code(import_path: Sequence[str], since: float) -> str:
    parts, walker = [], _Walker()
    for folder in map(Path, dict.fromkeys(import_path)):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            layout = _read_layout(folder, _list_distributions(folder))
            roots = [(folder / name, _SOURCE) for name in sorted(layout.editable_in_place)]
            roots += [(folder / name, _CODE) for name in sorted(set(os.listdir(folder)) - layout.installed)]  # noqa: PTH208
            roots += [(path, _CODE) for checkout in layout.checkouts for path in sorted(checkout.glob("*"))]
            parts.append(layout.records)
            for root, suffixes in roots:
                for path, status in walker.files(str(root), suffixes):
                    if status.st_mtime > since:
                        raise UnknownCode(f"{path} changed during the run")
                    name = path.removeprefix(str(root.parent))
                    parts.append(f"{name} {_file_digest(path, status.st_size, status.st_ctime_ns)}")
    return digest(parts)


def _list_distributions(folder: Path) -> tuple[tuple[str, int], ...]:
    return tuple(sorted((path.name, path.stat().st_mtime_ns) for path in folder.glob("*.dist-info")))


@functools.lru_cache(maxsize=64)
def _read_layout(folder: Path, distributions: tuple[tuple[str, int], ...]) -> _Layout:
    records, checkouts = hashlib.sha256(), []
    installed: set[str] = set()
    editable_in_place: set[str] = set()
    for name, _ in distributions:
        lines = _read_if_exists(folder / name / "RECORD").splitlines()
        # The other lines differ between two installs of one wheel.
        lines = sorted(line for line in lines if not re.match(r"\.\./|[^/]*\.dist-info/|.*\.pyc,", line))
        top_level = {re.split("[/,]", line, maxsplit=1)[0] for line in lines}
        installed |= top_level
        # matrixrun compiles nothing, and its own checkout holds tests that change often.
        if name.startswith("matrixrun-"):
            continue
        records.update("\n".join([name, *lines]).encode())
        if _EDITED_IN_PLACE.match(name) or "[vllm." in _read_if_exists(folder / name / "entry_points.txt"):
            editable_in_place |= top_level
        origin = json.loads(_read_if_exists(folder / name / "direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            checkouts.append(Path(urllib.parse.unquote(urllib.parse.urlsplit(origin["url"]).path)))
    return _Layout(records.hexdigest(), frozenset(installed), frozenset(editable_in_place), tuple(checkouts))


def _read_if_exists(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


class _Walker:
    """Finds the code files under several roots, and visits no folder twice."""

    def __init__(self) -> None:
        self._visited: set[str] = set()
        self._entries = 0

    def files(self, path: str, suffixes: tuple[str, ...]) -> Iterator[tuple[str, os.stat_result]]:
        name = path.rpartition("/")[2]
        with contextlib.suppress(OSError):  # A cell cannot import what cannot be read.
            if name.endswith(suffixes) and not name.startswith("."):
                status = os.stat(path)  # noqa: PTH116 (pathlib doubles the time of a walk)
                if stat.S_ISREG(status.st_mode):
                    yield path, status
            elif name.isidentifier() and name not in ("__pycache__", "node_modules"):
                for child in self._children(path):
                    yield from self.files(f"{path}/{child}", suffixes)

    def _children(self, path: str) -> list[str]:
        names = sorted(os.listdir(path))  # noqa: PTH208
        real = os.path.realpath(path)
        # An environment counts only where it is on the import path, and a run's folder holds no code.
        if real in self._visited or {"pyvenv.cfg", "conda-meta", "events.jsonl"}.intersection(names):
            return []
        self._visited.add(real)
        self._entries += len(names)
        if self._entries > _MAX_ENTRIES:
            problem = f"the importable folders hold more than {_MAX_ENTRIES:,} files"
            raise UnknownCode(f"{problem}, as in {path}: name fewer in environment.paths")
        return names


@functools.lru_cache(maxsize=_MAX_ENTRIES)
def _file_digest(path: str, size: int, changed_ns: int) -> str:
    """Hash a file's content, since a checkout changes its times. The other arguments only key the cache."""
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""
