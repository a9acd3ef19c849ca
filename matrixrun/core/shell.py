"""Quotes the commands that matrixrun prints, as a person would type them in sh, bash, zsh or fish."""

import re
from collections.abc import Iterable

# zsh expands a word that starts with `=`, fish expands `%self`, and CI systems act on a leading `::`.
_NEEDS_NO_QUOTES = re.compile(r"[\w@+,./-][\w@%+=:,./-]*", re.ASCII)
# fish reads a backslash as an escape even in single quotes, if another one or the closing quote follows.
_BREAKS_SINGLE_QUOTES = re.compile(r"'|\\\\|\\\Z")
# CI systems run `##[`, `##vso[` and `##teamcity[` wherever they stand in a line of output.
_INSIDE_CI_COMMAND = re.compile(r"(?<=#)(?=#(?:vso|teamcity)?\[)")


def join(words: Iterable[str], *, ascii_only: bool = False) -> str:
    return " ".join(quote(word, ascii_only=ascii_only) for word in words)


def quote(word: str, *, ascii_only: bool = False) -> str:
    """Return text that a shell reads as this one word, and that is safe to show in a terminal or a CI log."""
    if _NEEDS_NO_QUOTES.fullmatch(word):
        return word
    if word.isprintable() and (word.isascii() or not ascii_only):
        return "".join(map(_in_quotes, _INSIDE_CI_COMMAND.split(word)))
    # printf is used since dash lacks $'...'. `$(...)` strips trailing newlines, so they are quoted apart.
    body = word.rstrip("\n")
    escaped = re.sub(r"^-|[^A-Za-z0-9 _=,./:@+-]", _octal_escape, body)
    return f"\"$(printf '{escaped}')\"" + (_in_quotes(word[len(body) :]) if body != word else "")


def _in_quotes(text: str) -> str:
    if not _BREAKS_SINGLE_QUOTES.search(text):
        return f"'{text}'"
    # In double quotes, no escape for `!` or a backtick works in every shell.
    if not re.search("[!`]", text):
        return '"' + re.sub(r'["$\\]', r"\\\g<0>", text) + '"'
    pieces = re.findall(r"['\\]|[^'\\]+", text)
    return "".join(f"\\{piece}" if piece in ("'", "\\") else f"'{piece}'" for piece in pieces)


def _octal_escape(match: re.Match[str]) -> str:
    errors = "surrogateescape" if "\udc80" <= match[0] <= "\udcff" else "surrogatepass"
    return "".join(f"\\{byte:03o}" for byte in match[0].encode(errors=errors))
