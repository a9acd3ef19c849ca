"""Writes the rule for a failure, as YAML that survives any terminal, report and clipboard."""

import itertools
import re
import sys
from dataclasses import replace
from typing import Any

import yaml

from matrixrun.cause.cause import Cause
from matrixrun.cause.grouping import signature
from matrixrun.judge.separation import When

_LONGEST_ERROR = 120
_MOST_PIECES = 4
# They tell nothing in a rule's name.
_OPENINGS = ("at", "assert", "raise", "self", "the", "a")
_BARE = re.compile(r"(?!(?:true|false|null|yes|no|on|off|inf|nan)\Z)[a-z_][\w./-]*", re.ASCII | re.IGNORECASE)
# What `signature` leaves for a part that varies, and what no YAML file can hold.
_GAP = re.compile("(?:#|<temp>|[\0\ud800-\udfff])+")
# `##` is escaped too, since reports would put a backslash into what CI agents take for a command.
_NOT_PLAIN = re.compile(r"[^ -~]|#(?=#)")


def draft_rule(when: When, cause: Cause, *, strict: bool = True) -> str:
    """For a suite, or a file in conf/known_issues. It lacks only the issue."""
    error, stable = _error(cause)
    said = re.findall(r"[a-z0-9]+", stable.removeprefix(cause.type).lower())
    words = list(itertools.dropwhile(_OPENINGS.__contains__, said)) or re.findall(
        r"[a-z0-9]+", stable.lower()
    )
    fields = {
        "issue": " # fill in: owner/repo#N, a URL, or the path of a page",
        "reason": _scalar(f"Fails with {stable}"),
        "when": when_text(when) if when else None,
        "error": _scalar(error) if error else None,
        "kind": "hang" if cause.kind == "hang" else None,
        "strict": None if strict else "false",
    }
    lines = [f"    {name}: {text}" for name, text in fields.items() if text]
    return "\n".join(["known_issues:", f"  {_scalar('_'.join(words[:5])[:50] or 'failure')}:", *lines]) + "\n"


def when_text(when: When) -> str:
    return _flow(when[0] if len(when) == 1 else list(when))


def _error(cause: Cause) -> tuple[str, str]:
    """A pattern for this fault in any run, and the same for people."""
    first, *_ = cause.message.strip().splitlines() or [""]
    pieces = _stable_pieces(replace(cause, message=first, code=None))
    said = "".join(pieces).removeprefix(cause.type)
    if cause.code and cause.code.strip() and not re.search(r"[^\W\d_]", said):
        pieces = [_GAP.split(" ".join(cause.code.split()))[0].strip() or cause.type]
        stable = f"{cause.type} at `{pieces[0][:_LONGEST_ERROR]}`"
    else:
        stable = "...".join(pieces)[:_LONGEST_ERROR].strip()
    pieces = _shortened(pieces)
    # As text, "status 1" would also match status 127.
    end = r"\b" if re.search(r"status \d+$", pieces[-1]) else ""
    if len(pieces) == 1 and not end and not re.fullmatch("/.*/", pieces[0].strip()):
        return pieces[0].strip(), stable
    space = " " if " ".join(first.split()) == first and cause.message.startswith(first) else r"\s+"
    escaped = [re.sub(r"[\\.^$*+?{}\[\]|()]", r"\\\g<0>", piece).replace(" ", space) for piece in pieces]
    return f"/{'.*'.join(escaped)}{end}/", stable


def _stable_pieces(cause: Cause) -> list[str]:
    """The text between the numbers, addresses and temporary names."""
    text = " ".join(f"{cause.type}: {cause.message}".split())
    first, *rest = _GAP.split(signature(cause))
    pieces = [first]
    for piece in filter(None, rest):
        # A signature also marks where it kept a number, and a message may hold a # of its own.
        if joined := next((each for gap in ("", "#") if (each := pieces[-1] + gap + piece) in text), None):
            pieces[-1] = joined
        else:
            pieces.append(piece)
        if len(pieces) > _MOST_PIECES:
            break
    return pieces[:_MOST_PIECES]


def _shortened(pieces: list[str]) -> list[str]:
    kept, room = [], _LONGEST_ERROR
    for piece in pieces:
        kept.append(piece if len(piece) <= room else piece[:room].rpartition(" ")[0] or piece[:room])
        if (room := room - len(piece)) <= 0:
            break
    return kept


class _Dumper(yaml.SafeDumper):
    """Quotes more text than PyYAML would, since the config reader takes `inf` or `1e3` for a number."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        if tag.endswith(":str") and not _BARE.fullmatch(value):
            # Single quotes keep a regex's backslashes readable, but cannot hold escapes.
            style = "'" if re.search(r'[\\"]', value) and not _NOT_PLAIN.search(value) else '"'
        return super().represent_scalar(tag, value, style)


def _flow(value: Any) -> str:
    """Return the value as one line of ASCII YAML."""
    # Inside a list, a lone scalar gets no end-of-document marker.
    text = yaml.dump([value], Dumper=_Dumper, default_flow_style=True, sort_keys=False, width=sys.maxsize)
    return re.sub("#(?=#)", r"\\u0023", text.strip()[1:-1])


def _scalar(text: str) -> str:
    is_prose = re.fullmatch(r"[A-Za-z][\w ,.()`'=-]* [\w ,.()`'=-]*[\w.)`']", text, re.ASCII)
    return text if is_prose else _flow(text)
