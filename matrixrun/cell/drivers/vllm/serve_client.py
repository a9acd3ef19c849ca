"""Asks vLLM's OpenAI-compatible server. `http.client` knows no proxies, so nothing leaves loopback."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any

from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.outputs import Answer
from matrixrun.cell.workload.rows import POOLING, Batch, Row

HOST = "127.0.0.1"
_PATHS = {
    "generate": "/v1/completions",
    "chat": "/v1/chat/completions",
    "embed": "/v1/embeddings",
    "classify": "/classify",
}
_SURELY_KNOWN = {"temperature", "max_tokens", "logprobs", "stream"}
_HEALTH_SECONDS = 2.0
_SHOWN_CHARACTERS = 1000
# The server's stand-in for the -inf of a token that sampling forbids.
_FORBIDDEN = -9999.0


class RequestRefused(Exception):
    """The server found fault with a request."""


class InternalServerError(Exception):
    """The server failed at a request. By this name it gives way to the error that the server logged."""


class Client:
    """`alive` is called whenever a part of an answer arrives."""

    def __init__(self, port: int, key: str, alive: Callable[[], None]) -> None:
        self._port, self._alive = port, alive
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}

    def is_healthy(self) -> bool:
        try:
            with self._request("/health", None, _HEALTH_SECONDS) as response:
                return response.status == 200
        except (OSError, HTTPException):
            return False

    def require_known(self, batch: Batch) -> None:
        """The server ignores a parameter that it does not know, and the cell would pass without it."""
        if not (doubtful := batch.sampling.keys() - _SURELY_KNOWN):
            return
        with self._request("/openapi.json", None) as response:
            if response.status != 200:
                return
            api = json.load(response)
        body = api["paths"].get(_PATHS[batch.task], {}).get("post", {}).get("requestBody")
        known = set(_properties(api, body["content"]["application/json"]["schema"])) if body else set()
        if known and (unknown := sorted(doubtful - known)):
            raise WorkloadError(
                f"workload.sampling.{unknown[0]}", f"{_PATHS[batch.task]} has no such parameter"
            )

    def ask(self, batch: Batch, row: Row) -> Answer:
        body = build_request(batch, row)
        with self._request(_PATHS[batch.task], body) as response:
            if response.status != 200:
                text = response.read().decode(errors="replace")
                kind = RequestRefused if response.status < 500 else InternalServerError
                raise kind(f"row {row.number}: HTTP {response.status}: {_complaint(text)}")
            replies = self._events(row, response) if body.get("stream") else [json.load(response)]
            answer = parse_answer(batch.task, row.number, replies)
        self._alive()
        return answer

    @contextmanager
    def _request(self, path: str, body: Any, seconds: float | None = None) -> Iterator[HTTPResponse]:
        with closing(HTTPConnection(HOST, self._port, timeout=seconds)) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
            connection.request(method, path, data, self._headers)
            with connection.getresponse() as response:
                yield response

    def _events(self, row: Row, response: HTTPResponse) -> Iterator[dict[str, Any]]:
        for line in response:
            if not line.startswith(b"data:"):
                continue
            if (data := line[len(b"data:") :].strip()) == b"[DONE]":
                return
            event = json.loads(data)
            # The status was sent before the first token, so a later failure comes as an event.
            if "error" in event:
                raise InternalServerError(f"row {row.number}: in the stream: {_complaint(data.decode())}")
            self._alive()
            yield event
        raise InternalServerError(f"row {row.number}: the stream ended without [DONE]")


def build_request(batch: Batch, row: Row) -> dict[str, Any]:
    body = {**({"model": row.adapter} if row.adapter else {}), **batch.sampling}
    prompt = list(row.tokens) or row.prompt
    if batch.task in POOLING:
        return {**body, "input": prompt}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    if body.get("stream"):
        body["stream_options"] = {"include_usage": True, **body.get("stream_options", {})}
    if batch.task == "generate":
        return {**body, "prompt": prompt}
    if (top := body.pop("logprobs", None)) is not None:
        body |= {"logprobs": True, "top_logprobs": top}
    return {**body, "messages": row.conversation()}


def parse_answer(task: str, row: int, replies: Iterable[Mapping[str, Any]]) -> Answer:
    """`replies` are the events of a stream, or the one reply of a plain request."""
    text, reason, read = "", None, None
    tokens: list[int] = []
    steps: list[list[list[float]]] = []
    for reply in replies:
        read = (reply.get("usage") or {}).get("prompt_tokens", read)
        if task in POOLING:
            (data,) = reply["data"]
            vectors = {"embedding": data.get("embedding"), "probabilities": data.get("probs")}
            return Answer(row=row, prompt_tokens=read, **vectors)
        for choice in reply["choices"]:
            message = choice.get("message") or choice.get("delta") or {}
            text += choice.get("text") or message.get("content") or ""
            tokens += choice.get("token_ids") or []
            steps += _steps(choice.get("logprobs") or {})
            reason = choice.get("finish_reason") or reason
    return Answer(
        row=row,
        text=text,
        finish_reason=reason,
        prompt_tokens=read,
        token_ids=tokens,
        top_logprobs=steps or None,
    )


def _steps(logprobs: Mapping[str, Any]) -> Iterator[list[list[float]]]:
    of_chat = (
        {each["token"]: each["logprob"] for each in (step, *step["top_logprobs"])}
        for step in logprobs.get("content") or ()
    )
    for step in logprobs.get("top_logprobs") or of_chat:
        pairs = [[int(name.removeprefix("token_id:")), value] for name, value in (step or {}).items()]
        yield sorted((pair for pair in pairs if pair[1] > _FORBIDDEN), key=lambda pair: -pair[1])


def _properties(api: Mapping[str, Any], schema: Mapping[str, Any]) -> Iterator[str]:
    if reference := schema.get("$ref"):
        schema = api["components"]["schemas"][reference.rpartition("/")[2]]
    yield from schema.get("properties", ())
    for option in schema.get("anyOf", ()):
        yield from _properties(api, option)


def _complaint(text: str) -> str:
    try:
        text = str(json.loads(text)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        text = text.strip()
    return text[:_SHOWN_CHARACTERS]
