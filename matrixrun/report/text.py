"""Escapes and formats text, so that output from users and engines is safe to display."""

import re

# Control characters, line separators, bidi overrides, surrogates, and two code points that XML forbids.
_UNSAFE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff"
_UNSAFE_IN_TEXT = re.compile(f"[{_UNSAFE}]")
_UNSAFE_IN_LINE = re.compile(rf"[\t\n{_UNSAFE}]")
_ANSI = re.compile(
    r"""\x1b(?:
        \[[0-?]*[ -/]*[@-~]                     # colours and cursor moves
      | [\]P^_X][^\x07\x1b\n]*(?:\x07|\x1b\\)   # titles and links
      | [()][0-~] | [78=>cDEM]
    )""",
    re.VERBOSE,
)
# GitHub, Azure and TeamCity run `##[`, `##vso[` and `##teamcity[` anywhere in a line. The others work only
# at the start of a line: GitHub's `::error` (also after white space) and Buildkite's group headers.
_CI_COMMAND = re.compile(
    r"(?<=#)#(?=(?:vso|teamcity)?\[)|^[^\S\n]*:(?=:)|^(?=(?:---|\+\+\+|~~~|\^\^\^)\s).", re.MULTILINE
)


def printable(text: str) -> str:
    """Return the text as one line, with control characters and surrogates as visible escapes."""
    return _UNSAFE_IN_LINE.sub(_escape, text)


def clean_text(text: str | bytes) -> str:
    """Make multi-line text safe for XML and terminals: strip ANSI codes, turn CR into LF, escape controls."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    text = _ANSI.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNSAFE_IN_TEXT.sub(_escape, text)


def escape_ci_commands(text: str) -> str:
    """Insert a backslash into anything that a CI system would run as a command, such as `::error`."""
    return _CI_COMMAND.sub(lambda match: match[0] + "\\", text)


def shorten(text: str, limit: int) -> str:
    """Cut the middle to fit `limit` characters. Both ends stay, since either may hold an error's key part."""
    if len(text) <= limit:
        return text
    gap = " ... "
    tail = (limit - len(gap)) // 3
    return text[: limit - len(gap) - tail] + gap + text[len(text) - tail :]


def format_duration(seconds: float) -> str:
    """Format seconds in the syntax of a suite: `0.4s`, `42s`, `3m05s`, `2h10m`."""
    if seconds < 9.95:
        return f"{max(seconds, 0):.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes == 0:
        return f"{rest}s"
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()
