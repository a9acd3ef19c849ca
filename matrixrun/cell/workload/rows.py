"""Loads a workload's rows from the config, a file or a generator, and groups them into batches.

The cell and the runner's checks both load the rows from the config. The number of answers to expect
therefore does not depend on what a driver reports.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from matrixrun.cell.mistakes import WorkloadError, require_keys, texts_of, whole
from matrixrun.cell.workload.generators import generate
from matrixrun.cell.workload.inputs import URL_PREFIXES, Batch, Row
from matrixrun.cell.workload.prompt_files import ROW_KEYS, Entries, read_entries
from matrixrun.core.config import CellConfig, WorkloadConfig

__all__ = ["POOLING", "TASKS", "Batch", "Row", "load_batches", "with_cwd"]

POOLING = ("embed", "classify")  # The tasks that return a vector and generate no text.
TASKS = ("generate", "chat", *POOLING)
_MAX_ROWS = 1_000_000  # The runner holds all of a cell's rows in memory, to check its answers.
_DEFAULT_SAMPLING = {"temperature": 0.0, "max_tokens": 32}
_PHASE_KEYS = ("data", "rows", "sampling", "repeat")
_CWD = "cwd"  # The entry that `with_cwd` adds to a workload.


def with_cwd(config: CellConfig, cwd: Path) -> CellConfig:
    """Return a copy of the config for which `load_batches` finds relative paths from `cwd`.

    A cell's process runs in that folder, but the runner's may not. The folder is put into the config so that
    it also reaches the drivers that load rows in `validate`. The copy must not be stored or sent to a node.
    """
    return CellConfig({**config.raw, "workload": {**config.workload.raw, _CWD: str(cwd)}})


def load_batches(workload: WorkloadConfig) -> list[Batch]:
    """Return a batch for each repeat of each phase. Raise WorkloadError if the workload is invalid."""
    task, cwd = workload.task, Path(workload.raw.get(_CWD, ""))
    if task not in TASKS:
        raise WorkloadError("workload.task", f"there is no task named {task!r}", str(task), TASKS)
    if not isinstance(workload.phases, list):
        raise WorkloadError("workload.phases", "it must be a list")
    shared_sampling = {**({} if task in POOLING else _DEFAULT_SAMPLING), **workload.sampling}
    phases: list[Any] = workload.phases or [{}]
    batches, first_number = [], 1
    for index, phase in enumerate(phases, 1):
        require_keys("workload.phases", f"phase {index}", phase, _PHASE_KEYS)
        # An error names the config key that holds the value, which is the phase's if it overrides it.
        keys = {name: "workload.phases" if name in phase else f"workload.{name}" for name in _PHASE_KEYS}
        if (count := phase.get("rows", workload.rows)) is not None:
            count = whole(keys["rows"], "rows", count)
            _limit_rows(keys["rows"], first_number - 1 + count)
        rows = _load_rows(keys["data"], phase.get("data", workload.data), count, task, cwd)
        if workload.checks.get("adapters", True):
            rows += _base_model_rows(rows)
        sampling = _merge_sampling(keys["sampling"], shared_sampling, phase.get("sampling", {}))
        repeat = whole("workload.phases", "repeat", phase.get("repeat", 1))
        _limit_rows("workload.phases" if phase else "workload.data", first_number - 1 + repeat * len(rows))
        for _ in range(repeat):
            numbered = tuple(replace(row, number=number) for number, row in enumerate(rows, first_number))
            batches.append(Batch(task=task, phase=index, rows=numbered, sampling=sampling))
            first_number += len(rows)
    return batches


def _limit_rows(key: str, total: int) -> None:
    if total > _MAX_ROWS:
        raise WorkloadError(key, f"this makes {total:,} rows, and a cell may have {_MAX_ROWS:,}")


def _base_model_rows(rows: list[Row]) -> list[Row]:
    """Return the extra rows without an adapter that the check `adapters` compares the answers with."""
    copies = {
        row.asked: replace(row, adapter=None, expected=(), is_scored=False) for row in rows if row.adapter
    }
    if not copies:
        return []
    existing = {row.asked for row in rows if not row.adapter}
    return [row for asked, row in copies.items() if asked not in existing]


def _merge_sampling(key: str, shared: Mapping[str, Any], overrides: Any) -> dict[str, Any]:
    if not isinstance(overrides, Mapping):
        raise WorkloadError(key, f"sampling must be a mapping, not {overrides!r}")
    sampling = {**shared, **overrides}
    if sampling.get("n", 1) != 1:
        raise WorkloadError(key, "a row has one answer, so n must be 1: raise workload.rows instead")
    return sampling


def _load_rows(key: str, data: Any, count: int | None, task: str, cwd: Path) -> list[Row]:
    """Return all rows of `data`, or else `count` rows, repeating them if there are fewer."""
    entries = islice(_load_entries(key, data, count, cwd), count or _MAX_ROWS + 1)
    rows = [_parse_row(key, place, entry, task, cwd) for place, entry in entries]
    if not rows:
        raise WorkloadError(key, f"{data} has no rows" if isinstance(data, str) else "there are no rows")
    return list(islice(cycle(rows), count or len(rows)))


def _load_entries(key: str, data: Any, count: int | None, cwd: Path) -> Entries:
    if isinstance(data, str):
        return read_entries(key, Path(data).expanduser(), cwd)
    if data is None or isinstance(data, Mapping):
        data = generate(key, {"generator": "openings"} if data is None else data, count)
    if not isinstance(data, list):
        raise WorkloadError(key, f"data must be a list of rows, a file or {{generator: NAME}}, not {data!r}")
    return ((f"row {number}", entry) for number, entry in enumerate(data, 1))


def _parse_row(key: str, place: str, entry: Any, task: str, cwd: Path) -> Row:
    entry = {"prompt": entry} if isinstance(entry, str) else entry
    require_keys(key, place, entry, ROW_KEYS)
    prompt, messages = entry.get("prompt"), entry.get("messages") or []
    images = texts_of(key, f"{place}: images", entry.get("images"))
    expected = texts_of(key, f"{place}: expected", entry.get("expected"))
    if not isinstance(messages, list) or not all(
        isinstance(item, dict) and "role" in item for item in messages
    ):
        raise WorkloadError(key, f"{place}: messages must be a list of {{role, content}}")
    tokens, adapter = entry.get("tokens"), entry.get("adapter")
    if adapter is not None and not (isinstance(adapter, str) and adapter.strip()):
        raise WorkloadError(
            key, f"{place}: adapter must be a folder, a repository or random, not {adapter!r}"
        )
    if tokens is not None:
        if not (
            isinstance(tokens, list) and tokens and all(type(token) is int and token >= 0 for token in tokens)
        ):
            raise WorkloadError(key, f"{place}: tokens must be a list of token ids")
        if task == "chat" or prompt or messages or images:
            raise WorkloadError(
                key, f"{place} has tokens, so it cannot be a chat or have a prompt, messages or images"
            )
        return Row(tokens=tuple(tokens), adapter=adapter, expected=expected)
    has_only_messages = messages and prompt is None and not images
    if not has_only_messages and not (isinstance(prompt, str) and prompt):
        raise WorkloadError(key, f"{place} needs a prompt, as text")
    if task != "chat" and (messages or images):
        raise WorkloadError(key, f"{place} has messages or images, which need workload.task=chat")
    for image in images:
        if not image.startswith(URL_PREFIXES) and not (cwd / Path(image).expanduser()).is_file():
            raise WorkloadError(key, f"{place}: there is no image file {image}")
    return Row(prompt=prompt, messages=messages, images=images, adapter=adapter, expected=expected)
