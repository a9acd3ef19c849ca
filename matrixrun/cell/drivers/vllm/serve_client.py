"""A client of vLLM's OpenAI-compatible server. `http.client` ignores proxies, so it stays on loopback."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any

from matrixrun.cell.drivers.vllm import releases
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
_STANDARD_PARAMETERS = {"temperature", "max_tokens", "logprobs", "stream"}
_HEALTH_TIMEOUT = 2.0
_MAX_ERROR_LENGTH = 1000
# The server's stand-in for the -inf of a token that sampling forbids.
_FORBIDDEN_LOGPROB = -9999.0


class RequestRefused(Exception):
    """Raised when the server rejects a request with a status below 500."""


class InternalServerError(Exception):
    """Raised when the server fails. The log parser knows this name as a wrapper of the server's own error."""


class Client:
    """Sends requests to one server."""

    def __init__(self, port: int, api_key: str, on_progress: Callable[[], None]) -> None:
        self._port = port
        self._on_progress = on_progress  # Called whenever part of an answer arrives.
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {api_key}"}

    def is_healthy(self) -> bool:
        try:
            with self._request("/health", None, _HEALTH_TIMEOUT) as response:
                return response.status == 200
        except (OSError, HTTPException):
            return False

    def check_parameters(self, batch: Batch) -> None:
        """Reject unknown sampling parameters. The server would ignore them, and the cell would pass."""
        if not (to_check := _sampling_fields(batch).keys() - _STANDARD_PARAMETERS):
            return
        with self._request("/openapi.json", None) as response:
            if response.status != 200:
                return
            api = json.load(response)
        body = api["paths"].get(_PATHS[batch.task], {}).get("post", {}).get("requestBody")
        known = set(_property_names(api, body["content"]["application/json"]["schema"])) if body else set()
        if known and (unknown := sorted(to_check - known)):
            raise WorkloadError(
                f"workload.sampling.{unknown[0]}", f"{_PATHS[batch.task]} has no such parameter"
            )

    def send(self, batch: Batch, row: Row) -> Answer:
        body = build_request(batch, row)
        with self._request(_PATHS[batch.task], body) as response:
            if response.status != 200:
                text = response.read().decode(errors="replace")
                error_type = RequestRefused if response.status < 500 else InternalServerError
                raise error_type(f"row {row.number}: HTTP {response.status}: {_error_message(text)}")
            replies = self._read_stream(row, response) if body.get("stream") else [json.load(response)]
            answer = parse_answer(batch.task, row.number, replies)
        self._on_progress()
        return answer

    @contextmanager
    def _request(self, path: str, body: Any, timeout: float | None = None) -> Iterator[HTTPResponse]:
        with closing(HTTPConnection(HOST, self._port, timeout=timeout)) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
            connection.request(method, path, data, self._headers)
            with connection.getresponse() as response:
                yield response

    def _read_stream(self, row: Row, response: HTTPResponse) -> Iterator[dict[str, Any]]:
        for line in response:
            if not line.startswith(b"data:"):
                continue
            if (data := line[len(b"data:") :].strip()) == b"[DONE]":
                return
            event = json.loads(data)
            # The status was sent before the first token, so a later failure comes as an event.
            if "error" in event:
                raise InternalServerError(f"row {row.number}: in the stream: {_error_message(data.decode())}")
            self._on_progress()
            yield event
        raise InternalServerError(f"row {row.number}: the stream ended without [DONE]")


def build_request(batch: Batch, row: Row) -> dict[str, Any]:
    body = {**({"model": row.adapter} if row.adapter else {}), **_sampling_fields(batch)}
    prompt = list(row.tokens) or row.prompt
    if batch.task in POOLING:
        return {**body, "input": prompt}
    body["return_tokens_as_token_ids"] = True
    if not releases.lacks(releases.RETURN_TOKEN_IDS):
        body["return_token_ids"] = True
    elif body.get("logprobs") is None:
        body["logprobs"] = 0  # Such a server gives token ids only with their log-probabilities.
    if body.get("stream"):
        body["stream_options"] = {"include_usage": True, **body.get("stream_options", {})}
    if batch.task == "generate":
        return {**body, "prompt": prompt}
    if (top := body.pop("logprobs", None)) is not None:
        body |= {"logprobs": True, "top_logprobs": top}
    return {**body, "messages": row.conversation()}


def _sampling_fields(batch: Batch) -> dict[str, Any]:
    fields = dict(batch.sampling)
    if releases.lacks(releases.STRUCTURED_OUTPUTS):
        fields |= releases.guided_fields(fields.pop("structured_outputs", None) or {})
    return fields


def parse_answer(task: str, row: int, replies: Iterable[Mapping[str, Any]]) -> Answer:
    """Build an answer from the events of a stream, or from the one reply to a plain request."""
    text, finish_reason, prompt_tokens = "", None, None
    tokens: list[int] = []
    steps: list[list[list[float]]] = []
    for reply in replies:
        prompt_tokens = (reply.get("usage") or {}).get("prompt_tokens", prompt_tokens)
        if task in POOLING:
            (data,) = reply["data"]
            vectors = {"embedding": data.get("embedding"), "probabilities": data.get("probs")}
            return Answer(row=row, prompt_tokens=prompt_tokens, **vectors)
        for choice in reply["choices"]:
            message = choice.get("message") or choice.get("delta") or {}
            text += choice.get("text") or message.get("content") or ""
            tokens += choice.get("token_ids") or _sampled_tokens(choice.get("logprobs") or {})
            steps += _top_logprobs(choice.get("logprobs") or {})
            finish_reason = choice.get("finish_reason") or finish_reason
    return Answer(
        row=row,
        text=text,
        finish_reason=finish_reason,
        prompt_tokens=prompt_tokens,
        token_ids=tokens,
        top_logprobs=steps or None,
    )


def _sampled_tokens(logprobs: Mapping[str, Any]) -> list[int]:
    """Return the ids of the generated tokens, from the completions format or the chat format."""
    names = logprobs.get("tokens") or [step["token"] for step in logprobs.get("content") or ()]
    return [int(name.removeprefix("token_id:")) for name in names]


def _top_logprobs(logprobs: Mapping[str, Any]) -> Iterator[list[list[float]]]:
    """Yield each token's `[id, logprob]` pairs, from the completions format or the chat format."""
    chat_steps = (
        {entry["token"]: entry["logprob"] for entry in (step, *step["top_logprobs"])}
        for step in logprobs.get("content") or ()
    )
    for step in logprobs.get("top_logprobs") or chat_steps:
        pairs = [[int(name.removeprefix("token_id:")), value] for name, value in (step or {}).items()]
        yield sorted((pair for pair in pairs if pair[1] > _FORBIDDEN_LOGPROB), key=lambda pair: -pair[1])


def _property_names(api: Mapping[str, Any], schema: Mapping[str, Any]) -> Iterator[str]:
    """Yield the names of the properties that an OpenAPI schema allows."""
    if reference := schema.get("$ref"):
        schema = api["components"]["schemas"][reference.rpartition("/")[2]]
    yield from schema.get("properties", ())
    for option in schema.get("anyOf", ()):
        yield from _property_names(api, option)


def _error_message(text: str) -> str:
    try:
        text = str(json.loads(text)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        text = text.strip()
    return text[:_MAX_ERROR_LENGTH]
