"""Converts rows to and from the records of a Ray Data processor."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.outputs import Answer
from matrixrun.cell.workload.rows import POOLING, Batch, Row

Record = dict[str, Any]
_RESULT_COLUMNS = ("id", "generated_text", "generated_tokens", "num_input_tokens", "logprobs", "embeddings")
_PROMPT_COLUMNS = ("prompt_token_ids", "prompt_logprobs")


def validate(batches: Sequence[Batch]) -> None:
    """Raise WorkloadError for a row that a processor cannot answer."""
    for batch in batches:
        for row in batch.rows:
            if row.turn > 1:
                problem = "the driver ray_data sends all rows at once, so no turn can follow an answer"
                raise WorkloadError("workload.data", f"row {row.number}: {problem}")
            if batch.sampling_for(row).get("tools"):
                key = "workload.data" if "tools" in row.sampling else "workload.sampling.tools"
                raise WorkloadError(key, f"row {row.number}: the driver ray_data has no parser of tool calls")


def to_records(
    batches: Sequence[Batch], defaults: Any, model: str, adapters: Mapping[str, str]
) -> list[Record]:
    """Return a record for each row, in row order. `defaults` has vLLM's default sampling parameters."""
    # Arrow fills a key that a row lacks with None, so rows get vLLM's default for each key that any row sets.
    names = {name for batch in batches for row in batch.rows for name in batch.sampling_for(row)}
    default_values = {name: getattr(defaults, name, None) for name in sorted(names)}
    records = []
    for batch in batches:
        shared = _parameters(default_values, batch.sampling)
        for row in batch.rows:
            parameters = _parameters(default_values, batch.sampling_for(row)) if row.sampling else shared
            record: Record = {"model": adapters[row.adapter] if row.adapter else model}
            if parameters:
                record["pooling_params" if batch.task in POOLING else "sampling_params"] = parameters
            if batch.task == "chat":
                record["messages"] = row.conversation()
            else:
                record |= {"tokenized_prompt": list(row.tokens)} if row.tokens else {"prompt": row.prompt}
            records.append(record)
    return records


def _parameters(default_values: Mapping[str, Any], sampling: Mapping[str, Any]) -> dict[str, Any]:
    parameters = {**default_values, **sampling}
    structured = parameters.get("structured_outputs") or {}
    if isinstance(structured.get("json"), dict):  # Arrow would fill in a nested schema's keys too.
        parameters["structured_outputs"] = {**structured, "json": json.dumps(structured["json"])}
    if isinstance(parameters.get("stop"), str):  # A column has one type, and the default is a list.
        parameters["stop"] = [parameters["stop"]]
    return parameters


def preprocess(records: Sequence[Record], ballast: int, row: Record) -> Record:
    """Build a processor's input in a Ray worker. `ballast` bytes of padding make the row larger."""
    record = dict(records[row["id"]])
    if "previous_text" in row:
        record["prompt"] += row["previous_text"]
    return {**record, "ballast": "x" * ballast} if ballast else record


def postprocess_intermediate(ballast: int, row: Record) -> Record:
    """Pass the first processor's text on to the second, which continues it."""
    _check_ballast(ballast, row)
    if not row["generated_text"].strip():
        raise AssertionError(f"row {row['id'] + 1}: expected an answer from the first processor, found none")
    return {"id": row["id"], "previous_text": row["generated_text"]}


def postprocess(ballast: int, row: Record) -> Record:
    """Reduce the last processor's output to the answer and its timing."""
    _check_ballast(ballast, row)
    result = {name: row.get(name) for name in _RESULT_COLUMNS}
    if row.get("prompt_logprobs") is not None:
        result |= {name: row[name] for name in _PROMPT_COLUMNS}
    seconds = row["time_taken_llm"]
    start = (row.get("metrics") or {}).get("arrival_time") or time.time() - seconds
    result |= {"start": start, "end": start + seconds, "first_of_replica": row["request_id"] == 0}
    # The result is JSON text, because Arrow may convert a nested value differently in each block.
    return {"result": json.dumps(result, default=lambda array: array.tolist())}


def _check_ballast(ballast: int, row: Record) -> None:
    if (size := len(row.get("ballast") or "")) != ballast:
        raise AssertionError(f"row {row['id'] + 1}: expected {ballast} bytes of ballast, found {size}")


def to_answer(result: Record, batch: Batch, row: Row, max_model_len: int | None) -> Answer:
    """Convert a result of `postprocess`. `max_model_len` is None unless the cell sets it."""
    prompt_tokens, sampling = result["num_input_tokens"], batch.sampling_for(row)
    if batch.task == "embed":
        return Answer(row=row.number, prompt_tokens=prompt_tokens, embedding=result["embeddings"])
    if batch.task == "classify":
        return Answer(row=row.number, prompt_tokens=prompt_tokens, probabilities=result["embeddings"])
    tokens, steps = result["generated_tokens"], result["logprobs"]
    # Ray Data drops the engine's finish reason, so it is worked out from the lengths.
    hit_limit = len(tokens) == sampling.get("max_tokens") or prompt_tokens + len(tokens) == max_model_len
    return Answer(
        row=row.number,
        text=result["generated_text"],
        finish_reason="length" if hit_limit else "stop",
        prompt_tokens=prompt_tokens,
        token_ids=tokens,
        top_logprobs=None if steps is None else [_top_logprobs(step) for step in steps],
        prompt_logprobs=_prompt_logprobs(result) if "prompt_logprobs" in result else None,
    )


def _prompt_logprobs(result: Record) -> list[float | None]:
    steps = zip(result["prompt_token_ids"], result["prompt_logprobs"], strict=True)
    return [step[str(token)]["logprob"] if step else None for token, step in steps]


def _top_logprobs(step: Mapping[str, Any]) -> list[list[float]]:
    pairs = [[int(token), entry["logprob"]] for token, entry in step.items() if entry]
    return sorted((pair for pair in pairs if math.isfinite(pair[1])), key=lambda pair: -pair[1])
