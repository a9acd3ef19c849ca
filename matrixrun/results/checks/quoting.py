"""Quotes prompts and answers in the message of a failed check."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from matrixrun.core.masking import Masker

MAX_QUOTED = 300

_maskers: ContextVar[tuple[Masker, ...]] = ContextVar("maskers", default=())


@contextlib.contextmanager
def masking(*maskers: Masker) -> Iterator[None]:
    """Mask these secrets in quoted text. Checks read the real text, and a cut secret is not found later."""
    token = _maskers.set(maskers)
    try:
        yield
    finally:
        _maskers.reset(token)


def masked(text: str) -> str:
    for masker in _maskers.get():
        text = masker.mask_text(masker.unmask_text(text))
    return text


def quote(text: str, start: int = 0) -> str:
    """Return a short excerpt in quotes. `start` is an offset in the masked text."""
    text = masked(text)[start:]
    return ("..." if start else "") + repr(text[:MAX_QUOTED]) + ("..." if len(text) > MAX_QUOTED else "")
