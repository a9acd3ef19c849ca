"""The closing summary: what went wrong, by cause; what was expected to; and where the reports are."""

from collections.abc import Callable, Hashable
from pathlib import Path

from matrixrun.cause.grouping import signature
from matrixrun.core.errors import Exit
from matrixrun.judge.explain import FailureGroup, failure_groups
from matrixrun.judge.run import Run
from matrixrun.judge.verdict import Judgement
from matrixrun.report import account, lines
from matrixrun.report.account import Judged
from matrixrun.report.commands import rerun_command, rerun_parts, shell_line
from matrixrun.report.screen import Line
from matrixrun.report.text import duration, plural

_MOST_GROUPS = 10
_MOST_CELLS = 5


def closing_lines(run: Run, folder: Path, *, ascii_only: bool = False) -> list[Line]:
    judged = account.judge_all(run)
    folder = lines.near(folder)
    sections = {
        "Failures, by cause": _failures(run, judged, folder, ascii_only),
        "Worth knowing": _flaky(run, judged)
        + _leaks(run, judged)
        + _rules(judged)
        + _skips(judged)
        + _warnings(run),
    }
    found: list[Line] = [[]]
    for title, body in sections.items():
        found += [[(title, "bold")], *body, []] if body else []
    return found + _totals(run, judged, folder, ascii_only)


def _failures(run: Run, judged: Judged, folder: Path, ascii_only: bool) -> list[Line]:
    blocks: list[list[Line]] = []
    red = [(record, judgement) for record, judgement in judged if judgement.red]
    explained = {record.cell.key: each for each in failure_groups(run, judged) for record in each.records}
    groups: dict[Hashable, Judged] = {}
    for record, judgement in red:
        fault = id(explained[record.cell.key]) if judgement.cause else (judgement.verdict, judgement.reason)
        groups.setdefault(fault, []).append((record, judgement))
    for group in sorted(groups.values(), key=len, reverse=True):
        record, judgement = group[0]
        block = lines.headed(*lines.verdict_word(judgement), judgement.reason)
        evidence = account.evidence(judgement, folder)
        block += lines.details(detail for detail in evidence if detail[0] == "at")
        block += _cells(run, group)
        block += lines.details(detail for detail in evidence if detail[0] != "at")
        block += lines.details([("rerun", rerun_command(run, record.cell, ascii_only=ascii_only))])
        if judgement.cause:
            block += _toward_a_rule(run, explained[record.cell.key], folder, ascii_only)
        blocks.append([[], *block] if blocks else block)
    return _limited(blocks)


def _toward_a_rule(run: Run, group: FailureGroup, folder: Path, ascii_only: bool) -> list[Line]:
    if group.draft is None:
        return []
    found = lines.paragraph(group.explanation, label="axes") if len(run.records) > 1 else []
    _, pick = rerun_parts(run, group.records[0].cell, ascii_only=ascii_only)
    shrink = shell_line(["matrixrun", "shrink", str(folder)], ascii_only=ascii_only)
    # At the margin, since YAML that is pasted must keep its own indentation.
    draft = [[(line, "dim")] for line in group.draft.splitlines()]
    return [
        *found,
        lines.row("shrink", f"{shrink} {pick}"),
        lines.row("rule", "if this is a known issue, add its link and paste this into the suite:"),
        *draft,
    ]


def _flaky(run: Run, judged: Judged) -> list[Line]:
    flaky = [(record, judgement) for record, judgement in judged if judgement.verdict == "flaky"]
    groups = _grouped(flaky, lambda j: j.cause and signature(j.cause))
    return _limited([lines.headed("flaky", "yellow", str(g[0][1].cause)) + _cells(run, g) for g in groups])


def _leaks(run: Run, judged: Judged) -> list[Line]:
    blocks = []
    for record, _ in judged:
        if leaks := account.leaks_of(record.attempts):
            more = f" (and {len(leaks) - 1:,} more)" if len(leaks) > 1 else ""
            head = lines.entry("leak", "yellow", lines.name_of(run, record.cell))
            blocks.append([head, *lines.paragraph(leaks[0][1] + more)])
    return _limited(blocks)


def _rules(judged: Judged) -> list[Line]:
    counts: dict[tuple[tuple[str, str], str], int] = {}
    for _, judgement in judged:
        for rule in () if judgement.red else judgement.rules:
            word = lines.verdict_word(judgement)
            counts[word, str(rule)] = counts.get((word, str(rule)), 0) + 1
    blocks = [lines.headed(*word, f"{plural(n, 'cell')} under {rule}") for (word, rule), n in counts.items()]
    return _limited(blocks, most=3 * _MOST_GROUPS)


def _skips(judged: Judged) -> list[Line]:
    skipped = [(record, j) for record, j in judged if j.verdict == "skipped" and not j.rules]
    groups = _grouped(skipped, lambda j: j.reason)
    return _limited(
        [lines.headed("skipped", "cyan", f"{plural(len(g), 'cell')}: {g[0][1].reason}") for g in groups]
    )


def _warnings(run: Run) -> list[Line]:
    texts = dict.fromkeys(notice.text for notice in run.notices if notice.warning)
    return _limited([lines.headed("warning", "yellow", text) for text in texts])


def _totals(run: Run, judged: Judged, folder: Path, ascii_only: bool) -> list[Line]:
    counts = account.count_verdicts(run, judged)
    if run.cut_short or counts["not_run"]:
        word, style = "ABORTED", lines.RED
    else:
        outcomes = {Exit.OK: ("OK", "bold green"), Exit.NOTHING_RAN: ("NOTHING RAN", "bold yellow")}
        word, style = outcomes.get(run.exit_code, ("FAILED", lines.RED))
    took = f" in {duration(run.ended.time - run.began)}" if run.ended else ""
    found = [[(word, style), (": ", ""), *(lines.tally(counts) or [("no cells", "")]), (took, "")]]
    if run.cut_short:
        found.append([(f"Cut short: {run.cut_short}", "")])
    found.append([("Reports: ", "dim"), (str(folder), "")])
    red = sum(judgement.red for _, judgement in judged)
    for label, verb, wanted in (
        ("Run the rest", "resume", counts["not_run"]),
        ("Run the red cells", "rerun", red > 1),
    ):
        if wanted:
            command = shell_line(["matrixrun", verb, str(folder)], ascii_only=ascii_only)
            found.append([(f"{label}: ", "dim"), (command, "")])
    return found


def _grouped(judged: Judged, key: Callable[[Judgement], Hashable]) -> list[Judged]:
    groups: dict[Hashable, Judged] = {}
    for pair in judged:
        groups.setdefault(key(pair[1]), []).append(pair)
    return sorted(groups.values(), key=len, reverse=True)


def _cells(run: Run, group: Judged) -> list[Line]:
    names = [lines.name_of(run, record.cell) for record, _ in group[:_MOST_CELLS]]
    if len(group) > _MOST_CELLS:
        names.append(f"... and {len(group) - _MOST_CELLS:,} more")
    label = "cell" if len(group) == 1 else "cells"
    return [lines.row("" if index else label, name) for index, name in enumerate(names)]


def _limited(blocks: list[list[Line]], most: int = _MOST_GROUPS) -> list[Line]:
    found = [line for block in blocks[:most] for line in block]
    if len(blocks) > most:
        found += lines.paragraph(f"... and {len(blocks) - most:,} more, in results.json", "dim")
    return found
