"""Converts rows to and from the records of a Ray Data processor."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from matrixrun.cell.outputs import Answer
from matrixrun.cell.workload.rows import POOLING, Batch

Record = dict[str, Any]
_RESULT_COLUMNS = ("id", "generated_text", "generated_tokens", "num_input_tokens", "logprobs", "embeddings")


def to_records(
    batches: Sequence[Batch], defaults: Any, model: str, adapters: Mapping[str, str]
) -> list[Record]:
    """Return a record for each row, in row order. `defaults` has vLLM's default sampling parameters."""
    # Arrow fills a key that a row lacks with None, so rows get vLLM's default for each key that any row sets.
    default_values = {name: getattr(defaults, name, None) for batch in batches for name in batch.sampling}
    records = []
    for batch in batches:
        parameters = {**default_values, **batch.sampling}
        structured = parameters.get("structured_outputs") or {}
        if isinstance(structured.get("json"), dict):  # Arrow would fill in a nested schema's keys too.
            parameters["structured_outputs"] = {**structured, "json": json.dumps(structured["json"])}
        for row in batch.rows:
            record: Record = {"model": adapters[row.adapter] if row.adapter else model}
            if parameters:
                record["pooling_params" if batch.task in POOLING else "sampling_params"] = parameters
            if batch.task == "chat":
                record["messages"] = row.conversation()
            else:
                record |= {"tokenized_prompt": list(row.tokens)} if row.tokens else {"prompt": row.prompt}
            records.append(record)
    return records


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
    seconds = row["time_taken_llm"]
    start = (row.get("metrics") or {}).get("arrival_time") or time.time() - seconds
    result |= {"start": start, "end": start + seconds, "first_of_replica": row["request_id"] == 0}
    # The result is JSON text, because Arrow may convert a nested value differently in each block.
    return {"result": json.dumps(result, default=lambda array: array.tolist())}


def _check_ballast(ballast: int, row: Record) -> None:
    if (size := len(row.get("ballast") or "")) != ballast:
        raise AssertionError(f"row {row['id'] + 1}: expected {ballast} bytes of ballast, found {size}")


def to_answer(result: Record, batch: Batch, max_model_len: int | None) -> Answer:
    """Convert a result of `postprocess`. `max_model_len` is None unless the cell sets it."""
    row, prompt_tokens = result["id"] + 1, result["num_input_tokens"]
    if batch.task == "embed":
        return Answer(row=row, prompt_tokens=prompt_tokens, embedding=result["embeddings"])
    if batch.task == "classify":
        return Answer(row=row, prompt_tokens=prompt_tokens, probabilities=result["embeddings"])
    tokens, steps = result["generated_tokens"], result["logprobs"]
    # Ray Data drops the engine's finish reason, so it is worked out from the lengths.
    hit_limit = (
        len(tokens) == batch.sampling.get("max_tokens") or prompt_tokens + len(tokens) == max_model_len
    )
    return Answer(
        row=row,
        text=result["generated_text"],
        finish_reason="length" if hit_limit else "stop",
        prompt_tokens=prompt_tokens,
        token_ids=tokens,
        top_logprobs=None if steps is None else [_top_logprobs(step) for step in steps],
    )


def _top_logprobs(step: Mapping[str, Any]) -> list[list[float]]:
    pairs = [[int(token), entry["logprob"]] for token, entry in step.items() if entry]
    return sorted((pair for pair in pairs if math.isfinite(pair[1])), key=lambda pair: -pair[1])
