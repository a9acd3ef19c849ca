"""Finds the name that a misspelt one was meant to be. Every "did you mean" comes from here."""

import difflib
from collections.abc import Iterable

_MIN_ABBREVIATION = 3
# A name of at least this length may be this many typos away.
_TYPOS_BY_LENGTH = ((14, 3), (7, 2), (3, 1))


def closest(name: str, known: Iterable[str], *, min_similarity: float = 0.0) -> str | None:
    """Return the known name that is a few typos from this one, or that it abbreviates. None if none is.

    A caller that refuses input because of a match sets `min_similarity`, a ratio of difflib's, so that an
    ordinary word is not taken for a typo.
    """
    matches = []
    for other in known:
        typos = _count_typos(_simplify(name), _simplify(other))
        if typos is None:
            continue
        if (ratio := difflib.SequenceMatcher(None, name, other).ratio()) >= min_similarity:
            matches.append((typos, -_common_start(name, other), -ratio, other))
    return min(matches)[-1] if matches else None


def _simplify(name: str) -> list[str]:
    return name.lower().lstrip("-").replace("-", "_").split(".")


def _count_typos(typed: list[str], known: list[str]) -> int | None:
    """Compare two dotted names. The parts that they share, such as `engine`, do not make them close."""
    for end in (0, -1):
        while len(typed) > 1 and len(known) > 1 and typed[end] == known[end]:
            del typed[end], known[end]
    one, other = ".".join(typed), ".".join(known)
    length = max(len(one), len(other))
    limit = next((typos for least, typos in _TYPOS_BY_LENGTH if length >= least), 0)
    for typos in range(limit + 1):
        if _is_within(one, other, typos):
            return typos
    is_abbreviation = len(one) >= max(_MIN_ABBREVIATION, len(other) / 2) and other.startswith(one)
    return limit + 1 if is_abbreviation else None


def _common_start(one: str, other: str) -> int:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _is_within(one: str, other: str, typos: int) -> bool:
    """Return whether this many insertions, deletions, replacements or swaps make two texts equal."""
    if one == other or not typos or abs(len(one) - len(other)) > typos:
        return one == other
    start = _common_start(one, other)
    one, other = one[start:], other[start:]
    rests = [(one[1:], other[1:]), (one[1:], other), (one, other[1:])]
    if one[:2] == other[1::-1]:
        rests.append((one[2:], other[2:]))
    return any(_is_within(*rest, typos - 1) for rest in rests)
