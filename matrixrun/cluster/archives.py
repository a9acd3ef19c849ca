"""Packs matrixrun's code and the user's files for nodes that share no file system with the runner."""

import io
import os
import subprocess
import zipfile
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

from matrixrun.cell.roles import cell_roles
from matrixrun.cell.workload import data_sets
from matrixrun.cell.workload.rows import data_sources
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.errors import ConfigError
from matrixrun.core.units import format_size
from matrixrun.node.project_archive import WORKING_FOLDER

MAX_BYTES = 512 * 2**20
_EXCLUDED_FOLDERS = {".git", "__pycache__", "node_modules", data_sets.FOLDER}


def pack_code() -> bytes:
    package = Path(__file__).parent.parent
    files = {f"matrixrun/{path.relative_to(package)}": path for path in package.rglob("*.py")}
    if (nvml := find_spec("pynvml")) and nvml.origin:
        files["pynvml.py"] = Path(nvml.origin)
    return _zip(files)


def pack_project(cells: Iterable[Cell], cwd: Path) -> tuple[bytes, dict[str, str]]:
    """Return an archive of the user's files, and the path inside it of each of `environment.paths`."""
    folders: set[str] = set()
    prompt_files: set[str] = set()
    copied: dict[str, tuple[str, object]] = {}
    for cell in cells:
        config = CellConfig(cell.config)
        for role in cell_roles(config):
            folders.update(role.config.environment.import_folders)
        for key, data in data_sources(config.workload):
            if data_sets.needs_copy(data):
                copied[repr(data)] = key, data
            elif isinstance(data, str):
                prompt_files.add(data)
    for key, data in copied.values():
        prompt_files.add(str(data_sets.copy_path(key, data, cwd)))
        # A cell finds the copy of a Parquet file by the file's hash.
        prompt_files.update([data] if isinstance(data, str) else [])
    files, path_map = {}, {}
    for number, text in enumerate(sorted(folders)):
        folder = Path(os.path.normpath(cwd / os.path.expanduser(text)))  # noqa: PTH111
        inside = folder.is_relative_to(cwd)
        path_map[text] = str(WORKING_FOLDER / folder.relative_to(cwd)) if inside else f"path-{number}"
        files.update({f"{path_map[text]}/{path.relative_to(folder)}": path for path in _list_files(folder)})
    # A prompt file is sent even if git ignores it, since the cell cannot run without it.
    for path in (Path(os.path.normpath(cwd / text)) for text in prompt_files):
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
    return _zip(files), path_map


def _list_files(folder: Path) -> Iterator[Path]:
    """Yield the files to send, without virtual environments, run folders and what git ignores."""
    ignored = _ignored_by_git(folder)
    for parent, subfolders, file_names in os.walk(folder):
        current = Path(parent)
        is_run_folder = "events.jsonl" in file_names and "cells" in subfolders
        if current != folder and ("pyvenv.cfg" in file_names or is_run_folder):
            subfolders.clear()
            continue
        subfolders[:] = [
            name for name in subfolders if name not in _EXCLUDED_FOLDERS and current / name not in ignored
        ]
        yield from (path for name in file_names if (path := current / name) not in ignored and path.is_file())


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
