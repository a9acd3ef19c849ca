"""Compares two runs: the cells that are newly red, fixed or slower, and the changed package versions."""

import statistics
from collections import defaultdict
from collections.abc import Mapping

from matrixrun.core.plural import plural
from matrixrun.report.describe import display_name
from matrixrun.report.text import format_duration, printable, shorten
from matrixrun.results.run import CellRecord, Run
from matrixrun.results.verdict import Judgement
from matrixrun.storage.history.trends import version_changes

# A slower cell must exceed both: a short cell's time can double by chance, and a long one's vary by seconds.
_SLOWER_BY_FACTOR, _SLOWER_BY_SECONDS = 1.25, 1.0
_MAX_ROWS = 50
_TITLES = (
    "Newly red",
    "Fixed",
    "No longer red, but not passing",
    "Still red",
    "Slower",
    "Only in the earlier run",
)


def render_regressions(earlier: Run, later: Run) -> str:
    """Return the output of `matrixrun report --compare`. Cells are matched by suite and id."""
    sections = _changed_cells(earlier, later)
    sections["Package versions that changed"] = _version_rows(earlier, later)
    shared = len(earlier.records.keys() & later.records.keys())
    counts = [f"{len(sections[title]):,} {title.lower()}" for title in ("Newly red", "Fixed", "Slower")]
    lines = [f"{', '.join(counts)}; the runs share {plural(shared, 'cell')}."]
    for which, run in (("earlier", earlier), ("later", later)):
        if run.cut_short:
            lines.append(f"In the {which} run, {run.cut_short}.")
    for title, rows in sections.items():
        if rows:
            lines += ["", f"{title} ({len(rows):,})", *(f"  {printable(row)}" for row in rows[:_MAX_ROWS])]
        if len(rows) > _MAX_ROWS:
            lines.append(f"  ... and {len(rows) - _MAX_ROWS:,} more")
    return "\n".join(lines)


def _changed_cells(earlier: Run, later: Run) -> dict[str, list[str]]:
    sections: dict[str, list[str]] = {title: [] for title in _TITLES}
    for key, record in later.records.items():
        old_record = earlier.records.get(key)
        before, after = earlier.judgement(old_record) if old_record else None, later.judgement(record)
        name = display_name(later, record.cell)
        if title := _section_title(before, after):
            row = f"{name}: {before.verdict if before else 'new'} -> {after.verdict}"
            if reason := after.reason or (before and before.reason):
                row += f": {shorten(' '.join(reason.split()), 200)}"
            sections[title].append(row)
        old, new = old_record and _median_pass_seconds(old_record), _median_pass_seconds(record)
        if old and new and new >= max(old * _SLOWER_BY_FACTOR, old + _SLOWER_BY_SECONDS):
            sections["Slower"].append(
                f"{name}: {format_duration(old)} -> {format_duration(new)} ({new / old:.1f} times)"
            )
    sections["Only in the earlier run"] = [
        f"{display_name(earlier, record.cell)}: {earlier.judgement(record).verdict}"
        for key, record in earlier.records.items()
        if key not in later.records
    ]
    return sections


def _section_title(before: Judgement | None, after: Judgement) -> str | None:
    if not (before and before.red):
        return "Newly red" if after.red else None
    if after.red:
        return "Still red"
    return "Fixed" if after.verdict in ("passed", "flaky", "xpassed") else "No longer red, but not passing"


def _median_pass_seconds(record: CellRecord) -> float | None:
    """Return the median time of the passed attempts. A failed attempt's time does not measure speed."""
    passed = [attempt.seconds for attempt in record.attempts if attempt.ending == "passed"]
    return statistics.median(passed) if passed else None


def _version_rows(earlier: Run, later: Run) -> list[str]:
    """Compare package versions cell by cell, because a version may be an axis."""
    cells: dict[tuple[str, str, str], int] = defaultdict(int)
    for key in earlier.records.keys() & later.records.keys():
        old, new = _versions(earlier.records[key]), _versions(later.records[key])
        for package, (before, after) in version_changes(old, new).items():
            cells[package, before or "absent", after or "absent"] += 1
    return [f"{name} {old} -> {new}, in {plural(n, 'cell')}" for (name, old, new), n in sorted(cells.items())]


def _versions(record: CellRecord) -> Mapping[str, str]:
    known = [attempt.facts.versions for attempt in record.attempts if attempt.facts.versions]
    return known[-1] if known else {}
