"""The checks on a single answer. Each returns None if it passes, or else (expected, found)."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from matrixrun.cell.outputs import Answer
from matrixrun.cell.workload.rows import Row
from matrixrun.cell.workload.scorers import SCORERS, contains_words, parse_arguments
from matrixrun.results.checks.quoting import MAX_QUOTED, masked, quote
from matrixrun.results.checks.settings import Structure

Mismatch = tuple[str, str] | None

_MIN_LOOP_LENGTH, _MAX_LOOP_PERIOD = 16, 64


def check_structure(structure: Structure, row: Row, answer: Answer) -> Mismatch:
    """Check an answer against the `structured_outputs` of its request."""
    mismatch = None
    if structure.schema:
        mismatch = _json_schema(structure.schema, row, answer)
    elif structure.regex and not structure.regex.fullmatch(answer.text):
        mismatch = f"all of it to match {quote(structure.regex.pattern)}", quote(answer.text)
    elif structure.choices and answer.text not in structure.choices:
        mismatch = " or ".join(map(quote, structure.choices)), quote(answer.text)
    if mismatch and answer.finish_reason == "length":
        return mismatch[0], f"{mismatch[1]}, cut off at workload.sampling.max_tokens"
    return mismatch


def _finite(_: bool, row: Row, answer: Answer) -> Mismatch:
    vector = answer.vector
    if non_finite := sum(not math.isfinite(value) for value in vector):
        return "finite numbers", f"{non_finite} of {len(vector)} that are not"
    if not any(vector):
        return "a vector", f"{len(vector)} zeros" if vector else "none"
    return None


def _dimensions(count: int, row: Row, answer: Answer) -> Mismatch:
    return None if len(answer.vector) == count else (f"{count} numbers", str(len(answer.vector)))


def _non_empty(_: bool, row: Row, answer: Answer) -> Mismatch:
    return None if answer.text.strip() or answer.tool_calls else ("some text", quote(answer.text))


def _tool_calls(_: bool, row: Row, answer: Answer) -> Mismatch:
    if all(call["name"] and parse_arguments(call) is not None for call in answer.tool_calls):
        return None
    return "tool calls with a name and a JSON object as arguments", quote(answer.describe())


def _expected(_: bool, row: Row, answer: Answer) -> Mismatch:
    if row.expected_calls is not None and not SCORERS["tool_call"](row, answer):
        return quote(row.describe_expected()), quote(answer.describe())
    if not row.expected or any(contains_words(answer.text, words) for words in row.expected):
        return None
    return " or ".join(map(quote, row.expected)), quote(answer.describe())


def _contains(texts: tuple[str, ...], row: Row, answer: Answer) -> Mismatch:
    missing = [text for text in texts if text not in answer.text]
    return (f"text that contains {quote(missing[0])}", quote(answer.text)) if missing else None


def _regex(pattern: re.Pattern[str], row: Row, answer: Answer) -> Mismatch:
    return (
        None if pattern.search(answer.text) else (f"a match of {quote(pattern.pattern)}", quote(answer.text))
    )


def _json_schema(validator: Any, row: Row, answer: Answer) -> Mismatch:
    from jsonschema.exceptions import best_match
    from referencing.exceptions import Unresolvable

    try:
        error = best_match(validator.iter_errors(json.loads(answer.text, parse_constant=_reject_constant)))
    except (ValueError, RecursionError) as parse_error:
        return f"JSON ({parse_error})", quote(answer.text)
    except Unresolvable as missing:
        return "a self-contained schema", f"a $ref to {quote(missing.ref)}"
    if error is None:
        return None
    violation = f"{error.json_path}: {masked(error.message)[:MAX_QUOTED]}"
    return f"JSON that meets the schema ({violation})", quote(answer.text)


def _reject_constant(constant: str) -> None:
    raise ValueError(f"it has no {constant}")


def _finish_reason(reasons: tuple[str, ...], row: Row, answer: Answer) -> Mismatch:
    if answer.finish_reason in reasons:
        return None
    return f"the finish reason {' or '.join(reasons)}", f"{answer.finish_reason} after {quote(answer.text)}"


def _no_repetition(times: int, row: Row, answer: Answer) -> Mismatch:
    """Fail if a sequence repeats `times` times in a row, over at least 16 tokens and half the answer."""
    units: list[Any] = answer.token_ids or answer.text.split()
    min_length = max(_MIN_LOOP_LENGTH, len(units) / 2)
    for period in range(1, min(len(units) // times, _MAX_LOOP_PERIOD) + 1):
        length = longest = period
        for earlier, later in zip(units, units[period:], strict=False):
            length = length + 1 if earlier == later else period
            longest = max(longest, length)
        if longest >= max(min_length, times * period):
            return "no loop", f"the same {longest // period} times in a row in {quote(answer.text)}"
    return None


CHECKS: dict[str, Callable[[Any, Row, Answer], Mismatch]] = {
    "finite": _finite,
    "dimensions": _dimensions,
    "non_empty": _non_empty,
    "tool_calls": _tool_calls,
    "expected": _expected,
    "contains": _contains,
    "regex": _regex,
    "json_schema": _json_schema,
    "finish_reason": _finish_reason,
    "no_repetition": _no_repetition,
}
