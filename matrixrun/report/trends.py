"""What the history says of a run's cells: which are flaky and how often, and which stay red and why."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from matrixrun.cause.grouping import signature
from matrixrun.core.events import TrendFound
from matrixrun.core.plural import plural
from matrixrun.history.records import History
from matrixrun.history.store import load_history
from matrixrun.history.trends import Flaky, StayingRed, flaky_cells, staying_red
from matrixrun.judge.draft import draft_rule
from matrixrun.judge.run import Run
from matrixrun.judge.separation import Table
from matrixrun.judge.verdict import LEAK
from matrixrun.report.account import judge_all
from matrixrun.report.lines import name_of
from matrixrun.report.text import printable, shorten

_MOST_FLAKY, _MOST_GROUPS, _MOST_CELLS = 50, 10, 5


def trend_events(run: Run, path: Path) -> list[TrendFound]:
    """For the cells that are red or flaky now. As events, they are in the reports, and in rebuilt ones."""
    keys = {record.cell.key for record, j in judge_all(run) if j.red or j.verdict == "flaky"}
    if not keys:
        return []
    history = load_history(path)
    texts = {each.cell.key: _rate(each) for each in flaky_cells(history, keys) if each.runs > 1}
    texts |= {each.cell.key: _since(each) for each in staying_red(history, keys)}
    return [TrendFound(cell=key, text=text) for key, text in texts.items()]


def trends_text(run: Run, history: History) -> str:
    """Empty if the history has nothing to say."""
    sections = [
        history.problem,
        "\n".join(_flaky_lines(run, flaky_cells(history, run.records))),
        "\n".join(_red_lines(run, staying_red(history, run.records))),
    ]
    return "\n\n".join(filter(None, sections))


def _flaky_lines(run: Run, found: Sequence[Flaky]) -> Iterator[str]:
    if found:
        yield f"Flaky, from history ({len(found):,})"
    for each in found[:_MOST_FLAKY]:
        yield _line(f"{name_of(run, run.records[each.cell.key].cell)}: {_rate(each)}")
        if each.cause:
            yield _line(f"  {each.cause}")
    yield from _more(len(found) - _MOST_FLAKY)


def _red_lines(run: Run, found: Sequence[StayingRed]) -> Iterator[str]:
    if not found:
        return
    groups: dict[tuple[str, str, str], list[StayingRed]] = {}
    for each in found:
        fault = signature(each.cause) if each.cause else ""
        groups.setdefault((each.cell.suite, _since(each), fault), []).append(each)
    yield f"Staying red, from history ({len(found):,})"
    for group in list(groups.values())[:_MOST_GROUPS]:
        yield from (_line(name_of(run, run.records[each.cell.key].cell)) for each in group[:_MOST_CELLS])
        yield from _more(len(group) - _MOST_CELLS)
        yield _line(f"  {_since(group[0])}")
        yield _line(f"  {group[0].cause or group[0].cell.outcomes[-1].verdict}")
        if draft := _draft(run, group):
            yield _line("  To set this aside, add the issue's link and paste this into the suite:")
            # At the margin, since YAML that is pasted must keep its own indentation.
            yield draft
    yield from _more(sum(map(len, list(groups.values())[_MOST_GROUPS:])))


def _draft(run: Run, group: Sequence[StayingRed]) -> str | None:
    """For just these cells. A few are named by all their axes, so that the rule takes no cell added later."""
    first = group[0]
    if not first.cause or first.cause.type == LEAK or first.cell.outcomes[-1].verdict == "error":
        return None
    cells = [run.records[each.cell.key].cell for each in group]
    suite = [record.cell for record in run.records.values() if record.cell.suite == first.cell.suite]
    if len(cells) > _MOST_CELLS:
        table = Table(suite)
        when = table.separate(cells, table.set_of(suite) & ~table.set_of(cells)).when
    else:
        when = tuple(clause for cell in cells for clause in Table([cell]).separate([cell], 0).when)
    steady = not any(outcome.unsteady for each in group for outcome in each.cell.outcomes[-each.runs :])
    return draft_rule(when, first.cause, strict=steady)


def _rate(flaky: Flaky) -> str:
    return f"flaky in {flaky.flaky_runs} of {plural(flaky.runs, 'run')} ({flaky.rate:.0%})"


def _since(red: StayingRed) -> str:
    # A long streak is remembered by its first run and its last ones, so its length is not known.
    text = f"red since run {red.since.run} ({time.strftime('%Y-%m-%d', time.gmtime(red.since.time))})"
    if red.before is None:
        return f"{text}, and not known to have passed before"
    changes = ["its config"] * red.config_changed
    changes += [f"{name} {old or 'absent'} -> {new or 'absent'}" for name, (old, new) in red.changed.items()]
    if not changes:
        return f"{text}; its config and known package versions were those of run {red.before.run}"
    return f"{text}; changed then: {', '.join(changes)}"


def _line(text: str) -> str:
    return f"  {printable(shorten(text, 500))}"


def _more(count: int) -> list[str]:
    return [f"  ... and {count:,} more"] if count > 0 else []
