"""Renders the summary at the end of a run: failures by cause, other findings, totals and next commands."""

from collections import Counter
from pathlib import Path

from matrixrun.core import shell
from matrixrun.core.plural import plural
from matrixrun.report import describe
from matrixrun.report.changes import change_details
from matrixrun.report.commands import cell_commands, rerun_parts
from matrixrun.report.describe import JudgedCells, display_name
from matrixrun.report.findings import CellGroup, Findings, collect_findings
from matrixrun.report.gates import describe_gate
from matrixrun.report.sharing import estimate_run_saving, saving_text
from matrixrun.report.terminal import lines
from matrixrun.report.terminal.screen import Line
from matrixrun.report.text import format_duration
from matrixrun.results.run import Run

_MAX_GROUPS = 10
_MAX_CELLS = 5
_MAX_GATED_CELLS = 50
_GATE_STYLES = {"noisy": "yellow", "new": "cyan", "passed": "green"}
_OUTCOME_WORDS = {"Passed": ("OK", "bold green"), "Nothing ran": ("NOTHING RAN", "bold yellow")}


def closing_lines(run: Run, folder: Path, *, ascii_only: bool = False) -> list[Line]:
    judged = describe.judge_all(run)
    findings = collect_findings(run, judged)
    failures = [_failure_lines(run, group, folder, ascii_only) for group in findings.failures]
    for block in failures[1:]:
        block.insert(0, [])  # An empty line separates the failures.
    sections = {
        "Failures, by cause": _join_blocks(failures) + _draft_rules_hint(findings, folder, ascii_only),
        "Gates": _gate_lines(run, findings),
        "Worth knowing": _flaky_lines(run, findings)
        + _leak_lines(run, judged)
        + _rule_lines(judged)
        + _skip_lines(findings)
        + _shared_engine_lines(run, findings)
        + _join_blocks([lines.status_paragraph("warning", "yellow", text) for text in findings.warnings]),
    }
    output: list[Line] = [[]]
    for title, body in sections.items():
        if body:
            output += [[(title, "bold")], *body, []]
    output += _totals_lines(run, findings, folder, ascii_only)
    if saving := estimate_run_saving(run):
        output.append([(saving_text(saving), "yellow")])
    return output


def _failure_lines(run: Run, group: CellGroup, folder: Path, ascii_only: bool) -> list[Line]:
    details = describe.verdict_details(group.judgement, folder)
    return [
        *lines.status_paragraph(*lines.verdict_word(group.judgement), group.judgement.reason),
        *lines.detail_lines(detail for detail in details if detail[0] == "at"),
        *_cell_lines(run, group),
        *lines.detail_lines(detail for detail in details if detail[0] != "at"),
        *lines.detail_lines(cell_commands(run, group.records[0].cell, ascii_only=ascii_only).items()),
        *lines.detail_lines(change_details(run, group.records, ascii_only=ascii_only)),
        *_narrowing_lines(run, group, folder, ascii_only),
    ]


def _narrowing_lines(run: Run, group: CellGroup, folder: Path, ascii_only: bool) -> list[Line]:
    """Show the axes that matter and the `shrink` command."""
    if group.draft is None:
        return []
    output = lines.paragraph(group.explanation, label="axes") if len(run.records) > 1 else []
    _, selector = rerun_parts(run, group.records[0].cell, ascii_only=ascii_only)
    shrink = _folder_command("shrink", folder, ascii_only)
    return [*output, lines.labelled_line("shrink", f"{shrink} {selector}")]


def _draft_rules_hint(findings: Findings, folder: Path, ascii_only: bool) -> list[Line]:
    if not any(group.draft for group in findings.failures):
        return []
    command = _folder_command("report", folder, ascii_only) + " --draft-rules"
    return [[], [("  For a known issue, get a rule to paste: ", "dim"), (command, "")]]


def _gate_lines(run: Run, findings: Findings) -> list[Line]:
    output = []
    for record, gates in findings.gated[:_MAX_GATED_CELLS]:
        output += lines.paragraph(display_name(run, record.cell), "dim")
        for gate in gates:
            word = (gate.state.upper(), lines.RED) if gate.is_red else (gate.state, _GATE_STYLES[gate.state])
            output += lines.status_paragraph(*word, describe_gate(gate))
    return output + _left_out_lines(len(findings.gated) - _MAX_GATED_CELLS)


def _flaky_lines(run: Run, findings: Findings) -> list[Line]:
    groups = (group for group in findings.other_groups if group.label == "flaky")
    return _join_blocks(
        [lines.status_paragraph("flaky", "yellow", group.text) + _cell_lines(run, group) for group in groups]
    )


def _shared_engine_lines(run: Run, findings: Findings) -> list[Line]:
    blocks = []
    for records in findings.shared_engines:
        names = ", ".join(display_name(run, record.cell) for record in records[:_MAX_CELLS])
        more = f" and {len(records) - _MAX_CELLS:,} more" if len(records) > _MAX_CELLS else ""
        blocks.append(lines.status_paragraph("shared", "dim", f"one engine served {names}{more}"))
    return _join_blocks(blocks)


def _leak_lines(run: Run, judged: JudgedCells) -> list[Line]:
    blocks = []
    for record, _ in judged:
        if leaks := describe.leak_details(record.attempts):
            more = f" (and {len(leaks) - 1:,} more)" if len(leaks) > 1 else ""
            head = lines.status_line("leak", "yellow", display_name(run, record.cell))
            blocks.append([head, *lines.paragraph(leaks[0][1] + more)])
    return _join_blocks(blocks)


def _rule_lines(judged: JudgedCells) -> list[Line]:
    counts = Counter(
        (lines.verdict_word(judgement), str(rule))
        for _, judgement in judged
        if not judgement.red
        for rule in judgement.rules
    )
    blocks = [
        lines.status_paragraph(*word, f"{plural(n, 'cell')} under {rule}")
        for (word, rule), n in counts.items()
    ]
    return _join_blocks(blocks, limit=3 * _MAX_GROUPS)


def _skip_lines(findings: Findings) -> list[Line]:
    groups = (group for group in findings.other_groups if group.label == "skipped")
    texts = (f"{plural(len(group.records), 'cell')}: {group.text}" for group in groups)
    return _join_blocks([lines.status_paragraph("skipped", "cyan", text) for text in texts])


def _totals_lines(run: Run, findings: Findings, folder: Path, ascii_only: bool) -> list[Line]:
    outcome = _OUTCOME_WORDS.get(findings.outcome, (findings.outcome.upper(), lines.RED))
    counts = lines.counts_line(findings.counts) or [("no cells", "")]
    duration = f" in {format_duration(run.ended.time - run.last_start)}" if run.ended else ""
    output = [[outcome, (": ", ""), *counts, (duration, "")]]
    if run.cut_short:
        output.append([(f"Cut short: {run.cut_short}", "")])
    output.append([("Reports: ", "dim"), (str(folder), "")])
    if "not_run" in findings.counts:
        output.append([("Run the rest: ", "dim"), (_folder_command("resume", folder, ascii_only), "")])
    if sum(len(group.records) for group in findings.failures) > 1:
        output.append([("Run the red cells: ", "dim"), (_folder_command("rerun", folder, ascii_only), "")])
    return output


def _folder_command(subcommand: str, folder: Path, ascii_only: bool) -> str:
    return shell.join(["matrixrun", subcommand, str(folder)], ascii_only=ascii_only)


def _cell_lines(run: Run, group: CellGroup) -> list[Line]:
    names = [display_name(run, record.cell) for record in group.records[:_MAX_CELLS]]
    if len(group.records) > _MAX_CELLS:
        names.append(f"... and {len(group.records) - _MAX_CELLS:,} more")
    label = "cell" if len(group.records) == 1 else "cells"
    return [lines.labelled_line("" if index else label, name) for index, name in enumerate(names)]


def _join_blocks(blocks: list[list[Line]], limit: int = _MAX_GROUPS) -> list[Line]:
    """Join the first `limit` blocks, and say how many were left out."""
    return [line for block in blocks[:limit] for line in block] + _left_out_lines(len(blocks) - limit)


def _left_out_lines(count: int) -> list[Line]:
    return lines.paragraph(f"... and {count:,} more, in results.json", "dim") if count > 0 else []
