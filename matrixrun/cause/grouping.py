"""Tells which causes are the same fault."""

import re

from matrixrun.cause.cause import Cause

# A status, an errno and the digits in a name such as bfloat16 tell faults apart, so they stay.
_TELLING = r"(?:Errno|with status) \d+|\b[45]\d\d (?:Client|Server) Error|\b(?:b?float|u?int|fp|bf|sm_?)\d+"
_VARYING = [
    (re.compile(pattern), stand_in)
    for pattern, stand_in in (
        (r"(?:/tmp|/var/tmp|/var/folders|/dev/shm)/[^\s'\",:)\]]+|\b(?:tmp|psm_)[a-z0-9_]{8}\b", "<temp>"),
        (r"\b0x[0-9a-fA-F]+|\b(?=[a-f-]{0,40}\d)[0-9a-f][0-9a-f-]{7,}\b", "#"),
        (r"\b\d+(?:\.\d+)? ?(?:[KMGT]i?B|bytes)\b", "#"),
        (rf"({_TELLING})|-?\d+", r"\1#"),
        (r"#(?:[.,:] ?#)+", "#"),
        (r"\s+", " "),
    )
]
# What follows lists whoever else was on the GPU.
_MEMORY_REPORT = re.compile(r"(?s)(out of memory)\. Tried to allocate.*")


def signature(cause: Cause) -> str:
    """Equal for one fault in different cells, whatever its numbers, addresses and temporary names."""
    text = _MEMORY_REPORT.sub(r"\1", cause.message or cause.code or "")
    for pattern, stand_in in _VARYING:
        text = pattern.sub(stand_in, text)
    return f"{cause.type}: {text.strip()}" if text else cause.type
