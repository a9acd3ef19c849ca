"""Compiles the patterns in `conf/causes`, which classify errors."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from matrixrun.core.rule import is_regex
from matrixrun.diagnose.scanner import ErrorWords

PATTERN_LISTS = ("wrappers", "symptoms", "noise", "fatal", "builds", "handlers")
KIND_CONDITIONS = ("error", "raised_in", "through")
EFFECTS = ("fatal", "survivable", "waiting")

# A class name, with or without its module, that is recognisable as an exception.
EXCEPTION_NAME = (
    r"(?:[A-Za-z_]\w*\.)*(?:[A-Z_]\w*(?:Error|Exception|Failed|Failure)|Exception|KeyboardInterrupt)"
)
QUOTED_ERROR = re.compile(rf"(?<![\w.])({EXCEPTION_NAME})(?:: +(\S.*)|\([\"'](.+)[\"'],?\))")


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile plain text or a `/regex/`, the same syntax as a rule's `error`."""
    if is_regex(pattern):
        return re.compile(pattern[1:-1])
    return re.compile(re.escape(pattern))


class _AnyOf:
    # The patterns are not joined into one regex, because a user's may have flags or numbered groups.
    def __init__(self, patterns: Iterable[str]) -> None:
        self._searches = [compile_pattern(pattern).search for pattern in patterns]

    def __call__(self, text: str) -> bool:
        return any(search(text) for search in self._searches)


class _KindEntry(NamedTuple):
    kind: str
    conditions: dict[str, _AnyOf]


class MessagePattern(NamedTuple):
    """An entry of `messages`: an error that is printed as one line."""

    type: str
    text: str
    match: re.Pattern[str] | None
    effect: str  # one of EFFECTS

    def message_in(self, line: str) -> str | None:
        """Return the error's message in a line that contains `text`, or None if `match` rejects it."""
        if self.match is None:
            return line[line.index(self.text) :]
        found = self.match.search(line)
        return found and (found[1] if self.match.groups and found[1] else found[0])


class ErrorPatterns:
    """The compiled result of `load_causes`. It is immutable, so analysers can share it."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.matches_wrapper = _AnyOf(data.get("wrappers", ()))
        self.is_symptom = _AnyOf(data.get("symptoms", ()))
        self.is_noise = _AnyOf(data.get("noise", ()))
        self.is_fatal = _AnyOf(data.get("fatal", ()))
        self.is_failed_build = _AnyOf(data.get("builds", ()))
        self.is_request_handler = _AnyOf(data.get("handlers", ()))
        self.messages = [
            MessagePattern(
                entry["type"],
                entry["text"],
                compile_pattern(entry["match"]) if "match" in entry else None,
                entry.get("effect", "fatal"),
            )
            for entry in data.get("messages", ())
        ]
        self.error_words = ErrorWords(entry.text for entry in self.messages)
        self._kinds = [
            _KindEntry(entry["kind"], {key: _AnyOf(entry[key]) for key in KIND_CONDITIONS if key in entry})
            for entry in data.get("kinds", ())
        ]

    def matches_only_wrappers(self, text: str) -> bool:
        """Whether a rule's `error` matches only wrappers, and so would miss the cause inside them."""
        alternatives = [text]
        if is_regex(text):
            alternatives = re.sub(r"\\b|\.[*+]\??|\(\?[a-z]*[:)]|[\\^$]", "", text[1:-1]).split("|")
        return all(self._is_only_wrapper(alternative.strip()) for alternative in alternatives)

    def _is_only_wrapper(self, text: str) -> bool:
        text = re.sub(r"^\(?(?:\w+\.)*(?=[A-Z_]\w*)", "", text)
        quoted = QUOTED_ERROR.search(text, 1)
        return self.matches_wrapper(text) and (quoted is None or self._is_only_wrapper(quoted[0]))

    def classify_kind(self, type: str, message: str, files: Sequence[str] = ()) -> str:
        """Return the first kind that matches. `files` are the traceback's, outermost first."""
        subjects = {
            "error": f"{type}: {message}",
            "raised_in": files[-1] if files else "",
            "through": "\n".join(files),
        }
        for kind, conditions in self._kinds:
            if all(matches(subjects[key]) for key, matches in conditions.items()):
                return kind
        return "bug"
