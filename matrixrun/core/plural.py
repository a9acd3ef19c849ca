"""Counted nouns for messages."""


def plural(count: float, noun: str) -> str:
    """Return the count with its noun: "1 cell", "2,000 cells", "0.5 cores"."""
    return f"{count:,.10g} {noun}" + ("" if count == 1 else "s")
