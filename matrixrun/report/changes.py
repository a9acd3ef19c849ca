"""Says what has changed since a red cell last passed, and builds the `bisect` commands for those changes."""

import time
from collections.abc import Iterable, Iterator, Mapping

from matrixrun.core import shell
from matrixrun.core.environment import WORKING_FOLDER, Checkout, Environment
from matrixrun.core.events import ChangesFound
from matrixrun.report.commands import rerun_command
from matrixrun.report.describe import Detail, JudgedCells
from matrixrun.results.run import CellRecord, Run
from matrixrun.storage.history.records import History, PastOutcome
from matrixrun.storage.history.trends import last_passes, version_changes

_MAX_LISTED_PACKAGES = 8
# A trial cannot replace these: one runs the cell, and the other runs the bisection.
_NOT_SEARCHABLE = ("python", "matrixrun")

_Versions = Mapping[str, tuple[str | None, str | None]]  # (old, new) by package.


def change_events(run: Run, judged: JudgedCells, history: History) -> Iterator[ChangesFound]:
    """Yield the changes for the red cells that have passed before. Cells with the same ones share one."""
    red = {
        record.cell.key: run.environment_of(record, judgement.attempt)
        for record, judgement in judged
        if judgement.red and judgement.cause
    }
    groups: dict[object, tuple[PastOutcome, Environment, bool, list[str]]] = {}
    for key, (passed, config_changed) in last_passes(history, red, run.started.time).items():
        if now := red[key]:
            identity = (passed.time, id(passed.environment), id(now), config_changed)
            groups.setdefault(identity, (passed, now, config_changed, []))[-1].append(key)
    for passed, now, config_changed, keys in groups.values():
        yield _find_changes(passed, now, config_changed, tuple(keys))


def _find_changes(
    passed: PastOutcome, now: Environment, config_changed: bool, keys: tuple[str, ...]
) -> ChangesFound:
    # An earlier release recorded only the main packages, so nothing is known of the others.
    main = {name: version for name, version in passed.versions.items() if name in now.packages}
    before = passed.environment or Environment(packages={**now.packages, **main})
    moved = _moved_checkouts(before, now)
    from_source = before.checkouts.keys() & now.checkouts.keys()
    versions = {
        name: change
        for name, change in version_changes(before.packages, now.packages).items()
        if name not in from_source
    }
    texts = ["its config"] * config_changed
    texts += [f"{_code_name(name)} {_commit(old)} -> {_commit(new)}" for name, (old, new) in moved.items()]
    texts += _describe_versions(versions)
    since = f"since it passed in run {passed.run} ({time.strftime('%Y-%m-%d', time.gmtime(passed.time))})"
    unchanged = "no package and no commit" if passed.environment else "none of the main packages"
    searches = (*_commit_searches(moved), *_package_search(versions))
    return ChangesFound(cells=keys, text=f"{since}: {', '.join(texts) or unchanged}", searches=searches)


def _moved_checkouts(before: Environment, now: Environment) -> dict[str, tuple[Checkout, Checkout]]:
    """Return the checkouts that may hold other code. A repository that has several names is listed once."""
    by_commits: dict[tuple[str, str], tuple[str, tuple[Checkout, Checkout]]] = {}
    for name in sorted(
        before.checkouts.keys() & now.checkouts.keys(), key=lambda n: (n != WORKING_FOLDER, n)
    ):
        old, new = before.checkouts[name], now.checkouts[name]
        if old.commit != new.commit or old.modified or new.modified:
            by_commits.setdefault((old.commit, new.commit), (name, (old, new)))
    return dict(by_commits.values())


def _code_name(name: str) -> str:
    return "the working folder" if name == WORKING_FOLDER else name


def _commit(checkout: Checkout) -> str:
    return checkout.commit[:10] + (" with uncommitted changes" if checkout.modified else "")


def _describe_versions(versions: _Versions) -> list[str]:
    texts = [f"{name} {old or 'absent'} -> {new or 'absent'}" for name, (old, new) in versions.items()]
    if len(texts) > _MAX_LISTED_PACKAGES + 1:
        texts[_MAX_LISTED_PACKAGES:] = [f"and {len(texts) - _MAX_LISTED_PACKAGES:,} more packages"]
    return texts


def _commit_searches(moved: Mapping[str, tuple[Checkout, Checkout]]) -> Iterator[tuple[str, ...]]:
    for name, (old, new) in moved.items():
        if old.commit != new.commit and new.folder and name not in _NOT_SEARCHABLE:
            repo = () if name == WORKING_FOLDER else ("--repo", new.folder)
            yield (*repo, "--good", old.commit[:12], "--bad", new.commit[:12])


def _package_search(versions: _Versions) -> Iterator[tuple[str, ...]]:
    # A package that is new has no version to go back to.
    changed = {
        name: (old, new) for name, (old, new) in versions.items() if old and name not in _NOT_SEARCHABLE
    }
    good = [f"{name}=={old}" for name, (old, _) in changed.items()]
    bad = [f"{name}=={new}" for name, (_, new) in changed.items() if new]
    if len(good) == len(bad) == 1:
        ((name, (old, new)),) = changed.items()
        yield ("--package", name, "--good", old, "--bad", str(new))
    elif good:
        yield ("--good", ",".join(good), "--bad", ",".join(bad))


def bisect_commands(run: Run, record: CellRecord, *, ascii_only: bool = False) -> list[str]:
    """Return a command for each repository that has changed, and one for the packages."""
    if record.changes is None:
        return []
    start = rerun_command(run, record.cell, ascii_only=ascii_only).replace("matrixrun", "matrixrun bisect", 1)
    return [f"{start} {shell.join(options, ascii_only=ascii_only)}" for options in record.changes.searches]


def change_details(run: Run, records: Iterable[CellRecord], *, ascii_only: bool = False) -> list[Detail]:
    """Return the changes and the commands of the first of these cells that has passed before."""
    for record in records:
        if record.changes:
            commands = bisect_commands(run, record, ascii_only=ascii_only)
            return [("change", record.changes.text), *(("bisect", command) for command in commands)]
    return []
