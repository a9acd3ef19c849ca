"""The inputs of a model: a row, and a batch of rows."""

import base64
import json
import mimetypes
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

URL_PREFIXES = ("data:", "http://", "https://")


@dataclass(frozen=True, kw_only=True)
class Row:
    """One input of a workload: a prompt or a conversation."""

    number: int = 0  # Counts from 1, through all of a cell's batches.
    prompt: str | None = None
    messages: list[dict[str, Any]] = field(default_factory=list)  # The messages before the prompt.
    images: tuple[str, ...] = ()  # Files or URLs.
    tokens: tuple[int, ...] = ()  # A prompt as token ids, in place of `prompt`.
    adapter: str | None = None  # A LoRA adapter.
    expected: tuple[str, ...] = ()  # The answer must contain one of these.
    # The tool calls that the answer must make, as `{name, arguments}`. Without `arguments`, any will do.
    expected_calls: tuple[dict[str, Any], ...] | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)  # Its own parameters, such as `tools`.
    # A later turn follows the row before it, whose answer is put into `messages` when the turn is sent.
    turn: int = 1
    question_start: int = 0  # Where the row's own text starts in `prompt`, after the few-shot examples.
    is_scored: bool = True  # False for a row that is sent only for the sake of another.

    @property
    def asked(self) -> str:
        """A key that is equal for rows with the same input, whatever their adapters."""
        return repr((self.prompt, self.messages, self.images, self.tokens, self.sampling))

    def conversation(self) -> list[dict[str, Any]]:
        """Return the row as messages in OpenAI's chat format."""
        if self.prompt is None:
            return self.messages
        parts = [{"type": "image_url", "image_url": {"url": _image_url(image)}} for image in self.images]
        content = [*parts, {"type": "text", "text": self.prompt}] if parts else self.prompt
        return [*self.messages, {"role": "user", "content": content}]

    def question(self) -> str:
        """Return the prompt or the last message as text, for an error message."""
        if self.prompt is not None:
            return self.prompt[self.question_start :]
        if self.tokens:
            return f"{len(self.tokens)} token ids from {self.tokens[0]}"
        content = self.messages[-1].get("content")
        if isinstance(content, list):
            return " ".join(
                str(part["text"]) for part in content if isinstance(part, dict) and "text" in part
            )
        return str(content)

    def describe_expected(self) -> str:
        if self.expected_calls is None:
            return " or ".join(self.expected)
        return " ".join(map(_describe_call, self.expected_calls)) or "no tool call"


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Rows that are sent to the engine together."""

    task: str
    phase: int  # Counts from 1.
    rows: tuple[Row, ...]
    # vLLM's sampling parameters as JSON, with any constraint as `structured_outputs: {json|regex|choice}`.
    # For the tasks in POOLING these are pooling parameters, and have no defaults.
    sampling: Mapping[str, Any]
    notes: tuple[str, ...] = ()  # Sentences on what the data has and the rows leave out.

    def sampling_for(self, row: Row) -> Mapping[str, Any]:
        """Return the parameters of one row's request. The row's own replace those of the batch."""
        return {**self.sampling, **row.sampling} if row.sampling else self.sampling

    def answer_count(self, row: Row) -> int:
        count: int = self.sampling_for(row).get("n", 1)
        return count


def _describe_call(call: Mapping[str, Any]) -> str:
    arguments = json.dumps(call["arguments"], ensure_ascii=False) if "arguments" in call else "..."
    return f"{call['name']}({arguments})"


def _image_url(image: str) -> str:
    """Return a URL as it is, and a file as a data URL."""
    if image.startswith(URL_PREFIXES):
        return image
    encoded = base64.b64encode(Path(image).expanduser().read_bytes()).decode()
    return f"data:{mimetypes.guess_type(image)[0] or 'image/png'};base64,{encoded}"
