"""What changed between two runs: the cells that are newly red, fixed or slower, and the packages."""

import statistics
from collections import defaultdict

from matrixrun.core.plural import plural
from matrixrun.judge.run import CellRecord, Run
from matrixrun.judge.verdict import Judgement
from matrixrun.report.lines import name_of
from matrixrun.report.text import duration, printable, shorten

# Both, since a short cell's time doubles by chance and a long one's moves by seconds.
_SLOWER_BY_FACTOR, _SLOWER_BY_SECONDS = 1.25, 1.0
_MOST = 50
_TITLES = (
    "Newly red",
    "Fixed",
    "No longer red, but not passing",
    "Still red",
    "Slower",
    "Only in the earlier run",
)


def difference_text(earlier: Run, later: Run) -> str:
    """Cells are matched by suite and id."""
    sections: dict[str, list[str]] = {title: [] for title in _TITLES}
    for key, record in later.records.items():
        before = earlier.records.get(key)
        then, now = earlier.judgement(before) if before else None, later.judgement(record)
        name = name_of(later, record.cell)
        if title := _change(then, now):
            why = now.reason or (then.reason if then else "")
            change = f"{then.verdict if then else 'new'} -> {now.verdict}"
            sections[title].append(
                f"{name}: {change}" + (f": {shorten(' '.join(why.split()), 200)}" if why else "")
            )
        old, new = before and _seconds(before), _seconds(record)
        if old and new and new >= max(old * _SLOWER_BY_FACTOR, old + _SLOWER_BY_SECONDS):
            sections["Slower"].append(f"{name}: {duration(old)} -> {duration(new)} ({new / old:.1f} times)")
    sections["Only in the earlier run"] = [
        f"{name_of(earlier, record.cell)}: {earlier.judgement(record).verdict}"
        for key, record in earlier.records.items()
        if key not in later.records
    ]
    sections["Package versions that changed"] = _version_changes(earlier, later)
    shared = len(earlier.records.keys() & later.records.keys())
    counts = ", ".join(
        f"{len(sections[title]):,} {title.lower()}" for title in ("Newly red", "Fixed", "Slower")
    )
    lines = [f"{counts}; the runs share {plural(shared, 'cell')}."]
    lines += [
        f"In the {which} run, {run.cut_short}."
        for which, run in (("earlier", earlier), ("later", later))
        if run.cut_short
    ]
    for title, rows in sections.items():
        lines += (
            ["", f"{title} ({len(rows):,})", *(f"  {printable(row)}" for row in rows[:_MOST])] if rows else []
        )
        lines += [f"  ... and {len(rows) - _MOST:,} more"] if len(rows) > _MOST else []
    return "\n".join(lines)


def _change(then: Judgement | None, now: Judgement) -> str | None:
    if not (then and then.red):
        return "Newly red" if now.red else None
    if now.red:
        return "Still red"
    return "Fixed" if now.verdict in ("passed", "flaky", "xpassed") else "No longer red, but not passing"


def _seconds(record: CellRecord) -> float | None:
    """Of the attempts that passed: a failure or a retry says nothing about speed."""
    passed = [attempt.seconds for attempt in record.attempts if attempt.ending == "passed"]
    return statistics.median(passed) if passed else None


def _version_changes(earlier: Run, later: Run) -> list[str]:
    """Cell by cell, because a version may be an axis."""
    cells: dict[tuple[str, str, str], int] = defaultdict(int)
    for key in earlier.records.keys() & later.records.keys():
        old, new = _versions(earlier.records[key]), _versions(later.records[key])
        if old and new and old != new:
            for package in old.keys() | new.keys():
                if old.get(package) != new.get(package):
                    cells[package, old.get(package, "absent"), new.get(package, "absent")] += 1
    return [f"{name} {old} -> {new}, in {plural(n, 'cell')}" for (name, old, new), n in sorted(cells.items())]


def _versions(record: CellRecord) -> dict[str, str]:
    return next((dict(a.facts.versions) for a in reversed(record.attempts) if a.facts.versions), {})
