"""Builds the requests of OpenAI's API, with the extensions that a server is known to have."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from matrixrun.cell.drivers.openai.server import Server
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.workload.rows import POOLING, Batch, Row

_ENDPOINTS = {"generate": "/completions", "chat": "/chat/completions", "embed": "/embeddings"}
_STANDARD_PARAMETERS = {"temperature", "max_tokens", "logprobs", "stream"}
# These fields of vLLM make it give token ids, which `compare` needs to recognize a near tie.
_TOKEN_ID_FIELDS = ("return_tokens_as_token_ids", "return_token_ids")


class Api:
    """The endpoint of one task on one server. Its fields are known if it publishes an OpenAPI schema."""

    def __init__(self, server: Server, task: str, model: str | None) -> None:
        address = server.address
        self.path = address.base + _ENDPOINTS[task] if task in _ENDPOINTS else f"{address.root}/{task}"
        self._task, self.model = task, model
        self.fields = _read_fields(
            server.read_optional("/openapi.json"), self.path.removeprefix(address.root)
        )

    def check_parameters(self, batch: Batch) -> None:
        """Reject unknown sampling parameters. The server would ignore them, and the cell would pass."""
        names = {name for row in batch.rows for name in self.translate(batch.sampling_for(row))}
        if self.fields and (unknown := sorted(names - self.fields - _STANDARD_PARAMETERS)):
            raise WorkloadError(f"workload.sampling.{unknown[0]}", f"{self.path} has no such parameter")

    def build_request(self, row: Row, sampling: Mapping[str, Any]) -> dict[str, Any]:
        model = row.adapter or self.model
        body = {**({"model": model} if model else {}), **self.translate(sampling)}
        prompt = list(row.tokens) or row.prompt
        if self._task in POOLING:
            return {**body, "input": prompt}
        body |= self.token_id_fields(body)
        if body.get("stream"):
            body["stream_options"] = {"include_usage": True, **body.get("stream_options", {})}
        if self._task == "generate":
            return {**body, "prompt": prompt}
        if (top := body.pop("logprobs", None)) is not None and top is not False:
            body = {"top_logprobs": int(top), **body, "logprobs": True}
        return {**body, "messages": row.conversation()}

    def translate(self, sampling: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields for these sampling parameters. OpenAI's API has its own form of a JSON schema."""
        fields = dict(sampling)
        structure = fields.get("structured_outputs") or {}
        if "structured_outputs" not in self.fields and (response_format := _response_format(structure)):
            del fields["structured_outputs"]
            fields["response_format"] = response_format
        return fields

    def token_id_fields(self, body: Mapping[str, Any]) -> dict[str, Any]:
        return {name: True for name in _TOKEN_ID_FIELDS if name in self.fields}


def _response_format(structure: Mapping[str, Any]) -> dict[str, Any] | None:
    if schema := structure.get("json"):
        schema = json.loads(schema) if isinstance(schema, str) else schema
        return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return {"type": "json_object"} if structure.get("json_object") else None


def _read_fields(document: bytes, path: str) -> frozenset[str]:
    """Return the fields of an endpoint's request, or none if the document does not describe them."""
    try:
        api = json.loads(document)
        schema = api["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        return frozenset(_property_names(api, schema))
    except (ValueError, KeyError, TypeError):
        return frozenset()


def _property_names(api: Mapping[str, Any], schema: Mapping[str, Any]) -> Iterator[str]:
    """Yield the names of the properties that an OpenAPI schema allows."""
    if reference := schema.get("$ref"):
        schema = api["components"]["schemas"][reference.rpartition("/")[2]]
    yield from schema.get("properties", ())
    for option in (*schema.get("anyOf", ()), *schema.get("allOf", ())):
        yield from _property_names(api, option)
