"""Checks on a model's stored answers, and on the workload that asks for them."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matrixrun.cause.cause import Cause
from matrixrun.cell import outputs
from matrixrun.cell.mistakes import WorkloadError, texts_of
from matrixrun.cell.outputs import Answer
from matrixrun.cell.rows import Row, batches_of
from matrixrun.core.cell import Config
from matrixrun.core.errors import nearest

_WITHOUT_WORKLOAD = ("command", "python")
_SHOWN_CHARACTERS = 300
_SHOWN_ROWS = 8


@dataclass(frozen=True)
class _RowCheck:
    """`read` turns the key and its setting into an argument. `wanted` says what a wrong answer lacks."""

    read: Callable[[str, Any], Any]
    wanted: Callable[[Any, Row, Answer], str | None]


def check(config: Config, out: Path, metrics: Mapping[str, float]) -> Cause | None:
    """The first check that the answers in `out` fail."""
    try:
        rows = _rows(config)
        settings = _settings(config)
    except WorkloadError as error:
        return Cause(type="WorkloadError", message=str(error), kind="config")
    try:
        answers = outputs.read(out)
    except (OSError, ValueError) as error:
        found = error.strerror if isinstance(error, OSError) else error
        return _failure("outputs", f"expected answers in {outputs.FILE}, found: {found}")
    # With no answer at all, every other check would pass on nothing.
    if (settings.pop("count", False) or not answers) and (problem := _miscount(rows, answers)):
        return _failure("count", problem)
    pairs = [(rows[answer.row], answer) for answer in answers if answer.row in rows]
    for name, argument in settings.items():
        wrong = [
            (row, answer, w)
            for row, answer in pairs
            if (w := _ROW_CHECKS[name].wanted(argument, row, answer))
        ]
        if wrong:
            row, answer, wanted = wrong[0]
            message = (
                f"row {row.number} ({_show(row.question())}): expected {wanted}, found {_show(answer.text)}"
            )
            if len(wrong) > 1:
                message += (
                    f"; {len(wrong)} of {len(rows)} fail: {_numbers([row.number for row, _, _ in wrong])}"
                )
            return _failure(name, message)
    return None


def validate(config: Config) -> tuple[str, str, str | None] | None:
    """The key, the problem and a hint for the first mistake in `workload`."""
    if config["driver"] in _WITHOUT_WORKLOAD:
        return None
    try:
        _settings(config)
        rows = _rows(config)
    except WorkloadError as error:
        return error.key, error.problem, nearest(error.name, error.known) if error.known else None
    if config["workload"]["checks"].get("expected") and not any(row.expected for row in rows.values()):
        problem = "no row has an expected text, so this check could never fail"
        return "workload.checks.expected", problem, "give rows `expected`, or use workload.checks.contains"
    return None


def _rows(config: Config) -> dict[int, Row]:
    return {row.number: row for batch in batches_of(config["workload"]) for row in batch.rows}


def _settings(config: Config) -> dict[str, Any]:
    """The argument of each check that is on."""
    readers = {"count": _switch} | {name: each.read for name, each in _ROW_CHECKS.items()}
    settings = {}
    for name, setting in {**_DEFAULTS, **config["workload"]["checks"]}.items():
        key = f"workload.checks.{name}"
        if name not in readers:
            raise WorkloadError(key, f"there is no check named {name!r}", name, readers)
        if setting is not None and setting is not False:
            settings[name] = readers[name](key, setting)
    return settings


def _switch(key: str, setting: Any) -> bool:
    if setting is not True:
        raise WorkloadError(key, f"it must be true or false, not {setting!r}")
    return True


def _texts(key: str, setting: Any) -> tuple[str, ...]:
    if texts := texts_of(key, "it", setting):
        return texts
    raise WorkloadError(key, "it names no text, so it could never fail")


def _miscount(rows: Mapping[int, Row], answers: Sequence[Answer]) -> str | None:
    counts = Counter(answer.row for answer in answers)
    faults = {
        "none for": [number for number in rows if number not in counts],
        "several for": [number for number, count in counts.items() if count > 1],
        "unasked": [number for number in counts if number not in rows],
    }
    found = "; ".join(f"{fault} {_numbers(numbers)}" for fault, numbers in faults.items() if numbers)
    return (
        f"expected one answer for each of {len(rows)} rows, found {len(answers)}: {found}" if found else None
    )


def _non_empty(_: bool, row: Row, answer: Answer) -> str | None:
    return None if answer.text.strip() else "some text"


def _expected(_: bool, row: Row, answer: Answer) -> str | None:
    if not row.expected or any(_says(answer.text, words) for words in row.expected):
        return None
    return " or ".join(map(_show, row.expected))


def _contains(texts: tuple[str, ...], row: Row, answer: Answer) -> str | None:
    return next((f"text that contains {_show(text)}" for text in texts if text not in answer.text), None)


def _says(text: str, words: str) -> bool:
    """Whole words in any case: "red" is not in "coloured". Scripts without spaces have no such edges."""
    words = words.strip().casefold()
    letter = r"[0-9a-z\u00df-\u00f6\u00f8-\u052f]"  # Digits, Latin, Greek and Cyrillic.
    before = f"(?<!{letter})" if re.match(letter, words[0]) else ""
    after = f"(?!{letter})" if re.match(letter, words[-1]) else ""
    return bool(re.search(before + r"\s+".join(map(re.escape, words.split())) + after, text.casefold()))


def _failure(name: str, message: str) -> Cause:
    return Cause(type="CheckFailed", message=f"{name}: {message}", kind="assertion")


def _show(text: str) -> str:
    return repr(text[:_SHOWN_CHARACTERS]) + ("..." if len(text) > _SHOWN_CHARACTERS else "")


def _numbers(numbers: Sequence[int]) -> str:
    listed = ", ".join(map(str, numbers[:_SHOWN_ROWS])) + (", ..." if len(numbers) > _SHOWN_ROWS else "")
    return f"row {listed}" if len(numbers) == 1 else f"rows {listed}"


_DEFAULTS = {"count": True, "non_empty": True, "expected": True}
_ROW_CHECKS = {
    "non_empty": _RowCheck(_switch, _non_empty),
    "expected": _RowCheck(_switch, _expected),
    "contains": _RowCheck(_texts, _contains),
}
