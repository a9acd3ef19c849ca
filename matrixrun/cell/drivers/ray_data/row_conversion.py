"""Rows on their way through a processor of Ray Data. `before` and `after` run in Ray's workers."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from matrixrun.cell.outputs import Answer
from matrixrun.cell.workload.rows import POOLING, Batch

Record = dict[str, Any]
_KEPT = ("id", "generated_text", "generated_tokens", "num_input_tokens", "logprobs", "embeddings")


def to_records(
    batches: Sequence[Batch], defaults: Any, model: str, adapters: Mapping[str, str]
) -> list[Record]:
    """In the order of the rows' numbers. `defaults` has vLLM's default for each sampling parameter."""
    # A block has one schema, and Arrow fills a key that only some of its rows have with None.
    blank = {name: getattr(defaults, name, None) for batch in batches for name in batch.sampling}
    records = []
    for batch in batches:
        parameters = {**blank, **batch.sampling}
        if isinstance(schema := (parameters.get("structured_outputs") or {}).get("json"), dict):
            parameters["structured_outputs"] = {
                **parameters["structured_outputs"],
                "json": json.dumps(schema),
            }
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


def before(records: Sequence[Record], ballast: int, row: Record) -> Record:
    record = dict(records[row["id"]])
    if "so_far" in row:
        record["prompt"] += row["so_far"]
    return {**record, "ballast": "x" * ballast} if ballast else record


def between(ballast: int, row: Record) -> Record:
    _require_ballast(ballast, row)
    if not row["generated_text"].strip():
        raise AssertionError(f"row {row['id'] + 1}: expected an answer from the first processor, found none")
    return {"id": row["id"], "so_far": row["generated_text"]}


def after(ballast: int, row: Record) -> Record:
    _require_ballast(ballast, row)
    result = {name: row.get(name) for name in _KEPT}
    took = row["time_taken_llm"]
    began = (row.get("metrics") or {}).get("arrival_time") or time.time() - took
    result |= {"began": began, "ended": began + took, "first_of_replica": row["request_id"] == 0}
    # As text, since what Arrow makes of a nested value differs from one block to the next.
    return {"result": json.dumps(result, default=lambda array: array.tolist())}


def _require_ballast(ballast: int, row: Record) -> None:
    if (found := len(row.get("ballast") or "")) != ballast:
        raise AssertionError(f"row {row['id'] + 1}: expected {ballast} bytes of ballast, found {found}")


def to_answer(result: Record, batch: Batch, longest: int | None) -> Answer:
    """`longest` is the engine's `max_model_len`, if the cell sets it."""
    row, read = result["id"] + 1, result["num_input_tokens"]
    if batch.task == "embed":
        return Answer(row=row, prompt_tokens=read, embedding=result["embeddings"])
    if batch.task == "classify":
        return Answer(row=row, prompt_tokens=read, probabilities=result["embeddings"])
    tokens, steps = result["generated_tokens"], result["logprobs"]
    # Ray Data drops the engine's finish reason, so it is worked out from the lengths.
    full = len(tokens) == batch.sampling.get("max_tokens") or read + len(tokens) == longest
    return Answer(
        row=row,
        text=result["generated_text"],
        finish_reason="length" if full else "stop",
        prompt_tokens=read,
        token_ids=tokens,
        top_logprobs=None if steps is None else [_likeliest(step) for step in steps],
    )


def _likeliest(step: Mapping[str, Any]) -> list[list[float]]:
    pairs = [[int(token), each["logprob"]] for token, each in step.items() if each]
    return sorted((pair for pair in pairs if math.isfinite(pair[1])), key=lambda pair: -pair[1])
