"""The built-in scorers. Each says whether an answer is right, or returns None if it holds no answer."""

import json
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from matrixrun.cell.outputs import Answer
from matrixrun.cell.workload.inputs import Row

Scorer = Callable[[Row, Answer], Any]

_DECIMAL = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?"
# A hyphen after a word or a bracket is a subtraction or a range, and not a sign.
_NUMBER = (
    r"(?P<sign>(?<![\w)])-[$€£]?)?"
    rf"(?P<digits>(?:{_DECIMAL}|(?<![\w.])\.[0-9]+)"
    r"(?:[eE][-+]?[0-9]{1,3}\b)?)"
    rf"(?:/(?P<divisor>(?=[1-9]){_DECIMAL}|0\.0*[1-9][0-9]*))?"
)
_ANY_NUMBER = re.compile(_NUMBER)
_ONLY_A_NUMBER = re.compile(rf"[$€£]?{_NUMBER}[%.]?")
# GSM8K marks its result with ####, and so does Markdown a numbered heading, as in "#### 1. Add".
_MARKED_NUMBER = re.compile(rf"####\s*(?![0-9]+[.):][ \t]+\S)[$€£]?{_NUMBER}")
_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?[0-9]+)\}\{([0-9]+)\}")
_LATEX_MIXED_NUMBER = re.compile(r"(?<![0-9.,])([0-9]{1,9}) ?\\[dt]?frac\{([0-9]{1,9})\}\{([0-9]{1,9})\}")
_LATEX_THOUSANDS = re.compile(r"\{,\}|,\\!|(?<=[0-9])\\,(?=[0-9]{3}(?![0-9]))")
_UNIT_EXPONENT = re.compile(r"(?<=[A-Za-z}])\^(?:-?[0-9]+|\{-?[0-9]+\})")
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")

_LETTER = re.compile(r"\(?([A-Ja-j])[).:]{0,2}")
# "A" and "I" are also words, and so is a small letter that other words follow.
_OPTION_LETTER = r"([B-HJ](?!['’-]?\w)|[AI](?!['’-]?\w| (?!(?:is|because|as|since|and|or|but|which)\b)[a-z]))"
_STATED_LETTER = re.compile(
    rf"(?i:\banswer(?:\s+is:?|\s*:)\s*(?:option |choice )?)\(?(?:{_OPTION_LETTER}|([a-j])(?=[).]|\s*$))",
    re.MULTILINE,
)
_LEADING_LETTER = re.compile(r"\(?([A-J])[).:]\s")
_LONE_LETTER = re.compile(rf"(?<![\w°]){_OPTION_LETTER}")


def contains_words(text: str, words: str) -> bool:
    """Match whole words in any case, so "red" is not in "coloured". Chinese and the like match anywhere."""
    letter = r"[0-9a-z\u00df-\u00f6\u00f8-\u052f]"  # Digits, Latin, Greek and Cyrillic.
    text = " ".join(text.casefold().split())
    words = " ".join(words.casefold().split())
    is_letter = re.compile(letter).match
    start = text.find(words)
    while start >= 0:
        joins_before = start > 0 and is_letter(words[0]) and is_letter(text, start - 1)
        joins_after = is_letter(words[-1]) and is_letter(text, start + len(words))
        if not (joins_before or joins_after):
            return True
        start = text.find(words, start + 1)
    return False


def find_number(text: str) -> Decimal | None:
    """Return the first number after `####`, or else the one in the last `\\boxed{}`, or else the last."""
    text = _plain_numbers(text)
    if marked := _MARKED_NUMBER.search(text):
        return _value(marked)
    numbers = list(_ANY_NUMBER.finditer(_last_box(text)))
    return _value(numbers[-1]) if numbers else None


def expected_number(text: str) -> Decimal | None:
    """Return the number that the text is or marks as its result. A number among words is too unsure."""
    text = _plain_numbers(text).strip()
    found = _MARKED_NUMBER.search(text) or _ONLY_A_NUMBER.fullmatch(_last_box(text))
    return _value(found) if found else None


def find_letter(text: str) -> str | None:
    """Return the letter that an answer chooses, from A to J."""
    text = re.sub(r"[*$_`]", "", _LATEX_TEXT.sub(r"\1", _last_box(text))).strip()
    # A base model gives the letter first, and may then invent more questions with their answers.
    if first_line := expected_letter(text.partition("\n")[0]):
        return first_line
    if stated := _STATED_LETTER.findall(text):
        return "".join(stated[-1]).upper()
    if leading := _LEADING_LETTER.match(text):
        return leading[1]
    letters = set(_LONE_LETTER.findall(text))
    return letters.pop() if len(letters) == 1 else None


def expected_letter(text: str) -> str | None:
    found = _LETTER.fullmatch(text.strip())
    return found[1].upper() if found else None


def parse_arguments(call: Mapping[str, str]) -> dict[str, Any] | None:
    """Return the arguments of an answer's tool call, or None if they are not a JSON object."""
    try:
        # Servers send no text at all for a tool that has no parameters.
        arguments = json.loads(call["arguments"].strip() or "{}")
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def _exact(row: Row, answer: Answer) -> bool | None:
    text = _without_reasoning(answer.text).strip()
    return text in map(str.strip, row.expected) if text else None


def _contains(row: Row, answer: Answer) -> bool | None:
    text = _without_reasoning(answer.text).strip()
    return any(contains_words(text, words) for words in row.expected) if text else None


def _number(row: Row, answer: Answer) -> bool | None:
    number = find_number(_without_reasoning(answer.text))
    return None if number is None else number in map(expected_number, row.expected)


def _choice(row: Row, answer: Answer) -> bool | None:
    letter = find_letter(_without_reasoning(answer.text))
    return None if letter is None else letter in map(expected_letter, row.expected)


def _tool_call(row: Row, answer: Answer) -> bool | None:
    """Pair the calls with the expected ones, in any order."""
    # A call that is expected by name alone matches more, so it is paired last.
    wanted = sorted(row.expected_calls or (), key=lambda call: "arguments" not in call)
    if wanted and not answer.tool_calls:
        return None
    unpaired = [(call["name"], parse_arguments(call)) for call in answer.tool_calls]
    for call in wanted:
        for position, (name, arguments) in enumerate(unpaired):
            fits = arguments is not None and _same_json(arguments, call.get("arguments", arguments))
            if name == call["name"] and fits:
                del unpaired[position]
                break
        else:
            return False
    return not unpaired


def _same_json(one: Any, other: Any) -> bool:
    """Compare as JSON does, in which true is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same_json(one[name], other[name]) for name in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same_json, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _without_reasoning(text: str) -> str:
    """Return what follows a model's reasoning. If that was cut off, the model has not answered."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def _last_box(text: str) -> str:
    boxes: list[str] = _BOX.findall(text)
    return boxes[-1] if boxes else text


def _plain_numbers(text: str) -> str:
    """Write LaTeX's numbers as plain ones, and drop the exponents of units, as in m^2."""
    text = _LATEX_THOUSANDS.sub(",", text.replace("\N{MINUS SIGN}", "-").replace("\\$", "$"))
    text = _LATEX_FRACTION.sub(r"\1/\2", _LATEX_MIXED_NUMBER.sub(_improper_fraction, text))
    return _UNIT_EXPONENT.sub("", text)


def _improper_fraction(mixed: re.Match[str]) -> str:
    integer, numerator, denominator = map(int, mixed.groups())
    return f"{integer * denominator + numerator}/{denominator}"


def _value(number: re.Match[str]) -> Decimal:
    value = Decimal(("-" if number["sign"] else "") + number["digits"].replace(",", ""))
    return value / Decimal(number["divisor"].replace(",", "")) if number["divisor"] else value


SCORERS: dict[str, Scorer] = {
    "exact": _exact,
    "contains": _contains,
    "number": _number,
    "choice": _choice,
    "tool_call": _tool_call,
}
