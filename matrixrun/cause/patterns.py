"""What `conf/causes` says about errors, compiled."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

LISTS = ("wrappers", "symptoms", "noise", "fatal")
CONDITIONS = ("error", "raised_in", "through")

# Dotted or bare, and recognisable as an exception by its name alone.
EXCEPTION_NAME = (
    r"(?:[A-Za-z_]\w*\.)*(?:[A-Z_]\w*(?:Error|Exception|Failed|Failure)|Exception|KeyboardInterrupt)"
)
QUOTED = re.compile(rf"(?<![\w.])({EXCEPTION_NAME})(?:: +(\S.*)|\([\"'](.+)[\"'],?\))")


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Text, or `/regex/`, as in a rule's `error`."""
    if len(pattern) > 2 and pattern[0] == pattern[-1] == "/":
        return re.compile(pattern[1:-1])
    return re.compile(re.escape(pattern))


class _AnyOf:
    # Not joined into one regex: a user's pattern may hold flags or numbered groups.
    def __init__(self, patterns: Iterable[str]) -> None:
        self._searches = [compile_pattern(pattern).search for pattern in patterns]

    def __call__(self, text: str) -> bool:
        return any(search(text) for search in self._searches)


class _KindEntry(NamedTuple):
    kind: str
    conditions: dict[str, _AnyOf]


class Patterns:
    """Immutable, so one serves any number of analysers. `data` is what `load_causes` returns."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.wraps = _AnyOf(data.get("wrappers", ()))
        self.is_symptom = _AnyOf(data.get("symptoms", ()))
        self.is_noise = _AnyOf(data.get("noise", ()))
        self.is_fatal = _AnyOf(data.get("fatal", ()))
        self._kinds = [
            _KindEntry(entry["kind"], {key: _AnyOf(entry[key]) for key in CONDITIONS if key in entry})
            for entry in data.get("kinds", ())
        ]

    def is_wrapper(self, text: str) -> bool:
        """Whether a rule's `error` names nothing but a wrapper, and so would miss the cause behind it."""
        choices = [text]
        if len(text) > 2 and text[0] == text[-1] == "/":
            choices = re.sub(r"\\b|\.[*+]\??|\(\?[a-z]*[:)]|[\\^$]", "", text[1:-1]).split("|")
        return all(self._names_only_a_wrapper(choice.strip()) for choice in choices)

    def _names_only_a_wrapper(self, text: str) -> bool:
        text = re.sub(r"^\(?(?:\w+\.)*(?=[A-Z_]\w*)", "", text)
        quoted = QUOTED.search(text, 1)
        return self.wraps(text) and (quoted is None or self._names_only_a_wrapper(quoted[0]))

    def kind_of(self, type: str, message: str, files: Sequence[str] = ()) -> str:
        """The first kind that fits. `files` are those of the traceback's frames, outermost first."""
        subjects = {
            "error": f"{type}: {message}",
            "raised_in": files[-1] if files else "",
            "through": "\n".join(files),
        }
        for kind, conditions in self._kinds:
            if all(matches(subjects[key]) for key, matches in conditions.items()):
                return kind
        return "bug"
