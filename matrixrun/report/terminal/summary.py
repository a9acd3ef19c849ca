"""The closing summary: what went wrong, by cause; what was expected to; and where the reports are."""

from pathlib import Path

from matrixrun.core.errors import ExitCode
from matrixrun.report import describe
from matrixrun.report.commands import rerun_command, rerun_parts, shell_line
from matrixrun.report.describe import JudgedCells
from matrixrun.report.findings import Findings, Group, findings_of
from matrixrun.report.sharing import saving_of_run, saving_text
from matrixrun.report.terminal import lines
from matrixrun.report.terminal.screen import Line
from matrixrun.report.text import format_duration, plural
from matrixrun.results.run import Run

_MAX_GROUPS = 10
_MAX_CELLS = 5


def closing_lines(run: Run, folder: Path, *, ascii_only: bool = False) -> list[Line]:
    judged, folder = describe.judge_all(run), lines.relative_to_cwd(folder)
    findings = findings_of(run, judged)
    failures = [_failure(run, group, folder, ascii_only) for group in findings.failures]
    sections = {
        "Failures, by cause": _limited([[[], *block] if n else block for n, block in enumerate(failures)]),
        "Worth knowing": _flaky(run, findings)
        + _leaks(run, judged)
        + _rules(judged)
        + _skips(findings)
        + _limited([lines.status_paragraph("warning", "yellow", text) for text in findings.warnings]),
    }
    found: list[Line] = [[]]
    for title, body in sections.items():
        found += [[(title, "bold")], *body, []] if body else []
    found += _totals(run, judged, folder, ascii_only)
    if saving := saving_of_run(run):
        found.append([(saving_text(saving), "yellow")])
    return found


def _failure(run: Run, group: Group, folder: Path, ascii_only: bool) -> list[Line]:
    evidence = describe.verdict_details(group.judgement, folder)
    return [
        *lines.status_paragraph(*lines.verdict_word(group.judgement), group.judgement.reason),
        *lines.detail_lines(detail for detail in evidence if detail[0] == "at"),
        *_cells(run, group),
        *lines.detail_lines(detail for detail in evidence if detail[0] != "at"),
        *lines.detail_lines([("rerun", rerun_command(run, group.records[0].cell, ascii_only=ascii_only))]),
        *_toward_a_rule(run, group, folder, ascii_only),
    ]


def _toward_a_rule(run: Run, group: Group, folder: Path, ascii_only: bool) -> list[Line]:
    if group.draft is None:
        return []
    found = lines.paragraph(group.explanation, label="axes") if len(run.records) > 1 else []
    _, pick = rerun_parts(run, group.records[0].cell, ascii_only=ascii_only)
    shrink = shell_line(["matrixrun", "shrink", str(folder)], ascii_only=ascii_only)
    # At the margin, since YAML that is pasted must keep its own indentation.
    draft = [[(line, "dim")] for line in group.draft.splitlines()]
    return [
        *found,
        lines.labelled_line("shrink", f"{shrink} {pick}"),
        lines.labelled_line("rule", "if this is a known issue, add its link and paste this into the suite:"),
        *draft,
    ]


def _flaky(run: Run, findings: Findings) -> list[Line]:
    groups = (group for group in findings.remarks if group.word == "flaky")
    return _limited(
        [lines.status_paragraph("flaky", "yellow", group.text) + _cells(run, group) for group in groups]
    )


def _leaks(run: Run, judged: JudgedCells) -> list[Line]:
    blocks = []
    for record, _ in judged:
        if leaks := describe.leak_details(record.attempts):
            more = f" (and {len(leaks) - 1:,} more)" if len(leaks) > 1 else ""
            head = lines.status_line("leak", "yellow", lines.display_name(run, record.cell))
            blocks.append([head, *lines.paragraph(leaks[0][1] + more)])
    return _limited(blocks)


def _rules(judged: JudgedCells) -> list[Line]:
    counts: dict[tuple[tuple[str, str], str], int] = {}
    for _, judgement in judged:
        for rule in () if judgement.red else judgement.rules:
            word = lines.verdict_word(judgement)
            counts[word, str(rule)] = counts.get((word, str(rule)), 0) + 1
    blocks = [
        lines.status_paragraph(*word, f"{plural(n, 'cell')} under {rule}")
        for (word, rule), n in counts.items()
    ]
    return _limited(blocks, most=3 * _MAX_GROUPS)


def _skips(findings: Findings) -> list[Line]:
    groups = (group for group in findings.remarks if group.word == "skipped")
    texts = (f"{plural(len(group.records), 'cell')}: {group.text}" for group in groups)
    return _limited([lines.status_paragraph("skipped", "cyan", text) for text in texts])


def _totals(run: Run, judged: JudgedCells, folder: Path, ascii_only: bool) -> list[Line]:
    counts = describe.count_verdicts(run, judged)
    if run.cut_short or counts["not_run"]:
        word, style = "ABORTED", lines.RED
    else:
        outcomes = {ExitCode.OK: ("OK", "bold green"), ExitCode.NOTHING_RAN: ("NOTHING RAN", "bold yellow")}
        word, style = outcomes.get(run.exit_code, ("FAILED", lines.RED))
    took = f" in {format_duration(run.ended.time - run.began)}" if run.ended else ""
    found = [[(word, style), (": ", ""), *(lines.counts_line(counts) or [("no cells", "")]), (took, "")]]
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


def _cells(run: Run, group: Group) -> list[Line]:
    names = [lines.display_name(run, record.cell) for record in group.records[:_MAX_CELLS]]
    if len(group.records) > _MAX_CELLS:
        names.append(f"... and {len(group.records) - _MAX_CELLS:,} more")
    label = "cell" if len(group.records) == 1 else "cells"
    return [lines.labelled_line("" if index else label, name) for index, name in enumerate(names)]


def _limited(blocks: list[list[Line]], most: int = _MAX_GROUPS) -> list[Line]:
    found = [line for block in blocks[:most] for line in block]
    if len(blocks) > most:
        found += lines.paragraph(f"... and {len(blocks) - most:,} more, in results.json", "dim")
    return found
