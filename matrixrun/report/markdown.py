"""Writes summary.md, for a CI job's summary page or a pull request comment.

All text from users and engines goes in code spans or blocks, so that Markdown, HTML, mentions and links in it
have no effect.
"""

import os
import re
import urllib.parse
from collections.abc import Iterable, Iterator
from pathlib import Path

from matrixrun.core.rule import Rule
from matrixrun.report import describe
from matrixrun.report.changes import bisect_commands
from matrixrun.report.commands import cell_commands
from matrixrun.report.describe import display_name
from matrixrun.report.findings import CellGroup, Findings, failure_rate
from matrixrun.report.gates import gate_text
from matrixrun.report.text import clean_text, escape_ci_commands, format_duration, printable, shorten
from matrixrun.results.run import CellRecord, Run

FILE = "summary.md"
MAX_BYTES = 60_000  # A comment on GitHub takes 65,536 characters.
STEP_SUMMARY_BYTES = 2**20  # GitHub drops the whole of a step's summary if it is larger.
_MAX_FAILURES, _MAX_NOTICES, _MAX_CELLS = 20, 30, 10
_MAX_CODE_BLOCK, _MAX_GATES = 4000, 60
_GATE_HEADINGS = "| Cell | Metric | Value | Baseline | Change | Limits | Result |\n" + "|---" * 7 + "|\n"
_OUTCOME_ICONS = {"Passed": "✅", "Nothing ran": "⚠️"}


def render_summary(run: Run, findings: Findings) -> bytes:
    text = _headline(run, findings)
    failures = [_failure_block(run, group) for group in findings.failures[:_MAX_FAILURES]]
    notices = list(_notice_lines(run, findings))
    gates = list(_gate_rows(run, findings))
    sections = (
        ("Failures, by cause", failures, len(findings.failures)),
        ("Gates", gates[:_MAX_GATES], len(gates)),
        ("Worth knowing", notices[:_MAX_NOTICES], len(notices)),
    )
    for title, blocks, total in sections:
        text += f"\n### {title}\n\n" if blocks else ""
        # Reserve 300 bytes for the titles and counts that may follow.
        kept = list(_blocks_that_fit(blocks, MAX_BYTES - len(text.encode()) - 300))
        text += "".join(kept)
        if total > len(kept):
            text += f"\n{total - len(kept):,} more are in `report.html` and `results.json`.\n"
    return text.encode()


def append_step_summary(folder: Path) -> str | None:
    """Append summary.md to GitHub's step summary, or its headline if only that fits. Return any error."""
    if not (target := os.environ.get("GITHUB_STEP_SUMMARY")):
        return None
    try:
        whole = (folder / FILE).read_bytes()
        with Path(target).open("ab") as file:
            budget = STEP_SUMMARY_BYTES - os.fstat(file.fileno()).st_size
            headline = whole.partition(b"\n### ")[0] + b"\nThe rest is in the run's `summary.md`.\n"
            for text in (whole, headline):
                if len(text) + 2 <= budget:
                    file.write(b"\n" + text + b"\n")
                    return None
    except OSError as error:
        return f"cannot add the summary to GITHUB_STEP_SUMMARY ({target}): {error.strerror}"
    return "cannot add the summary to GITHUB_STEP_SUMMARY: it has reached GitHub's limit of 1 MiB"


def _blocks_that_fit(blocks: Iterable[str], budget: int) -> Iterator[str]:
    for block in blocks:
        if (size := len(block.encode())) <= budget:
            budget -= size
            yield block


def _headline(run: Run, findings: Findings) -> str:
    suites = _code_span(", ".join(suite.name for suite in run.started.suites))
    tally = ", ".join(f"{count:,} {verdict}" for verdict, count in findings.counts.items()) or "no cells"
    elapsed = f" in {format_duration(run.ended.time - run.last_start)}" if run.ended else ""
    shard = f", shard {_code_span(run.started.settings.shard)}" if run.started.settings.shard else ""
    icon = _OUTCOME_ICONS.get(findings.outcome, "❌")
    text = f"## {icon} {findings.outcome}: {suites}{shard}\n\n{tally}{elapsed}.\n"
    return text + (f"\nCut short: {_code_span(run.cut_short)}\n" if run.cut_short else "")


def _failure_block(run: Run, group: CellGroup) -> str:
    first = group.records[0]
    head, *rest = clean_text(group.text).strip().split("\n")
    lines = [f"#### {len(group.records):,} {group.label}: {_code_span(head, 200)}", ""]
    if rest or len(head) > 200:
        lines += [_code_block(shorten(group.text, 1500), "text"), ""]
    lines += [f"- **Explanation:** {_code_span(group.explanation, 1000)}"] if group.explanation else []
    evidence = describe.verdict_details(group.judgement, Path())[:8]
    lines += [f"- **{label.capitalize()}:** {_code_span(' '.join(text.split()))}" for label, text in evidence]
    changed = next((record for record in group.records if record.changes), first)
    lines += [f"- **Changed:** {_code_span(changed.changes.text, 1000)}"] if changed.changes else []
    lines += ["- **Cells:**", *(f"  - {_cell_label(run, record)}" for record in group.records[:_MAX_CELLS])]
    if len(group.records) > _MAX_CELLS:
        lines.append(f"  - and {len(group.records) - _MAX_CELLS:,} more")
    # A truncated command or rule would do something else, so omit one that is too long.
    for command in (*cell_commands(run, first.cell).values(), *bisect_commands(run, changed)):
        lines += ["", _code_block(command, "sh")] if len(command) <= _MAX_CODE_BLOCK else []
    if group.draft and len(group.draft) <= _MAX_CODE_BLOCK:
        draft = _code_block(group.draft, "yaml")
        lines += ["", "<details><summary>Draft rule</summary>", "", draft, "", "</details>"]
    return "\n".join(lines) + "\n\n"


def _gate_rows(run: Run, findings: Findings) -> Iterator[str]:
    """Yield a table's row for each gated metric. The first comes with the headings."""
    headings = _GATE_HEADINGS
    for record, gates in findings.gated:
        for gate in gates:
            texts = (display_name(run, record.cell), gate.metric, *gate_text(gate))
            result = f"**{gate.state}**" if gate.is_red else gate.state
            columns = [text and _code_span(text, 200) for text in texts]
            columns.append(f"{result}: {_code_span(gate.detail, 200)}" if gate.detail else result)
            # A bar ends a table's cell even inside a code span.
            yield headings + "| " + " | ".join(column.replace("|", "\\|") for column in columns) + " |\n"
            headings = ""


def _notice_lines(run: Run, findings: Findings) -> Iterator[str]:
    for warning in findings.warnings:
        yield f"- **warning:** {_code_span(warning)}\n"
    for group in findings.other_groups:
        more = f" and {len(group.records) - 3:,} more" if len(group.records) > 3 else ""
        cells = ", ".join(
            _cell_label(run, record, group.own_texts.get(record.cell.key, "")) for record in group.records[:3]
        )
        yield f"- **{group.label}:** {_code_span(group.text)} in {cells}{more}\n"
    for usage in findings.rules:
        if usage.state in ("applied", "stale", "expired"):
            rule = f"**{usage.rule.action} rule** {_code_span(usage.rule.name)} ({_issue_link(usage.rule)})"
            yield f"- {rule} is {usage.state}: {_code_span(usage.detail)}\n"
    for records in findings.shared_engines:
        more = f" and {len(records) - _MAX_CELLS:,} more" if len(records) > _MAX_CELLS else ""
        cells = ", ".join(_code_span(display_name(run, record.cell)) for record in records[:_MAX_CELLS])
        yield f"- **shared engine:** one load for {cells}{more}\n"


def _cell_label(run: Run, record: CellRecord, own_text: str = "") -> str:
    parts = (
        _code_span(display_name(run, record.cell)),
        own_text and _code_span(own_text),
        failure_rate(record),
        record.trend and _code_span(record.trend),
    )
    return " ".join(filter(None, parts))


def _issue_link(rule: Rule) -> str:
    if not describe.is_web_link(rule.link) or len(rule.link) > 500:
        return _code_span(rule.link)
    return f"[{_code_span(rule.issue, 80)}]({urllib.parse.quote(printable(rule.link), safe=':/?#=%+,@')})"


def _code_span(text: str, limit: int = 400) -> str:
    text = escape_ci_commands(printable(shorten(text, limit))).strip() or " "
    ticks, pad = _backticks(text, 1), " " if "`" in text else ""
    return f"{ticks}{pad}{text}{pad}{ticks}"


def _code_block(text: str, language: str) -> str:
    text = escape_ci_commands(clean_text(text)).strip("\n")
    ticks = _backticks(text, 3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def _backticks(text: str, minimum: int) -> str:
    """Return a delimiter that is longer than any run of backticks in the text."""
    return "`" * max([minimum, *(len(backticks) + 1 for backticks in re.findall("`+", text))])
