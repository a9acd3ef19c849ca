"""The checks on one answer. Each returns None, or what was expected and what was found."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from matrixrun.cell.outputs import Answer
from matrixrun.cell.rows import Row

Fault = tuple[str, str] | None

_SHOWN_CHARACTERS = 300
_LEAST_LOOP, _LONGEST_PERIOD = 16, 64


def show(text: str) -> str:
    return repr(text[:_SHOWN_CHARACTERS]) + ("..." if len(text) > _SHOWN_CHARACTERS else "")


def structure(promised: Mapping[str, Any], row: Row, answer: Answer) -> Fault:
    fault = None
    if schema := promised.get("json") or promised.get("json_object"):
        fault = _json_schema(schema, row, answer)
    elif "regex" in promised and not promised["regex"].fullmatch(answer.text):
        fault = f"all of it to match {show(promised['regex'].pattern)}", show(answer.text)
    elif "choice" in promised and answer.text not in promised["choice"]:
        fault = " or ".join(map(show, promised["choice"])), show(answer.text)
    if fault and answer.finish_reason == "length":
        return fault[0], f"{fault[1]}, cut off at workload.sampling.max_tokens"
    return fault


def _finite(_: bool, row: Row, answer: Answer) -> Fault:
    vector = answer.vector
    if faulty := sum(not math.isfinite(value) for value in vector):
        return "finite numbers", f"{faulty} of {len(vector)} that are not"
    if not any(vector):
        return "a vector", f"{len(vector)} zeros" if vector else "none"
    return None


def _dimensions(count: int, row: Row, answer: Answer) -> Fault:
    return None if len(answer.vector) == count else (f"{count} numbers", str(len(answer.vector)))


def _non_empty(_: bool, row: Row, answer: Answer) -> Fault:
    return None if answer.text.strip() else ("some text", show(answer.text))


def _expected(_: bool, row: Row, answer: Answer) -> Fault:
    if not row.expected or any(_says(answer.text, words) for words in row.expected):
        return None
    return " or ".join(map(show, row.expected)), show(answer.text)


def _says(text: str, words: str) -> bool:
    """Whole words in any case: "red" is not in "coloured". Scripts without spaces have no such edges."""
    words = words.strip().casefold()
    letter = r"[0-9a-z\u00df-\u00f6\u00f8-\u052f]"  # Digits, Latin, Greek and Cyrillic.
    before = f"(?<!{letter})" if re.match(letter, words[0]) else ""
    after = f"(?!{letter})" if re.match(letter, words[-1]) else ""
    return bool(re.search(before + r"\s+".join(map(re.escape, words.split())) + after, text.casefold()))


def _contains(texts: tuple[str, ...], row: Row, answer: Answer) -> Fault:
    missing = [text for text in texts if text not in answer.text]
    return (f"text that contains {show(missing[0])}", show(answer.text)) if missing else None


def _regex(pattern: re.Pattern[str], row: Row, answer: Answer) -> Fault:
    return None if pattern.search(answer.text) else (f"a match of {show(pattern.pattern)}", show(answer.text))


def _json_schema(validator: Any, row: Row, answer: Answer) -> Fault:
    from jsonschema.exceptions import best_match
    from referencing.exceptions import Unresolvable

    try:
        error = best_match(validator.iter_errors(json.loads(answer.text, parse_constant=_refuse)))
    except (ValueError, RecursionError) as broken:
        return f"JSON ({broken})", show(answer.text)
    except Unresolvable as missing:
        return "a schema that holds all that it refers to", f"a $ref to {show(missing.ref)}"
    if error is None:
        return None
    return f"JSON that meets the schema ({error.json_path}: {error.message[:_SHOWN_CHARACTERS]})", show(
        answer.text
    )


def _refuse(constant: str) -> None:
    raise ValueError(f"it has no {constant}")


def _finish_reason(reasons: tuple[str, ...], row: Row, answer: Answer) -> Fault:
    if answer.finish_reason in reasons:
        return None
    return f"the finish reason {' or '.join(reasons)}", f"{answer.finish_reason} after {show(answer.text)}"


def _no_repetition(times: int, row: Row, answer: Answer) -> Fault:
    """A loop is one stretch, `times` in a row or more, that is long and is half of the answer."""
    units: list[Any] = answer.token_ids or answer.text.split()
    least = max(_LEAST_LOOP, len(units) / 2)
    for period in range(1, min(len(units) // times, _LONGEST_PERIOD) + 1):
        length = longest = period
        for earlier, later in zip(units, units[period:], strict=False):
            length = length + 1 if earlier == later else period
            longest = max(longest, length)
        if longest >= max(least, times * period):
            return "no loop", f"the same {longest // period} times in a row in {show(answer.text)}"
    return None


CHECKS: dict[str, Callable[[Any, Row, Answer], Fault]] = {
    "finite": _finite,
    "dimensions": _dimensions,
    "non_empty": _non_empty,
    "expected": _expected,
    "contains": _contains,
    "regex": _regex,
    "json_schema": _json_schema,
    "finish_reason": _finish_reason,
    "no_repetition": _no_repetition,
}
