"""Packs matrixrun's code and the user's files for nodes that share no file system with the runner."""

import io
import os
import subprocess
import zipfile
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

from matrixrun.core.cell import Cell
from matrixrun.core.errors import ConfigError
from matrixrun.core.units import format_size
from matrixrun.node.project_archive import WORKING_FOLDER

MAX_BYTES = 512 * 2**20
_NEVER_SENT = {".git", "__pycache__", "node_modules"}


def pack_code() -> bytes:
    package = Path(__file__).parent.parent
    files = {f"matrixrun/{path.relative_to(package)}": path for path in package.rglob("*.py")}
    if (nvml := find_spec("pynvml")) and nvml.origin:
        files["pynvml.py"] = Path(nvml.origin)
    return _zip(files)


def pack_project(cells: Iterable[Cell], cwd: Path) -> tuple[bytes, dict[str, str]]:
    """The archive, and where each of the cells' `environment.paths` is in it."""
    written: set[str] = set()
    data: set[str] = set()
    for cell in cells:
        paths, rows = cell.config["environment"]["paths"], cell.config["workload"]["data"]
        written.update(["."] if paths is None else paths)
        data.update([rows] if isinstance(rows, str) else [])
    files, places = {}, {}
    for number, text in enumerate(sorted(written)):
        folder = Path(os.path.normpath(cwd / os.path.expanduser(text)))  # noqa: PTH111
        inside = folder.is_relative_to(cwd)
        places[text] = str(WORKING_FOLDER / folder.relative_to(cwd)) if inside else f"path-{number}"
        files.update({f"{places[text]}/{path.relative_to(folder)}": path for path in _files_of(folder)})
    # Rows are sent even if git ignores them: the cell cannot run without.
    for path in (Path(os.path.normpath(cwd / text)) for text in data):
        if path.is_file() and path.is_relative_to(cwd):
            files[f"{WORKING_FOLDER}/{path.relative_to(cwd)}"] = path
    sizes = {path: path.stat().st_size for path in files.values()}
    if (total := sum(sizes.values())) > MAX_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        problem = (
            f"the files to send to the nodes take {format_size(total)}, "
            f"and the limit is {format_size(MAX_BYTES)}"
        )
        hint = f"name fewer folders, or have git ignore some; the largest file is {largest}"
        raise ConfigError("environment.paths", problem, hint)
    return _zip(files), places


def _files_of(folder: Path) -> Iterator[Path]:
    ignored = _ignored_by_git(folder)
    for parent, names, entries in os.walk(folder):
        here = Path(parent)
        if here != folder and ("pyvenv.cfg" in entries or ("events.jsonl" in entries and "cells" in names)):
            names.clear()
            continue
        names[:] = [name for name in names if name not in _NEVER_SENT and here / name not in ignored]
        yield from (path for name in entries if (path := here / name) not in ignored and path.is_file())


def _ignored_by_git(folder: Path) -> set[Path]:
    command = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    try:
        listing = subprocess.run(command, cwd=folder, capture_output=True, check=False).stdout
    except OSError:
        return set()
    return {folder / os.fsdecode(name) for name in listing.split(b"\0") if name}


def _zip(files: dict[str, Path]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(
        buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as archive:
        for name, path in files.items():
            try:
                archive.write(path, name)
            except (OSError, ValueError) as error:
                raise ConfigError("environment.paths", f"cannot send {path}: {error}") from error
    return buffer.getvalue()
