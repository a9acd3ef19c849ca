"""Reads a server's replies: the events of a stream, the answers in them, and its errors."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from matrixrun.cell.outputs import Answer
from matrixrun.cell.workload.rows import POOLING

Event = Mapping[str, Any]  # An event of a stream, or the one reply to a plain request.

_MAX_ERROR_LENGTH = 1000
# vLLM's stand-in for the -inf of a token that sampling forbids.
_FORBIDDEN_LOGPROB = -9999.0
_TOKEN_ID = "token_id:"
_TOKEN_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")


class RequestRefused(Exception):
    """Raised when the server rejects a request with a status below 500."""


class InternalServerError(Exception):
    """Raised when the server fails. The log parser knows this name as a wrapper of the server's own error."""


class Stream:
    """Collects server-sent events, and the times at which tokens arrived."""

    def __init__(self, on_progress: Callable[[], None]) -> None:
        self.events: list[Event] = []
        self.token_times: list[float] = []
        self.last_choice_time = 0.0  # The event with the usage, and `[DONE]`, come after the answer.
        self._on_progress = on_progress
        self._pending = b""
        self._done = False

    def receive(self, data: bytes, now: float) -> None:
        *lines, self._pending = (self._pending + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._read_event(line[len(b"data:") :].strip(), now)
            elif line.startswith(b"error:"):  # llama.cpp's form.
                raise InternalServerError(f"in the stream: {error_message(line[len(b'error:') :])}")

    def finish(self, now: float) -> None:
        self.receive(b"\n", now)
        if not self._done:
            raise InternalServerError("the stream ended without [DONE]")

    def _read_event(self, data: bytes, now: float) -> None:
        if data == b"[DONE]":
            self._done = True
        elif data:
            event = parse_event(data, "in the stream")
            self.events.append(event)
            if choices := event.get("choices"):
                self.last_choice_time = now
                self._on_progress()
                if _has_token(choices[0]):
                    self.token_times.append(now)


def parse_event(data: bytes, where: str) -> Event:
    try:
        event = json.loads(data.decode(errors="replace"))
    except ValueError:
        event = None
    if not isinstance(event, dict):
        raise InternalServerError(f"{where}: expected a JSON object, found {error_message(data)!r}")
    # The status is sent before the first token, so a later failure comes under status 200.
    if event.get("error") or event.get("object") == "error":
        raise InternalServerError(f"{where}: {error_message(data)}")
    return event


def error_message(body: bytes) -> str:
    """Return the message in an error of OpenAI's form, or else the whole text, on one line."""
    text = body.decode(errors="replace")
    try:
        reply = json.loads(text)
        text = str(reply.get("error", reply)["message"])
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    return " ".join(text.split())[:_MAX_ERROR_LENGTH]


def read_usage(events: Iterable[Event], name: str) -> int | None:
    """Return a count of tokens from the last event that has it."""
    counts = ((event.get("usage") or {}).get(name) for event in events)
    return next(reversed([int(count) for count in counts if count is not None]), None)


def parse_answers(task: str, row: int, events: list[Event]) -> list[Answer]:
    """Return an answer for each choice. There are several if `n` is above 1."""
    prompt_tokens = read_usage(events, "prompt_tokens")
    if task in POOLING:
        (data,) = events[0]["data"]
        vectors = {"embedding": data.get("embedding"), "probabilities": data.get("probs")}
        return [Answer(row=row, prompt_tokens=prompt_tokens, **vectors)]
    pieces: dict[int, list[Event]] = {}
    for event in events:
        for choice in event.get("choices") or ():
            pieces.setdefault(choice.get("index") or 0, []).append(choice)
    if not pieces:
        raise InternalServerError("the reply has no choices")
    return [
        Answer(
            row=row,
            index=index,
            prompt_tokens=prompt_tokens,
            # vLLM puts these on each choice of a completion, and at the top level of a chat.
            prompt_logprobs=_prompt_logprobs(choices[0]) or _prompt_logprobs(events[0]),
            **_join_pieces(choices),
        )
        for index, choices in sorted(pieces.items())
    ]


def _has_token(choice: Event) -> bool:
    """Whether an event holds a token. A chat's stream opens with one that has only the role."""
    if choice.get("text") or choice.get("token_ids"):
        return True
    return any(map((choice.get("delta") or {}).get, _TOKEN_FIELDS))


def _join_pieces(choices: Iterable[Event]) -> dict[str, Any]:
    text, finish_reason = "", None
    tokens: list[int] = []
    steps: list[list[list[float]]] = []
    calls: dict[int, dict[str, str]] = {}
    for choice in choices:
        message, logprobs = choice.get("message") or choice.get("delta") or {}, choice.get("logprobs")
        text += choice.get("text") or message.get("content") or ""
        finish_reason = choice.get("finish_reason") or finish_reason
        tokens += choice.get("token_ids") or (_sampled_tokens(logprobs) if logprobs else ())
        if logprobs:
            steps += _top_logprobs(logprobs)
        for position, piece in enumerate(message.get("tool_calls") or ()):
            call = calls.setdefault(piece.get("index", position), {"name": "", "arguments": ""})
            for name in call:
                value = (piece.get("function") or {}).get(name) or ""
                call[name] += value if isinstance(value, str) else json.dumps(value)
    if finish_reason in ("abort", "error"):
        raise InternalServerError(f"the server ended the answer with the finish reason {finish_reason!r}")
    return {
        "text": text,
        "finish_reason": finish_reason,
        "token_ids": tokens,
        "top_logprobs": steps if any(steps) else None,
        "tool_calls": list(calls.values()),
    }


def _token_id(entry: Event) -> int | None:
    """Return a token's id, which vLLM puts in its name and llama.cpp beside it. OpenAI's API has none."""
    name = entry["token"].removeprefix(_TOKEN_ID)
    return int(name) if name != entry["token"] else entry.get("id")


def _sampled_tokens(logprobs: Event) -> list[int]:
    """Return the ids of the generated tokens, from the completions format or the chat format."""
    entries = logprobs.get("content") or [{"token": name} for name in logprobs.get("tokens") or ()]
    return [token for token in map(_token_id, entries) if token is not None]


def _top_logprobs(logprobs: Event) -> Iterator[list[list[float]]]:
    """Yield each token's `[id, logprob]` pairs, from the completions format or the chat format."""
    steps = [[step, *(step.get("top_logprobs") or ())] for step in logprobs.get("content") or ()] or [
        [{"token": name, "logprob": value} for name, value in (step or {}).items()]
        for step in logprobs.get("top_logprobs") or ()
    ]
    for entries in steps:
        values = {_token_id(entry): entry["logprob"] for entry in entries if entry["logprob"] is not None}
        pairs = [[id, value] for id, value in values.items() if id is not None and value > _FORBIDDEN_LOGPROB]
        yield sorted(pairs, key=lambda pair: -pair[1])


def _prompt_logprobs(holder: Event) -> list[float | None] | None:
    """Return the log-probability of each of the prompt's tokens, which vLLM lists before its rivals."""
    if not (steps := holder.get("prompt_logprobs")):
        return None
    return [next(iter(step.values()))["logprob"] if step else None for step in steps]
