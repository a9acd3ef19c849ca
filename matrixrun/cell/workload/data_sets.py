"""Copies a Parquet file or a Hugging Face data set into a file of JSON Lines, which cells then read.

The runner makes the copy when it validates a workload. A cell therefore needs neither library in its own
environment, and all nodes get the same rows.
"""

import base64
import hashlib
import importlib
import json
import mimetypes
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from matrixrun.cell.mistakes import WorkloadError, require_keys
from matrixrun.core.cell import digest
from matrixrun.core.files import atomic_write, open_regular_file

FOLDER = ".matrixrun-data"

_OPTIONS = ("dataset", "name", "split", "revision", "data_dir", "data_files")
_BATCH_ROWS = 1000


def needs_copy(data: Any) -> bool:
    return data.lower().endswith(".parquet") if isinstance(data, str) else _is_data_set(data)


def describe(data: Any) -> str:
    return str(data["dataset"] if _is_data_set(data) else data)


def copy_path(key: str, data: Any, cwd: Path) -> Path:
    """Return where the copy is, from the working folder. A file that changes gets a new copy."""
    if _is_data_set(data):
        require_keys(key, "a data set", data, _OPTIONS)
        return Path(FOLDER, f"{digest(data)}.jsonl")
    try:
        with open_regular_file(cwd / Path(data).expanduser()) as file:
            return Path(FOLDER, f"{hashlib.sha256(file.read()).hexdigest()[:20]}.jsonl")
    except OSError as error:
        raise WorkloadError(key, f"cannot read {data}: {error.strerror}") from None


def find_copy(key: str, data: Any, cwd: Path, *, max_rows: int, refresh: bool) -> Path:
    """Return the copy's path, and make the copy if there is none. `refresh` reads a data set again."""
    path = copy_path(key, data, cwd)
    if not (cwd / path).exists() or (refresh and _is_data_set(data)):
        _write_copy(key, data, cwd, cwd / path, max_rows)
    return path


def _is_data_set(data: Any) -> bool:
    return isinstance(data, Mapping) and "dataset" in data


def _write_copy(key: str, data: Any, cwd: Path, target: Path, max_rows: int) -> None:
    library = _import(key, "datasets" if _is_data_set(data) else "pyarrow.parquet")
    try:
        if _is_data_set(data):
            tables = _load_data_set(library, key, data, cwd).with_format("arrow").iter(_BATCH_ROWS)
        else:
            tables = library.ParquetFile(cwd / Path(data).expanduser()).iter_batches(_BATCH_ROWS)
        target.parent.mkdir(exist_ok=True)
        (target.parent / ".gitignore").write_text("*\n")
        records: Iterable[dict[str, Any]] = (record for table in tables for record in table.to_pylist())
        with atomic_write(target) as file:
            for record in islice(records, max_rows):
                values = {name: _to_json(value) for name, value in record.items()}
                file.write(json.dumps(values, default=str).encode() + b"\n")
    except WorkloadError:
        raise
    except Exception as error:  # The libraries raise errors of many types for one bad input.
        raise WorkloadError(key, f"cannot read {describe(data)}: {type(error).__name__}: {error}") from None


def _import(key: str, name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise WorkloadError(key, f"{error}; this data needs pip install 'matrixrun[datasets]'") from None


def _load_data_set(datasets: ModuleType, key: str, data: Mapping[str, Any], cwd: Path) -> Any:
    # Otherwise each load is reported to a counter of downloads, even that of a local folder.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    options = {name: value for name, value in data.items() if name != "dataset"}
    name = str(data["dataset"])
    folder = cwd / Path(name).expanduser()
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        require_keys(key, "a saved data set", options, ("split",))
        loaded = datasets.load_from_disk(str(folder / options.get("split", "")))
    else:
        loaded = datasets.load_dataset(str(folder) if folder.is_dir() else name, **options)
    if not isinstance(loaded, Mapping):
        return loaded
    if len(loaded) > 1:
        raise WorkloadError(key, f"{name} has the splits {', '.join(loaded)}: set `split` to one of them")
    return next(iter(loaded.values()))


def _to_json(value: Any) -> Any:
    """Undo what Arrow does: it gives each mapping the keys of all others, and holds an image as bytes."""
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    if isinstance(value, bytes):
        return _to_json({"bytes": value})
    if not isinstance(value, dict):
        return value
    if "bytes" in value and value.keys() <= {"bytes", "path"}:
        if not isinstance(value["bytes"], bytes):
            return value.get("path")
        media_type = mimetypes.guess_type(value.get("path") or "")[0] or "image/png"
        return f"data:{media_type};base64,{base64.b64encode(value['bytes']).decode()}"
    return {name: _to_json(item) for name, item in value.items() if item is not None}
