"""Makes any text safe to show, so that what users and engines wrote stays text."""

import re

from matrixrun.core.plural import plural as plural

# Controls, line separators, direction overrides, surrogates, and the two code points that XML forbids.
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
# GitHub, Azure and TeamCity obey `##[`, `##vso[` and `##teamcity[` anywhere in a line. The rest count only
# at a line's start: GitHub's `::error`, also after white space, and Buildkite's group headers.
_CI_COMMAND = re.compile(
    r"(?<=#)#(?=(?:vso|teamcity)?\[)|^[^\S\n]*:(?=:)|^(?=(?:---|\+\+\+|~~~|\^\^\^)\s).", re.MULTILINE
)


def printable(text: str) -> str:
    """One line, with control characters and surrogates as visible escapes."""
    return _UNSAFE_IN_LINE.sub(_escape, text)


def clean(text: str | bytes) -> str:
    """Lines that XML and terminals accept: no ANSI sequences, LF for CR, other controls as escapes."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    text = _ANSI.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNSAFE_IN_TEXT.sub(_escape, text)


def inert(text: str) -> str:
    """The same lines, with a backslash put into whatever a CI system would take for its own command."""
    return _CI_COMMAND.sub(lambda found: found[0] + "\\", text)


def shorten(text: str, limit: int) -> str:
    """At most `limit` characters, keeping both ends: an error's point is as often last as first."""
    if len(text) <= limit:
        return text
    gap = " ... "
    tail = (limit - len(gap)) // 3
    return text[: limit - len(gap) - tail] + gap + text[len(text) - tail :]


def duration(seconds: float) -> str:
    """As a suite would write it: `0.4s`, `42s`, `3m05s`, `2h10m`."""
    if seconds < 9.95:
        return f"{max(seconds, 0):.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes == 0:
        return f"{rest}s"
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def _escape(found: re.Match[str]) -> str:
    return found[0].encode("unicode_escape").decode()
