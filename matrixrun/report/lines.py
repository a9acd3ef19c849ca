"""The look of the terminal's lines: a word in the margin, then what it is about, then labelled details."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from matrixrun.core.cell import Cell
from matrixrun.judge.run import Run
from matrixrun.judge.verdict import Judgement, Verdict
from matrixrun.report.account import Detail
from matrixrun.report.screen import Line
from matrixrun.report.text import clean, shorten

RED = "bold red"
_MARGIN = 8
_INDENT = " " * (_MARGIN + 2)
_MOST_LINES = 8
# In the order of a tally: the red verdicts first, because a narrow terminal cuts the line's end.
_STYLES: dict[Verdict, str] = {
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


def entry(word: str, style: str, text: str, aside: str = "") -> Line:
    return [(f"{word:>{_MARGIN}}", style), (f"  {text}", ""), (f"  {aside}" if aside else "", "dim")]


def verdict_word(judgement: Judgement) -> tuple[str, str]:
    """Red verdicts are in capitals, so that they stand out without colour too."""
    if judgement.red:
        return judgement.verdict.upper(), RED
    return judgement.verdict, _STYLES[judgement.verdict]


def row(label: str, text: str) -> Line:
    return [(f"{_INDENT}{label:<7}", "dim"), (text, "")]


def paragraph(text: str, style: str = "", label: str = "") -> list[Line]:
    """Text of any length and any number of lines, cut to what a person will read."""
    rows = clean(shorten(text, 2000)).expandtabs(4).strip("\n").split("\n")
    if len(rows) > _MOST_LINES:
        rows[_MOST_LINES - 3 : -2] = [f"... {len(rows) - _MOST_LINES + 1} more lines"]
    if label:
        return [row("" if index else label, each) for index, each in enumerate(rows)]
    return [[(_INDENT, ""), (each, style)] for each in rows]


def headed(word: str, style: str, text: str) -> list[Line]:
    first, *rest = paragraph(text)
    return [entry(word, style, first[-1][0]), *rest]


def details(found: Iterable[Detail]) -> list[Line]:
    lines = []
    for label, text in found:
        # A path or a command that was cut would be of no use.
        whole = label in ("log", "stacks", "rerun")
        lines += [row(label, text)] if whole else paragraph(text, label=label)
    return lines


def tally(counts: Mapping[Verdict, int]) -> Line:
    line: Line = []
    for verdict, style in _STYLES.items():
        if count := counts.get(verdict):
            line += [(", " if line else "", ""), (f"{count:,} {verdict}", style)]
    return line


def name_of(run: Run, cell: Cell) -> str:
    return shorten(cell.key if len(run.started.suites) > 1 and cell.id else cell.id or cell.suite, 300)


def near(folder: Path) -> Path:
    """The folder as it is best typed from here."""
    try:
        return folder.relative_to(Path.cwd())
    except (ValueError, OSError):
        return folder
