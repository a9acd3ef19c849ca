"""Merges the folders of a run's shards into one run's folder."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from matrixrun.config.overrides import override_key
from matrixrun.core import events
from matrixrun.core.errors import ConfigError, RunError
from matrixrun.core.settings import Settings
from matrixrun.report.writer import write_reports
from matrixrun.results.run import Run
from matrixrun.storage.journal import Journal, read_run
from matrixrun.storage.run_folder import create_folder, open_folder

_RUN_KEYS = {field.name for field in dataclasses.fields(Settings)}
# The keys of a run that change which cells there are, or their verdicts.
_MATCHING_KEYS = ("device", "coverage", "unfit", "leaks", "repeat")


@dataclass(frozen=True)
class _Shard:
    path: str
    folder: Path
    run: Run
    events: list[events.Event]

    @property
    def position(self) -> tuple[int, int]:
        """The shard's number and the number of shards, or (0, 0) for a run that is not sharded."""
        number, _, count = (self.run.started.settings.shard or "0/0").partition("/")
        return int(number), int(count)


def merge_shards(paths: Sequence[str], into: str | None) -> tuple[Run, Path]:
    """Write the merged run and its reports. Raises ConfigError if the shards are from different runs."""
    real_paths = [os.path.realpath(path) for path in paths]
    for path, real_path in zip(paths, real_paths, strict=True):
        if real_paths.count(real_path) > 1:
            raise ConfigError(path, "this folder is given twice", "give each shard once")
    with contextlib.ExitStack() as stack:
        shards = sorted(
            (_read_shard(path, stack.enter_context(open_folder(path))) for path in paths),
            key=lambda shard: shard.position,
        )
        _require_same_run(shards)
        if any(Path(os.path.realpath(into or "reports")).is_relative_to(shard.folder) for shard in shards):
            raise ConfigError(
                f"--into {into or 'reports'}", "this is inside a shard's folder", "name a new folder"
            )
        folder = stack.enter_context(create_folder(into, Path.cwd(), "--into "))
        run = Run(started := _merged_start(shards))
        with Journal(folder) as journal:
            for event in (started, *_later_events(shards, started.time)):
                run.on_event(event)
                journal(event)
        for shard in shards:
            _copy_files(shard.folder, folder)
        write_reports(run, folder)
    return run, folder


def _read_shard(path: str, folder: Path) -> _Shard:
    stored_events: list[events.Event] = []
    return _Shard(path, folder, read_run(folder, stored_events.append), stored_events)


def _require_same_run(shards: list[_Shard]) -> None:
    first = shards[0]
    numbers: dict[int, str] = {}
    cells: dict[str, str] = {}
    for shard in shards:
        for (what, ours), theirs in zip(_identity(shard).items(), _identity(first).values(), strict=True):
            if ours != theirs:
                problem = (
                    f"this shard is not from the same run as {first.path}: its {what} is {ours}, not {theirs}"
                )
                raise ConfigError(shard.path, problem, "merge only the shards of one command")
        number, count = shard.position
        if count and (other := numbers.setdefault(number, shard.path)) != shard.path:
            raise ConfigError(
                shard.path, f"this is shard {number}/{count}, and so is {other}", "give each shard once"
            )
        for key in shard.run.records:
            if (other := cells.setdefault(key, shard.path)) != shard.path:
                raise ConfigError(shard.path, f"the cell {key} is also in {other}", "give each shard once")


def _identity(shard: _Shard) -> dict[str, object]:
    """Return what all shards of one run have in common, by its name in an error message."""
    started = shard.run.started
    overrides = [argument for argument in started.arguments if not argument.startswith("-")]
    cell_overrides = [text for text in overrides if override_key(text).partition(".")[0] not in _RUN_KEYS]
    return {
        "number of shards": shard.position[1] or "unset",
        "command": " ".join(["matrixrun", *sorted(cell_overrides)]),
        **{key: getattr(started.settings, key) for key in _MATCHING_KEYS},
    }


def _merged_start(shards: list[_Shard]) -> events.RunStarted:
    starts = [shard.run.started for shard in shards]
    first = starts[0]
    return dataclasses.replace(
        first,
        time=min(start.time for start in starts),
        arguments=tuple(argument for argument in first.arguments if override_key(argument) != "shard"),
        settings=dataclasses.replace(first.settings, shard=None),
        suites=tuple({suite.name: suite for start in starts for suite in start.suites}.values()),
        nodes=tuple({node.name: node for start in starts for node in start.nodes}.values()),
        cells=sum(start.cells for start in starts),
        left_out=max(first.left_out - sum(start.cells for start in starts[1:]), 0),
        makespan=max(start.makespan for start in starts),
        secrets=tuple(dict.fromkeys(name for start in starts for name in start.secrets)),
    )


def _later_events(shards: list[_Shard], start: float) -> Iterator[events.Event]:
    for shard in shards:
        offset = shard.run.started.time - start
        for record in shard.run.records.values():
            slot = record.slot and dataclasses.replace(
                record.slot, start=record.slot.start + offset, end=record.slot.end + offset
            )
            yield events.CellPlanned(cell=record.cell, slot=slot)
    rewritten = events.RunStarted | events.CellPlanned | events.RunResumed | events.RunEnded
    yield from (event for shard in shards for event in shard.events if not isinstance(event, rewritten))
    yield from _merged_end(shards)


def _merged_end(shards: list[_Shard]) -> Iterator[events.RunEnded]:
    """Yield the last event, or nothing if a shard was killed, since the merged run is then incomplete too."""
    count = shards[0].position[1]
    ends = [shard.run.ended for shard in shards if shard.run.ended]
    time = max((end.time for end in ends), default=max(shard.run.last_start for shard in shards))
    if missing := sorted(set(range(1, count + 1)) - {shard.position[0] for shard in shards}):
        detail = ", ".join(f"{number}/{count}" for number in missing)
        yield events.RunEnded(time=time, stop="shard_missing", detail=detail)
    elif len(ends) == len(shards):
        yield dataclasses.replace(next((end for end in ends if end.stop), ends[0]), time=time)


def _copy_files(source: Path, target: Path) -> None:
    """Copy the cells' files. Links are skipped: they come from another machine and could point anywhere."""

    def ignored(folder: str, names: list[str]) -> list[str]:
        paths = [Path(folder, name) for name in names]
        is_top = Path(folder) == source  # The files there are the shard's own reports.
        wanted = (path for path in paths if path.is_dir() or (path.is_file() and not is_top))
        return list(set(names) - {path.name for path in wanted if not path.is_symlink()})

    try:
        shutil.copytree(source, target, ignore=ignored, dirs_exist_ok=True)
    except OSError as error:
        raise RunError(f"cannot copy the logs of {source} to {target}: {error}") from error
