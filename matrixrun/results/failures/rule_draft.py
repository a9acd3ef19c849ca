"""Drafts a known-issue rule for a failure, as ASCII YAML that can be copied from any report."""

import itertools
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import yaml

from matrixrun.core.cause import Cause
from matrixrun.diagnose.signature import signature
from matrixrun.results.failures.conditions import When

_MAX_ERROR_LENGTH = 120
_MAX_PIECES = 4
# Words that are dropped from the start of a rule's name.
_FILLER_WORDS = ("at", "assert", "raise", "self", "the", "a")
_NEEDS_NO_QUOTES = re.compile(
    r"(?!(?:true|false|null|yes|no|on|off|inf|nan)\Z)[a-z_][\w./-]*", re.ASCII | re.IGNORECASE
)
# The placeholders that `signature` writes for varying text, and characters that YAML cannot hold.
_VARYING_PART = re.compile("(?:#|<temp>|[\0\ud800-\udfff])+")
# `##` is escaped too, because reports insert a backslash into what looks like a CI command.
_NEEDS_ESCAPE = re.compile(r"[^ -~]|#(?=#)")


def draft_rule(when: When, cause: Cause, *, strict: bool = True) -> str:
    """Return a rule for a suite or a file in conf/known_issues. The user has only to fill in `issue`."""
    error, description = _error_pattern(cause)
    message_words = re.findall(r"[a-z0-9]+", description.removeprefix(cause.type).lower())
    words = list(itertools.dropwhile(lambda word: word in _FILLER_WORDS, message_words))
    words = words or re.findall(r"[a-z0-9]+", description.lower())
    rule_name = "_".join(words[:5])[:50] or "failure"
    fields = {
        "issue": " # fill in: owner/repo#N, a URL, or the path of a page",
        "reason": _yaml_text(f"Fails with {description}"),
        "when": format_when(when) if when else None,
        "error": _yaml_text(error) if error else None,
        "kind": "hang" if cause.kind == "hang" else None,
        "strict": None if strict else "false",
    }
    lines = [f"    {name}: {text}" for name, text in fields.items() if text]
    return "\n".join(["known_issues:", f"  {_yaml_text(rule_name)}:", *lines]) + "\n"


def join_drafts(drafts: Iterable[str]) -> str:
    """Put drafts under one `known_issues`. YAML allows a key once, so a repeated name gets a number."""
    rules: dict[str, str] = {}
    for draft in drafts:
        _, heading, fields = draft.split("\n", 2)
        (name,) = yaml.safe_load(heading)
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        rules[next(unique for unique in candidates if unique not in rules)] = fields
    return "known_issues:\n" + "".join(f"  {_yaml_text(name)}:\n{fields}" for name, fields in rules.items())


def format_when(when: When) -> str:
    return _inline_yaml(when[0] if len(when) == 1 else list(when))


def _error_pattern(cause: Cause) -> tuple[str, str]:
    """Return an `error` value that matches this failure in any run, and a readable description of it."""
    first_line, *_ = cause.message.strip().splitlines() or [""]
    pieces = _stable_pieces(replace(cause, message=first_line, code=None))
    message = "".join(pieces).removeprefix(cause.type)
    # A message with no letters identifies nothing, so the failing source line is used.
    if cause.code and cause.code.strip() and not re.search(r"[^\W\d_]", message):
        pieces = [_VARYING_PART.split(" ".join(cause.code.split()))[0].strip() or cause.type]
        description = f"{cause.type} at `{pieces[0][:_MAX_ERROR_LENGTH]}`"
    else:
        description = "...".join(pieces)[:_MAX_ERROR_LENGTH].strip()
    pieces = _truncate_pieces(pieces)
    # Without a word boundary, "status 1" would also match status 127.
    boundary = r"\b" if re.search(r"status \d+$", pieces[-1]) else ""
    if len(pieces) == 1 and not boundary and not re.fullmatch("/.*/", pieces[0].strip()):
        return pieces[0].strip(), description
    space = (
        " " if " ".join(first_line.split()) == first_line and cause.message.startswith(first_line) else r"\s+"
    )
    escaped = [re.sub(r"[\\.^$*+?{}\[\]|()]", r"\\\g<0>", piece).replace(" ", space) for piece in pieces]
    return f"/{'.*'.join(escaped)}{boundary}/", description


def _stable_pieces(cause: Cause) -> list[str]:
    """Return the parts of the message between numbers, addresses and temporary names, which can vary."""
    text = " ".join(f"{cause.type}: {cause.message}".split())
    first, *rest = _VARYING_PART.split(signature(cause))
    pieces = [first]
    for piece in filter(None, rest):
        # Rejoin pieces with nothing varying between them: a signature marks kept numbers and real `#` too.
        candidates = (pieces[-1] + piece, f"{pieces[-1]}#{piece}")
        if joined := next((candidate for candidate in candidates if candidate in text), None):
            pieces[-1] = joined
        else:
            pieces.append(piece)
        if len(pieces) > _MAX_PIECES:
            break
    return pieces[:_MAX_PIECES]


def _truncate_pieces(pieces: list[str]) -> list[str]:
    kept, budget = [], _MAX_ERROR_LENGTH
    for piece in pieces:
        kept.append(piece if len(piece) <= budget else piece[:budget].rpartition(" ")[0] or piece[:budget])
        if (budget := budget - len(piece)) <= 0:
            break
    return kept


class _Dumper(yaml.SafeDumper):
    """Quotes more text than PyYAML would, since the config reader takes `inf` or `1e3` for a number."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        if tag.endswith(":str") and not _NEEDS_NO_QUOTES.fullmatch(value):
            # Single quotes keep a regex's backslashes readable, but cannot hold escapes.
            style = "'" if re.search(r'[\\"]', value) and not _NEEDS_ESCAPE.search(value) else '"'
        return super().represent_scalar(tag, value, style)


def _inline_yaml(value: Any) -> str:
    """Return the value as one line of ASCII YAML."""
    # Inside a list, a lone scalar gets no end-of-document marker.
    text = yaml.dump([value], Dumper=_Dumper, default_flow_style=True, sort_keys=False, width=sys.maxsize)
    return re.sub("#(?=#)", r"\\u0023", text.strip()[1:-1])


def _yaml_text(text: str) -> str:
    is_prose = re.fullmatch(r"[A-Za-z][\w ,.()`'=-]* [\w ,.()`'=-]*[\w.)`']", text, re.ASCII)
    return text if is_prose else _inline_yaml(text)
