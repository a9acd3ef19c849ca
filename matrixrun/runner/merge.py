"""Makes one run of the shards of a run."""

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
_MUST_AGREE = ("device", "coverage", "unfit", "leaks", "repeat")


@dataclass(frozen=True)
class _Shard:
    path: str
    folder: Path
    run: Run
    events: list[events.Event]

    @property
    def place(self) -> tuple[int, int]:
        """Its number and the number of shards. A run that is no shard is 0 of 0."""
        number, _, count = (self.run.started.settings.shard or "0/0").partition("/")
        return int(number), int(count)


def merge_shards(paths: Sequence[str], into: str | None) -> tuple[Run, Path]:
    """The result is a run's folder like any other. Shards that do not belong together raise ConfigError."""
    real = [os.path.realpath(path) for path in paths]
    if twice := next((path for path, each in zip(paths, real, strict=True) if real.count(each) > 1), None):
        raise ConfigError(twice, "this folder is given twice", "give each shard once")
    with contextlib.ExitStack() as held:
        shards = sorted(
            (_read(path, held.enter_context(open_folder(path))) for path in paths), key=lambda s: s.place
        )
        _require_one_run(shards)
        if any(Path(os.path.realpath(into or "reports")).is_relative_to(each) for each in real):
            raise ConfigError(
                f"--into {into or 'reports'}", "this is inside a shard's folder", "name a new folder"
            )
        folder = held.enter_context(create_folder(into, Path.cwd(), "--into "))
        run = Run(started := _started(shards))
        with Journal(folder) as journal:
            for event in (started, *_later_events(shards, started.time)):
                run.on_event(event)
                journal(event)
        for shard in shards:
            _copy_files(shard.folder, folder)
        write_reports(run, folder)
    return run, folder


def _read(path: str, folder: Path) -> _Shard:
    heard: list[events.Event] = []
    return _Shard(path, folder, read_run(folder, heard.append), heard)


def _require_one_run(shards: list[_Shard]) -> None:
    first = shards[0]
    numbers: dict[int, str] = {}
    cells: dict[str, str] = {}
    for shard in shards:
        for (what, ours), theirs in zip(_nature(shard).items(), _nature(first).values(), strict=True):
            if ours != theirs:
                problem = f"this is not of one run with {first.path}: its {what} is {ours}, not {theirs}"
                raise ConfigError(shard.path, problem, "merge only the shards of one command")
        number, count = shard.place
        if count and (other := numbers.setdefault(number, shard.path)) != shard.path:
            raise ConfigError(
                shard.path, f"this is shard {number}/{count}, and so is {other}", "give each shard once"
            )
        for key in shard.run.records:
            if (other := cells.setdefault(key, shard.path)) != shard.path:
                raise ConfigError(shard.path, f"the cell {key} is also in {other}", "give each shard once")


def _nature(shard: _Shard) -> dict[str, object]:
    started = shard.run.started
    overrides = [each for each in started.arguments if not each.startswith("-")]
    own = [each for each in overrides if override_key(each).partition(".")[0] not in _RUN_KEYS]
    return {
        "number of shards": shard.place[1] or "unset",
        "command": " ".join(["matrixrun", *sorted(own)]),
        **{key: getattr(started.settings, key) for key in _MUST_AGREE},
    }


def _started(shards: list[_Shard]) -> events.RunStarted:
    starts = [shard.run.started for shard in shards]
    first = starts[0]
    return dataclasses.replace(
        first,
        time=min(each.time for each in starts),
        arguments=tuple(each for each in first.arguments if override_key(each) != "shard"),
        settings=dataclasses.replace(first.settings, shard=None),
        suites=tuple({suite.name: suite for each in starts for suite in each.suites}.values()),
        nodes=tuple({node.name: node for each in starts for node in each.nodes}.values()),
        cells=sum(each.cells for each in starts),
        left_out=max(first.left_out - sum(each.cells for each in starts[1:]), 0),
        makespan=max(each.makespan for each in starts),
        secrets=tuple(dict.fromkeys(name for each in starts for name in each.secrets)),
    )


def _later_events(shards: list[_Shard], start: float) -> Iterator[events.Event]:
    for shard in shards:
        late = shard.run.started.time - start
        for record in shard.run.records.values():
            slot = record.slot and dataclasses.replace(
                record.slot, start=record.slot.start + late, end=record.slot.end + late
            )
            yield events.CellPlanned(cell=record.cell, slot=slot)
    own = events.RunStarted | events.CellPlanned | events.RunResumed | events.RunEnded
    yield from (event for shard in shards for event in shard.events if not isinstance(event, own))
    yield from _end(shards)


def _end(shards: list[_Shard]) -> Iterator[events.RunEnded]:
    """Nothing, where a shard was killed: then the whole did not reach its end either."""
    count = shards[0].place[1]
    ends = [shard.run.ended for shard in shards if shard.run.ended]
    time = max((end.time for end in ends), default=max(shard.run.began for shard in shards))
    if missing := sorted(set(range(1, count + 1)) - {shard.place[0] for shard in shards}):
        detail = ", ".join(f"{number}/{count}" for number in missing)
        yield events.RunEnded(time=time, stop="shard_missing", detail=detail)
    elif len(ends) == len(shards):
        yield dataclasses.replace(next((end for end in ends if end.stop), ends[0]), time=time)


def _copy_files(source: Path, target: Path) -> None:
    """Only plain files: a shard comes from another machine, and its links could name any file of this one."""

    def unwanted(folder: str, names: list[str]) -> list[str]:
        paths = [Path(folder, name) for name in names]
        reports = Path(folder) == source
        return [p.name for p in paths if p.is_symlink() or not (p.is_dir() or (p.is_file() and not reports))]

    try:
        shutil.copytree(source, target, ignore=unwanted, dirs_exist_ok=True)
    except OSError as error:
        raise RunError(f"cannot copy the logs of {source} to {target}: {error}") from error
