"""Writes and reads `outputs.jsonl`, which holds one answer of a model on each line."""

import json
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

FILE = "outputs.jsonl"
FORMAT = 1
_VECTOR_FIELDS = ("embedding", "probabilities")
# Most answers lack these fields, so a line has them only when they are set.
_OPTIONAL_FIELDS = ("index", "tool_calls", "prompt_logprobs")


@dataclass(frozen=True, kw_only=True)
class Answer:
    """A model's output for one row."""

    row: int  # The row's number.
    text: str = ""  # For the task `classify`, the most likely label.
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    token_ids: list[int] = field(default_factory=list)
    # For each generated token, pairs of `[id, logprob]`, the most likely first.
    top_logprobs: list[list[list[float]]] | None = None
    embedding: list[float] | None = None  # For the task `embed`.
    probabilities: list[float] | None = None  # For the task `classify`.
    index: int = 0  # Which of the row's `n` answers this is, from 0.
    # Each call is `{name, arguments}`, with the arguments as the JSON text that the engine gave.
    tool_calls: list[dict[str, str]] = field(default_factory=list)
    # The log-probability of each of the prompt's tokens. The first has none.
    prompt_logprobs: list[float | None] | None = None

    def with_tool_calls(self, text: str, calls: list[dict[str, str]]) -> "Answer":
        """Return the answer as a server gives it, once a parser has divided its text."""
        reason = "tool_calls" if self.finish_reason == "stop" else self.finish_reason
        return replace(self, text=text, tool_calls=calls, finish_reason=reason)

    def describe(self) -> str:
        """Return the text and the tool calls, for a message or a report."""
        calls = [f"{call['name']}({call['arguments']})" for call in self.tool_calls]
        return " ".join([self.text, *calls] if self.text else calls)

    @property
    def vector(self) -> list[float]:
        return self.embedding or self.probabilities or []

    def cosine(self, other: "Answer") -> float:
        """Return the cosine similarity, or NaN if the vectors differ in size or one is zero."""
        # A single score has no direction, so it is read as the probabilities of yes and of no.
        left, right = ([v[0], 1 - v[0]] if len(v) == 1 else v for v in (self.vector, other.vector))
        if len(left) != len(right) or not (norms := math.hypot(*left) * math.hypot(*right)):
            return math.nan
        return sum(a * b for a, b in zip(left, right, strict=True)) / norms


_FIELD_NAMES = tuple(entry.name for entry in fields(Answer))


def begin() -> Path:
    """Create an empty outputs file, and return the attempt's folder that holds it."""
    out = Path(os.environ["MATRIXRUN_OUT"])
    out.mkdir(parents=True, exist_ok=True)
    (out / FILE).write_bytes(b"")
    return out


def append(out: Path, answers: Iterable[Answer], *, phase: int, replica: int) -> None:
    # The file is unbuffered, so that a line is one write and replicas can share the file.
    with (out / FILE).open("ab", buffering=0) as file:
        for answer in answers:
            stored = {"format": FORMAT, "phase": phase, "replica": replica, **vars(answer)}
            for name in _OPTIONAL_FIELDS:
                if not stored[name]:
                    del stored[name]
            for name in (*_VECTOR_FIELDS, "prompt_logprobs"):
                if stored.get(name):  # JSON has no NaN or infinity.
                    stored[name] = [x if x is not None and math.isfinite(x) else None for x in stored[name]]
            file.write(json.dumps(stored).encode() + b"\n")


def read(out: Path, unmask: Callable[[str], str] = str) -> list[Answer]:
    """Return the answers in row order. Raise OSError, or ValueError for damage or another format.

    `unmask` puts back the secrets that the node masked in a line.
    """
    answers = []
    with (out / FILE).open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                answers.append(_parse_answer(json.loads(unmask(line.decode()))))
            except (ValueError, KeyError, TypeError, RecursionError, OverflowError) as error:
                raise ValueError(f"line {number} is not an answer of format {FORMAT}: {error}") from None
    return sorted(answers, key=lambda answer: (answer.row, answer.index))


def _parse_answer(stored: Any) -> Answer:
    """Check and convert one line. Any driver may have written it, and its readers rely on the types."""
    if stored["format"] != FORMAT:
        raise ValueError(f"its format is {stored['format']!r}")
    if not (isinstance(stored["row"], int) and isinstance(stored["text"], str)):
        raise ValueError("its row or text has the wrong type")
    values = {name: stored[name] for name in _FIELD_NAMES if stored.get(name) is not None}
    values["index"] = int(values.get("index", 0))
    values["tool_calls"] = [_parse_call(call) for call in values.get("tool_calls", ())]
    if "prompt_logprobs" in values:
        values["prompt_logprobs"] = [None if p is None else float(p) for p in values["prompt_logprobs"]]
    values["token_ids"] = [int(token) for token in values.get("token_ids", ())]
    if "top_logprobs" in values:
        values["top_logprobs"] = [
            [[int(token), float(p)] for token, p in top] for top in values["top_logprobs"]
        ]
    for name in _VECTOR_FIELDS:
        if name in values:
            values[name] = [math.nan if x is None else float(x) for x in values[name]]
    return Answer(**values)


def _parse_call(stored: Any) -> dict[str, str]:
    if not (isinstance(stored["name"], str) and isinstance(stored["arguments"], str)):
        raise ValueError("the name and the arguments of a tool call must be text")
    return {"name": stored["name"], "arguments": stored["arguments"]}
