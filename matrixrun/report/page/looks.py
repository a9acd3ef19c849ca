"""How a verdict or an ending looks. Each has a mark and a word, so that colour is never all there is."""

from typing import NamedTuple, get_args

from matrixrun.judge.verdict import Verdict


class Look(NamedTuple):
    rank: int
    word: str
    mark: str
    tone: str
    meaning: str


# The worst first.
_TABLE = (
    ("failed", "✕", "red", "An exception, a check, a dead rank or a wrong answer"),
    ("timeout", "◷", "red", "It ran out of time, with no cause"),
    ("error", "!", "red", "matrixrun could not try it or judge it"),
    ("xpassed (strict)", "↑", "red", "It passed, and a strict rule expects a failure"),
    ("not_run", "○", "amber", "The run ended before it did"),
    ("interrupted", "○", "amber", "The run was cut short"),
    ("displaced", "○", "amber", "Someone else had filled its GPU"),
    ("leak", "△", "amber", "It left something behind"),
    ("flaky", "≈", "amber", "It passed after a failure"),
    ("xpassed", "↗", "amber", "It passed, and a rule allows for a failure"),
    ("xfailed", "⊘", "blue", "It failed as a rule expects"),
    ("passed", "✓", "green", "It passed"),
    ("skipped", "–", "grey", "A rule skips it, or it cannot run here"),
)
LOOKS = {row[0]: Look(rank, *row) for rank, row in enumerate(_TABLE)}


def look_of(word: str, red: bool = False) -> Look:
    return LOOKS["xpassed (strict)" if red and word == "xpassed" else word]


# The verdicts, worst first.
VERDICT_ORDER: list[Verdict] = sorted(get_args(Verdict), key=lambda verdict: look_of(verdict, red=True).rank)
