"""Decides which lines after an exception belong to its message."""

import re

from matrixrun.diagnose.prefixes import Line, log_level

MAX_MESSAGE = 2000
MAX_MESSAGE_LINES = 8

_INCOMPLETE = re.compile(r"[:,(\[{]$|^$|validation errors? for \S+$")
_FIELD_NAME = re.compile(r"[\w.\[\]-]+")
_RAY_DEATH_REASON = re.compile(r"The actor (?:is dead|died) because")
# A sentence or an HTTP status starts a further paragraph of a message. Other output seldom starts so.
_PARAGRAPH = re.compile(r"(?:[45]\d\d )?[A-Z][a-z']*(?: [^\s=|]+){2,}.*[.:] ?|[45]\d\d [A-Z]")
_ADVICE = re.compile(r"For further information visit|Set TORCH|Exception |Process |Original Traceback")


def continues(message: str, line: Line, *, has_colon: bool, after_blank_line: bool) -> bool:
    """Whether the line continues the message. `has_colon` tells an empty message from a missing one."""
    if line.indent or _RAY_DEATH_REASON.match(line.text):
        return True
    if _INCOMPLETE.search(message) and (message or has_colon):
        return True
    if "validation error" in message[:40] and _FIELD_NAME.fullmatch(line.text):
        return True
    starts_record = log_level(line) is not line.source.level
    is_first_paragraph = after_blank_line and "\n" not in message
    return is_first_paragraph and not starts_record and bool(_PARAGRAPH.match(line.text, 0, MAX_MESSAGE))


def extended(message: str, text: str) -> str:
    """Return the message with a further line, unless that line is the same advice for every error."""
    return message if _ADVICE.match(text) else f"{message}\n{text}".lstrip()[:MAX_MESSAGE]
