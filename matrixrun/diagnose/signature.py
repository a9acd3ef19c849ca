"""Computes a signature for a cause, so that cells with the same failure can be grouped."""

import re

from matrixrun.core.cause import Cause

# A status, an errno and the digits in a name such as bfloat16 distinguish failures, so they are kept.
_KEPT_NUMBER = (
    r"(?:Errno|with status) \d+|\b[45]\d\d (?:Client|Server) Error|\b(?:b?float|u?int|fp|bf|sm_?)\d+"
)
_SUBSTITUTIONS = [
    (re.compile(pattern), placeholder)
    for pattern, placeholder in (
        (r"(?:/tmp|/var/tmp|/var/folders|/dev/shm)/[^\s'\",:)\]]+|\b(?:tmp|psm_)[a-z0-9_]{8}\b", "<temp>"),
        (r"\b0x[0-9a-fA-F]+|\b(?=[a-f-]{0,40}\d)[0-9a-f][0-9a-f-]{7,}\b", "#"),
        (r"\b\d+(?:\.\d+)?e[-+]\d+\b", "#"),
        (r"\b\d+(?:\.\d+)? ?(?:[KMGT]i?B|bytes)\b", "#"),
        (rf"({_KEPT_NUMBER})|-?\d+", r"\1#"),
        (r"#(?:[.,:] ?#)+", "#"),
        (r"\s+", " "),
    )
]
# The rest of torch's message lists the other processes on the GPU, which differ between runs.
_MEMORY_REPORT = re.compile(r"(?s)(out of memory)\. Tried to allocate.*")
# A failed check or comparison ends with its other rows and its baseline cell, and a gate lists rows.
_OTHER_ROWS = re.compile(
    r"(?s); (?:\d+ of \d+ fail: rows? |the baseline is ).*|(?<=turned wrong): rows? \d.*"
)


def signature(cause: Cause) -> str:
    """Return the cause's text with its numbers, addresses and temporary names replaced by placeholders."""
    text = _MEMORY_REPORT.sub(r"\1", cause.message or cause.code or "")
    if cause.type in ("CheckFailed", "Mismatch", "Regression"):
        text = _OTHER_ROWS.sub("", text)
    for pattern, placeholder in _SUBSTITUTIONS:
        text = pattern.sub(placeholder, text)
    return f"{cause.type}: {text.strip()}" if text else cause.type
