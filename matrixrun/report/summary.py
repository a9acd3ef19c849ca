"""summary.md: a run's answer in Markdown, for a job's summary page or a comment on a pull request.

Whatever a user or an engine wrote goes into a code span or a fence, where Markdown, HTML, mentions and
links all stay text.
"""

import os
import re
import urllib.parse
from collections.abc import Iterable, Iterator
from pathlib import Path

from matrixrun.core.rule import Rule
from matrixrun.judge.run import CellRecord, Run
from matrixrun.report import account
from matrixrun.report.commands import rerun_command
from matrixrun.report.findings import Findings, Group, failure_rate
from matrixrun.report.lines import name_of
from matrixrun.report.text import clean, duration, inert, printable, shorten

FILE = "summary.md"
MAX_BYTES = 60_000  # A comment on GitHub takes 65,536 characters.
STEP_SUMMARY_BYTES = 2**20  # GitHub drops the whole of a step's summary if it is larger.
_MOST_FAILURES, _MOST_REMARKS, _MOST_CELLS = 20, 30, 10
_LONGEST_FENCE = 4000
_MARKS = {"Passed": "✅", "Nothing ran": "⚠️"}


def render_summary(run: Run, findings: Findings) -> bytes:
    text = _headline(run, findings)
    sections = (
        (
            "Failures, by cause",
            [_failure(run, g) for g in findings.failures[:_MOST_FAILURES]],
            len(findings.failures),
        ),
        ("Worth knowing", (remarks := list(_remarks(run, findings)))[:_MOST_REMARKS], len(remarks)),
    )
    for title, blocks, total in sections:
        text += f"\n### {title}\n\n" if blocks else ""
        # What is kept back is for the titles and the counts that may follow.
        kept = list(_within(blocks, MAX_BYTES - len(text.encode()) - 300))
        text += "".join(kept)
        if total > len(kept):
            text += f"\n{total - len(kept):,} more are in `report.html` and `results.json`.\n"
    return text.encode()


def append_step_summary(folder: Path) -> str | None:
    """Add the run's summary to GitHub's, or its headline if only that fits. Returns any problem."""
    if not (target := os.environ.get("GITHUB_STEP_SUMMARY")):
        return None
    try:
        whole = (folder / FILE).read_bytes()
        with Path(target).open("ab") as file:
            room = STEP_SUMMARY_BYTES - os.fstat(file.fileno()).st_size
            for text in (
                whole,
                whole.partition(b"\n### ")[0] + b"\nThe rest is in the run's `summary.md`.\n",
            ):
                if len(text) + 2 <= room:
                    file.write(b"\n" + text + b"\n")
                    return None
    except OSError as error:
        return f"cannot add the summary to GITHUB_STEP_SUMMARY ({target}): {error.strerror}"
    return "cannot add the summary to GITHUB_STEP_SUMMARY: the step's 1 MiB is used up"


def _within(blocks: Iterable[str], room: int) -> Iterator[str]:
    for block in blocks:
        if (size := len(block.encode())) <= room:
            room -= size
            yield block


def _headline(run: Run, findings: Findings) -> str:
    suites = _code(", ".join(suite.name for suite in run.started.suites))
    tally = ", ".join(f"{count:,} {verdict}" for verdict, count in findings.counts.items()) or "no cells"
    took = f" in {duration(run.ended.time - run.began)}" if run.ended else ""
    shard = f", shard {_code(run.started.settings.shard)}" if run.started.settings.shard else ""
    text = f"## {_MARKS.get(findings.outcome, '❌')} {findings.outcome}: {suites}{shard}\n\n{tally}{took}.\n"
    return text + (f"\nCut short: {_code(run.cut_short)}\n" if run.cut_short else "")


def _failure(run: Run, group: Group) -> str:
    first = group.records[0]
    head, *rest = clean(group.text).strip().split("\n")
    lines = [f"#### {len(group.records):,} {group.word}: {_code(head, 200)}", ""]
    if rest or len(head) > 200:
        lines += [_fence(shorten(group.text, 1500), "text"), ""]
    lines += [f"- **Explanation:** {_code(group.explanation, 1000)}"] if group.explanation else []
    evidence = account.evidence(group.judgement, Path())[:8]
    lines += [f"- **{label.capitalize()}:** {_code(' '.join(text.split()))}" for label, text in evidence]
    lines += ["- **Cells:**", *(f"  - {_cell(run, record)}" for record in group.records[:_MOST_CELLS])]
    if len(group.records) > _MOST_CELLS:
        lines.append(f"  - and {len(group.records) - _MOST_CELLS:,} more")
    # A command or a rule that was cut would do something else, so one that is too long is left out.
    if len(command := rerun_command(run, first.cell)) <= _LONGEST_FENCE:
        lines += ["", _fence(command, "sh")]
    if group.draft and len(group.draft) <= _LONGEST_FENCE:
        lines += [
            "",
            "<details><summary>Draft rule</summary>",
            "",
            _fence(group.draft, "yaml"),
            "",
            "</details>",
        ]
    return "\n".join(lines) + "\n\n"


def _remarks(run: Run, findings: Findings) -> Iterator[str]:
    for warning in findings.warnings:
        yield f"- **warning:** {_code(warning)}\n"
    for group in findings.remarks:
        more = f" and {len(group.records) - 3:,} more" if len(group.records) > 3 else ""
        cells = ", ".join(_cell(run, record) for record in group.records[:3])
        yield f"- **{group.word}:** {_code(group.text)} in {cells}{more}\n"
    for each in findings.rules:
        if each.state in ("applied", "stale", "expired"):
            rule = f"**{each.rule.action} rule** {_code(each.rule.name)} ({_issue(each.rule)})"
            yield f"- {rule} is {each.state}: {_code(each.why)}\n"


def _cell(run: Run, record: CellRecord) -> str:
    parts = (_code(name_of(run, record.cell)), failure_rate(record), record.trend and _code(record.trend))
    return " ".join(filter(None, parts))


def _issue(rule: Rule) -> str:
    if not account.is_web_link(rule.link) or len(rule.link) > 500:
        return _code(rule.link)
    return f"[{_code(rule.issue, 80)}]({urllib.parse.quote(printable(rule.link), safe=':/?#=%+,@')})"


def _code(text: str, limit: int = 400) -> str:
    text = inert(printable(shorten(text, limit))).strip() or " "
    ticks, pad = _ticks(text, 1), " " if "`" in text else ""
    return f"{ticks}{pad}{text}{pad}{ticks}"


def _fence(text: str, language: str) -> str:
    text = inert(clean(text)).strip("\n")
    ticks = _ticks(text, 3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(found) + 1 for found in re.findall("`+", text))])
