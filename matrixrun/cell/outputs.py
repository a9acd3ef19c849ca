"""`outputs.jsonl`: a model's answers, one a line, as the cell writes them and the checks read them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path

FILE = "outputs.jsonl"
FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Answer:
    """`row` is the row's number. `top_logprobs` has, for each token, the likeliest `[id, logprob]` first."""

    row: int
    text: str
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    token_ids: list[int] = field(default_factory=list)
    top_logprobs: list[list[list[float]]] | None = None


def append(out: Path, answers: Iterable[Answer], *, phase: int, replica: int) -> None:
    # Unbuffered, so that a line is one write and replicas can share the file.
    with (out / FILE).open("ab", buffering=0) as file:
        for answer in answers:
            line = json.dumps({"format": FORMAT, "phase": phase, "replica": replica, **vars(answer)})
            file.write(line.encode() + b"\n")


def read(out: Path) -> list[Answer]:
    """The answers by row. Raises OSError, or ValueError for a file that is damaged or of another format."""
    names = [each.name for each in fields(Answer)]
    answers = []
    with (out / FILE).open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                stored = json.loads(line)
                if stored["format"] != FORMAT:
                    raise ValueError(f"its format is {stored['format']!r}")
                answer = Answer(**{name: stored[name] for name in names if name in stored})
                if not (isinstance(answer.row, int) and isinstance(answer.text, str)):
                    raise ValueError("its row or text has the wrong type")
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"line {number} is not an answer of format {FORMAT}: {error}") from None
            answers.append(answer)
    return sorted(answers, key=lambda answer: answer.row)
