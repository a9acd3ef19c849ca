"""How a verdict or an ending looks. Each has a mark and a word, so that colour is never all there is."""

from typing import NamedTuple


class Look(NamedTuple):
    rank: int
    word: str
    mark: str
    tone: str


# The worst first.
_TABLE = (
    ("failed", "✕", "red"),
    ("timeout", "◷", "red"),
    ("error", "!", "red"),
    ("xpassed (strict)", "↑", "red"),
    ("not_run", "○", "amber"),
    ("interrupted", "○", "amber"),
    ("displaced", "○", "amber"),
    ("leak", "△", "amber"),
    ("flaky", "≈", "amber"),
    ("xpassed", "↗", "amber"),
    ("xfailed", "⊘", "blue"),
    ("passed", "✓", "green"),
    ("skipped", "–", "blue"),
)
LOOKS = {word: Look(rank, word, mark, tone) for rank, (word, mark, tone) in enumerate(_TABLE)}


def look_of(word: str, red: bool = False) -> Look:
    return LOOKS["xpassed (strict)" if red and word == "xpassed" else word]
