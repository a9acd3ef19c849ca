"""Loads a workload's rows from the config, a file or a generator, and groups them into batches.

The cell and the runner's checks both load the rows from the config. The number of answers to expect
therefore does not depend on what a driver reports.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

from matrixrun.cell.mistakes import WorkloadError, require_keys, whole
from matrixrun.cell.workload import data_sets, few_shot
from matrixrun.cell.workload.few_shot import Examples
from matrixrun.cell.workload.generators import generate
from matrixrun.cell.workload.inputs import Batch, Row
from matrixrun.cell.workload.prompt_files import Entries, read_copy, read_entries
from matrixrun.cell.workload.row_parser import Parsed, RowParser
from matrixrun.core.config import CellConfig, WorkloadConfig

__all__ = ["POOLING", "TASKS", "Batch", "Row", "data_sources", "load_batches", "refresh_copy", "with_cwd"]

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


def data_sources(workload: WorkloadConfig) -> Iterator[tuple[str, Any]]:
    """Yield each value that says where rows come from, with its config key."""
    phases = [phase for phase in workload.phases or [{}] if isinstance(phase, Mapping)]
    if any("data" not in phase for phase in phases):
        yield "workload.data", workload.data
    yield from (("workload.phases", phase["data"]) for phase in phases if "data" in phase)
    if "data" in workload.few_shot:
        yield f"{few_shot.KEY}.data", workload.few_shot["data"]


def refresh_copy(key: str, data: Any, cwd: Path) -> None:
    """Read a data set again, since it may have changed since an earlier run."""
    data_sets.find_copy(key, data, cwd, max_rows=_MAX_ROWS + 1, refresh=True)


def load_batches(workload: WorkloadConfig) -> list[Batch]:
    """Return a batch for each repeat of each phase. Raise WorkloadError if the workload is invalid."""
    task = workload.task
    if task not in TASKS:
        raise WorkloadError("workload.task", f"there is no task named {task!r}", str(task), TASKS)
    if not isinstance(workload.phases, list):
        raise WorkloadError("workload.phases", "it must be a list")
    phases: list[Any] = workload.phases or [{}]
    batches, first_number = [], 1
    for index, phase in enumerate(phases, 1):
        require_keys("workload.phases", f"phase {index}", phase, _PHASE_KEYS)
        # An error names the config key that holds the value, which is the phase's if it overrides it.
        keys = {name: "workload.phases" if name in phase else f"workload.{name}" for name in _PHASE_KEYS}
        if (count := phase.get("rows", workload.rows)) is not None:
            count = whole(keys["rows"], "rows", count)
            _limit_rows(keys["rows"], first_number - 1 + count)
        data = phase.get("data", workload.data)
        examples = _load_examples(workload, keys["data"], data) if workload.few_shot else None
        rows, notes = _load_rows(workload, keys["data"], data, count, examples)
        if workload.checks.get("adapters", True):
            rows += _base_model_rows(rows)
        defaults = {} if task in POOLING else _DEFAULT_SAMPLING
        shared = {**defaults, **(examples.default_sampling() if examples else {}), **workload.sampling}
        sampling = _merge_sampling(keys["sampling"], shared, phase.get("sampling", {}))
        repeat = whole("workload.phases", "repeat", phase.get("repeat", 1))
        _limit_rows("workload.phases" if phase else "workload.data", first_number - 1 + repeat * len(rows))
        for _ in range(repeat):
            numbered = tuple(replace(row, number=number) for number, row in enumerate(rows, first_number))
            batches.append(Batch(task=task, phase=index, rows=numbered, sampling=sampling, notes=notes))
            first_number += len(rows)
    return batches


def _limit_rows(key: str, total: int) -> None:
    if total > _MAX_ROWS:
        raise WorkloadError(key, f"this makes {total:,} rows, and a cell may have {_MAX_ROWS:,}")


def _base_model_rows(rows: list[Row]) -> list[Row]:
    """Return the extra rows without an adapter that the check `adapters` compares the answers with."""
    copies = {
        row.asked: replace(row, adapter=None, expected=(), expected_calls=None, is_scored=False)
        for row in rows
        if row.adapter and row.turn == 1
    }
    if not copies:
        return []
    existing = {row.asked for row in rows if not row.adapter}
    return [row for asked, row in copies.items() if asked not in existing]


def _merge_sampling(key: str, shared: Mapping[str, Any], overrides: Any) -> dict[str, Any]:
    if not isinstance(overrides, Mapping):
        raise WorkloadError(key, f"sampling must be a mapping, not {overrides!r}")
    sampling = {**shared, **overrides}
    whole(key, "n", sampling.get("n", 1))
    return sampling


def _load_examples(workload: WorkloadConfig, key: str, data: Any) -> Examples:
    """Load the examples from their own data, or else from the start of `data`."""
    settings = workload.few_shot
    require_keys(few_shot.KEY, "it", settings, ("rows", "data"))
    count = whole(few_shot.KEY, "rows", settings.get("rows"))
    if "data" in settings:
        key, data = f"{few_shot.KEY}.data", settings["data"]
    parsed, _ = _parse(workload, key, data, count, needs_solutions=True)
    if len(parsed) < count:
        raise WorkloadError(f"{few_shot.KEY}.rows", f"it is {count}, and the data has only {len(parsed)}")
    return Examples(parsed, workload.task, workload.template)


def _load_rows(
    workload: WorkloadConfig, key: str, data: Any, count: int | None, examples: Examples | None
) -> tuple[list[Row], tuple[str, ...]]:
    """Return all rows of `data`, or else `count` of them, repeated if there are fewer; and the notes."""
    left_out = 0

    def keep(parsed: Parsed) -> bool:
        nonlocal left_out
        is_example = examples is not None and examples.include(parsed.rows[0])
        left_out += is_example
        return not is_example

    parsed, notes = _parse(workload, key, data, count, keep)
    if left_out:
        notes.append(f"rows that are also few-shot examples are left out: {left_out:,}")
    name = data_sets.describe(data) if _is_file(data) else key
    if not parsed:
        problem = f"{name} has no rows" if _is_file(data) else "there are no rows"
        raise WorkloadError(key, "; ".join([problem, *notes]))
    records = [tuple(map(examples.put_before, each.rows)) if examples else each.rows for each in parsed]
    rows = list(chain.from_iterable(islice(cycle(records), count or len(records))))
    return rows, tuple(f"In {name}, {note}." for note in notes)


def _parse(
    workload: WorkloadConfig,
    key: str,
    data: Any,
    count: int | None,
    keep: Callable[[Parsed], bool] = bool,
    *,
    needs_solutions: bool = False,
) -> tuple[list[Parsed], list[str]]:
    cwd = Path(workload.raw.get(_CWD, ""))
    parser = RowParser(key, workload, cwd, is_file=_is_file(data), needs_solutions=needs_solutions)
    entries = _load_entries(key, data, count, cwd, parser.named_columns)
    parsed = (parser.parse(place, entry) for place, entry in entries)
    kept = list(islice((each for each in parsed if each and keep(each)), count or _MAX_ROWS + 1))
    return kept, parser.finish()


def _is_file(data: Any) -> bool:
    return isinstance(data, str) or data_sets.needs_copy(data)


def _load_entries(key: str, data: Any, count: int | None, cwd: Path, named_columns: list[str]) -> Entries:
    if data_sets.needs_copy(data):
        copy = data_sets.find_copy(key, data, cwd, max_rows=_MAX_ROWS + 1, refresh=False)
        return read_copy(key, data_sets.describe(data), cwd / copy, named_columns)
    if isinstance(data, str):
        return read_entries(key, Path(data).expanduser(), cwd, named_columns)
    if data is None or isinstance(data, Mapping):
        data = generate(key, {"generator": "openings"} if data is None else data, count)
    if not isinstance(data, list):
        problem = "data must be a list of rows, a file, {dataset: NAME} or {generator: NAME}"
        raise WorkloadError(key, f"{problem}, not {data!r}")
    return ((f"row {number}", entry) for number, entry in enumerate(data, 1))
