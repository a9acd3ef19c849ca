"""Building blocks for terminal output: a status word in the margin, a subject, then labelled details."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from matrixrun.report.describe import Detail
from matrixrun.report.terminal.screen import Line
from matrixrun.report.text import clean_text, shorten
from matrixrun.results.verdict import Judgement, Verdict

RED = "bold red"
_MARGIN = 8
_INDENT = " " * (_MARGIN + 2)
_MAX_LINES = 8
# `counts_line` uses this order. Red verdicts come first, since a narrow terminal cuts off a line's end.
_VERDICT_STYLES: dict[Verdict, str] = {
    "failed": RED,
    "timeout": RED,
    "error": RED,
    "passed": "green",
    "flaky": "yellow",
    "xfailed": "cyan",
    "xpassed": "yellow",
    "skipped": "cyan",
    "not_run": "yellow",
}


def status_line(word: str, style: str, text: str, suffix: str = "") -> Line:
    """Return a line with `word` in the margin, then `text`, then a dimmed `suffix`."""
    return [(f"{word:>{_MARGIN}}", style), (f"  {text}", ""), (f"  {suffix}" if suffix else "", "dim")]


def verdict_word(judgement: Judgement) -> tuple[str, str]:
    """Return the margin word and its style. Red verdicts are upper case, to stand out without colour."""
    if judgement.red:
        return judgement.verdict.upper(), RED
    return judgement.verdict, _VERDICT_STYLES[judgement.verdict]


def labelled_line(label: str, text: str) -> Line:
    return [(f"{_INDENT}{label:<7}", "dim"), (text, "")]


def paragraph(text: str, style: str = "", label: str = "") -> list[Line]:
    """Return the text as indented lines, with the middle cut out if it is long."""
    rows = clean_text(shorten(text, 2000)).expandtabs(4).strip("\n").split("\n")
    if len(rows) > _MAX_LINES:
        rows[_MAX_LINES - 3 : -2] = [f"... {len(rows) - _MAX_LINES + 1} more lines"]
    if label:
        return [labelled_line("" if index else label, line) for index, line in enumerate(rows)]
    return [[(_INDENT, ""), (line, style)] for line in rows]


def status_paragraph(word: str, style: str, text: str) -> list[Line]:
    """Return a paragraph with `word` in the margin of its first line."""
    first, *rest = paragraph(text)
    return [status_line(word, style, first[-1][0]), *rest]


def detail_lines(items: Iterable[Detail]) -> list[Line]:
    lines = []
    for label, text in items:
        # A truncated path or command would be useless.
        keep_whole = label in ("log", "stacks", "rerun", "debug", "bisect")
        lines += [labelled_line(label, text)] if keep_whole else paragraph(text, label=label)
    return lines


def counts_line(counts: Mapping[Verdict, int]) -> Line:
    """Return the counts as a line such as "2 failed, 10 passed"."""
    line: Line = []
    for verdict, style in _VERDICT_STYLES.items():
        if count := counts.get(verdict):
            line += [(", " if line else "", ""), (f"{count:,} {verdict}", style)]
    return line


def relative_to_cwd(folder: Path) -> Path:
    """Return the folder relative to the working directory, if it lies below it."""
    try:
        return folder.relative_to(Path.cwd())
    except (ValueError, OSError):
        return folder
