"""`outputs.jsonl`: a model's answers, one a line, as the cell writes them and the checks read them."""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

FILE = "outputs.jsonl"
FORMAT = 1
_VECTORS = ("embedding", "probabilities")


@dataclass(frozen=True, kw_only=True)
class Answer:
    """`row` is the row's number. `top_logprobs` has, for each token, the likeliest `[id, logprob]` first.

    The task `embed` gives `embedding`. `classify` gives `probabilities`, and the likeliest label as `text`.
    """

    row: int
    text: str = ""
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    token_ids: list[int] = field(default_factory=list)
    top_logprobs: list[list[list[float]]] | None = None
    embedding: list[float] | None = None
    probabilities: list[float] | None = None

    @property
    def vector(self) -> list[float]:
        return self.embedding or self.probabilities or []

    def cosine(self, other: "Answer") -> float:
        """NaN where the vectors have no angle between them."""
        # One score has no direction, so it is read as the chances of yes and of no.
        one, two = ([v[0], 1 - v[0]] if len(v) == 1 else v for v in (self.vector, other.vector))
        if len(one) != len(two) or not (lengths := math.hypot(*one) * math.hypot(*two)):
            return math.nan
        return sum(a * b for a, b in zip(one, two, strict=True)) / lengths


def begin() -> Path:
    """The attempt's folder, with no answer in it yet."""
    out = Path(os.environ["MATRIXRUN_OUT"])
    out.mkdir(parents=True, exist_ok=True)
    (out / FILE).write_bytes(b"")
    return out


def append(out: Path, answers: Iterable[Answer], *, phase: int, replica: int) -> None:
    # Unbuffered, so that a line is one write and replicas can share the file.
    with (out / FILE).open("ab", buffering=0) as file:
        for answer in answers:
            stored = {"format": FORMAT, "phase": phase, "replica": replica, **vars(answer)}
            for name in _VECTORS:
                if stored[name]:  # JSON has no NaN or infinity.
                    stored[name] = [x if x is not None and math.isfinite(x) else None for x in stored[name]]
            file.write(json.dumps(stored).encode() + b"\n")


def read(out: Path) -> list[Answer]:
    """The answers by row. Raises OSError, or ValueError for a file that is damaged or of another format."""
    answers = []
    with (out / FILE).open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                answers.append(_answer(json.loads(line)))
            except (ValueError, KeyError, TypeError, RecursionError, OverflowError) as error:
                raise ValueError(f"line {number} is not an answer of format {FORMAT}: {error}") from None
    return sorted(answers, key=lambda answer: answer.row)


def _answer(stored: Any) -> Answer:
    """Any driver may have written it, so nothing that reads an answer has to doubt its types."""
    if stored["format"] != FORMAT:
        raise ValueError(f"its format is {stored['format']!r}")
    if not (isinstance(stored["row"], int) and isinstance(stored["text"], str)):
        raise ValueError("its row or text has the wrong type")
    values = {each.name: stored[each.name] for each in fields(Answer) if stored.get(each.name) is not None}
    values["token_ids"] = [int(token) for token in values.get("token_ids", ())]
    if "top_logprobs" in values:
        values["top_logprobs"] = [[[int(t), float(p)] for t, p in top] for top in values["top_logprobs"]]
    for name in _VECTORS:
        if name in values:
            values[name] = [math.nan if x is None else float(x) for x in values[name]]
    return Answer(**values)
