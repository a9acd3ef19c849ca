"""Builds the table of a cell's answers: each beside its prompt and the baseline cell's answer."""

from collections.abc import Mapping
from typing import Any

from matrixrun.cell.outputs import Answer
from matrixrun.core.masking import Secrets
from matrixrun.core.plural import plural
from matrixrun.report.text import clean_text, shorten
from matrixrun.results.checks.comparison import (
    Answers,
    Difference,
    common_prefix_length,
    earlier_turn_differs,
    explain_difference,
)
from matrixrun.results.checks.prompts import Prompt
from matrixrun.results.checks.settings import Checks

_MAX_ROWS, _MAX_LENGTH = 20, 600
_CONTEXT_CHARACTERS = 200
_NUMBERS_OF_A_VECTOR = 4
_AFTER_ANOTHER_ANSWER = Difference(True, "It is not compared, because an earlier turn had another answer.")


def answer_table(
    own: Answers, baseline: Answers, prompts: Mapping[int, Prompt], checks: Checks, secrets: Secrets
) -> dict[str, Any]:
    """Return the first rows. Those that disagree with the baseline lead, and then those that only differ."""
    keys = sorted({*own, *baseline})
    differences = _differences(own, baseline, prompts, checks) if baseline else {}
    keys.sort(key=lambda key: (key not in differences, key in differences and differences[key].agrees))
    has_several = any(index for _, index in keys)
    rows = []
    for key in keys[:_MAX_ROWS]:
        number, index = key
        row: dict[str, Any] = {"number": f"{number}.{index + 1}" if has_several else str(number)}
        row["answer"], row["baseline"] = _excerpts(own.get(key), baseline.get(key), secrets)
        if prompt := prompts.get(number):
            row["prompt"], row["expected"] = (
                _display(text, secrets) for text in (prompt.text, prompt.expected)
            )
        if difference := differences.get(key):
            row["difference"] = {"agrees": difference.agrees, "reason": _display(difference.reason, secrets)}
        rows.append(row)
    return {"rows": rows, "total": len(keys), "compared": bool(baseline)}


def _differences(
    own: Answers, baseline: Answers, prompts: Mapping[int, Prompt], checks: Checks
) -> dict[tuple[int, int], Difference]:
    differences = {}
    for key in own.keys() | baseline.keys():
        if difference := explain_difference(checks, own.get(key), baseline.get(key)):
            number, _ = key
            turn = prompts[number].turn if number in prompts else 1
            asked_otherwise = earlier_turn_differs(own, baseline, number, turn)
            differences[key] = _AFTER_ANOTHER_ANSWER if asked_otherwise else difference
    return differences


def _excerpts(own: Answer | None, baseline: Answer | None, secrets: Secrets) -> list[str | None]:
    """Return both answers as text. Long ones that differ start shortly before the first difference."""
    texts = [None if answer is None else secrets.mask(_describe(answer)) for answer in (own, baseline)]
    one, other = texts
    if one and other and one != other:
        start = common_prefix_length(one, other) - _CONTEXT_CHARACTERS
        if start > 0 and max(len(one), len(other)) > _MAX_LENGTH:
            texts = [f"... {text[start:]}" for text in (one, other)]
    return [text and clean_text(shorten(text, _MAX_LENGTH)) for text in texts]


def _describe(answer: Answer) -> str:
    if not (vector := answer.vector):
        return answer.describe()
    numbers = [f"{number:.4g}" for number in vector[:_NUMBERS_OF_A_VECTOR]]
    if rest := len(vector[_NUMBERS_OF_A_VECTOR:]):
        numbers.append(f"and {plural(rest, 'more number')}")
    return f"{answer.text} [{', '.join(numbers)}]".lstrip()


def _display(text: str, secrets: Secrets) -> str:
    return clean_text(shorten(secrets.mask(text), _MAX_LENGTH))
