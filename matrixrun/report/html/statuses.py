"""How the page shows each verdict and attempt ending. Each has an icon and a label as well as a colour."""

from typing import NamedTuple, get_args

from matrixrun.results.verdict import Verdict


class Status(NamedTuple):
    rank: int  # 0 is the worst.
    label: str
    icon: str
    colour: str
    description: str


# Worst first.
_TABLE = (
    ("failed", "✕", "red", "An exception, a failed check, a dead rank or a wrong answer"),
    ("timeout", "◷", "red", "It ran out of time, and its log shows no error"),
    ("error", "!", "red", "matrixrun could not run it or check its result"),
    ("xpassed (strict)", "↑", "red", "It passed, and a strict rule expects a failure"),
    ("not_run", "○", "amber", "The run ended before this cell finished"),
    ("interrupted", "○", "amber", "The run was stopped early"),
    ("displaced", "○", "amber", "Its GPU was lost, or another process was using its memory"),
    ("leak", "△", "amber", "It left a process, shared memory or GPU memory behind"),
    ("flaky", "≈", "amber", "It passed after a failure"),
    ("xpassed", "↗", "amber", "It passed, and a rule or its pytest mark allows for a failure"),
    ("xfailed", "⊘", "blue", "It failed as a rule or its pytest mark expects"),
    ("passed", "✓", "green", "It passed"),
    ("skipped", "–", "grey", "A rule skips it, or it cannot run here"),
)
STATUSES = {row[0]: Status(rank, *row) for rank, row in enumerate(_TABLE)}


def get_status(label: str, red: bool = False) -> Status:
    return STATUSES["xpassed (strict)" if red and label == "xpassed" else label]


# The verdicts, worst first.
VERDICT_ORDER: list[Verdict] = sorted(get_args(Verdict), key=lambda name: get_status(name, red=True).rank)
