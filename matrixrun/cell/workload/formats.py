"""Finds the keys of a row in a record: by `workload.columns`, by their own names, or by a known format."""

import re
import string
from collections.abc import Mapping
from typing import Any

from matrixrun.cell.workload import chats
from matrixrun.cell.workload.record import Record, is_blank, lettered

# The values of a row by key. `solution` is an answer in full, which only scores and examples use.
Entry = dict[str, Any]

ROW_KEYS = ("prompt", "messages", "images", "tokens", "adapter", "expected", "system", "tools", "sampling")
COLUMN_KEYS = (*ROW_KEYS, "turns", "choices")
QUESTION_COLUMNS = ("question", "instruction", "problem")
CHAT_COLUMNS = ("conversations", "conversation")

_SOLUTION_COLUMNS = ("answer", "output", "response", "completion", "reference")
# A file of requests has these beside the prompt.
_SAMPLING_COLUMNS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "top_k"), (int,)),
    **dict.fromkeys(("temperature", "top_p"), (int, float)),
    "response_format": (dict,),
    "tool_choice": (str, dict),
    "parallel_tool_calls": (bool,),
    "stop": (str, list),
}
_BATCH_TASKS = {"/v1/chat/completions": "chat", "/v1/completions": "generate", "/v1/embeddings": "embed"}
_GSM8K_RESULT = re.compile(r"^#### *(\S.*?)\s*\Z", re.MULTILINE)


def find_entry(record: Record, columns: Mapping[str, str], task: str) -> Entry:
    entry = {name: record.read(column) for name, column in columns.items()}
    for name in record.unread.keys() & ROW_KEYS - entry.keys():
        entry[name] = record.read(name)
    entry = {name: value for name, value in entry.items() if value is not None and value != ""}
    if "expected" in columns and "expected" in entry:
        entry["solution"] = entry.pop("expected")
        entry["expected"] = _result_of(entry["solution"])
    if isinstance(prompt := entry.get("prompt"), list) and not entry.keys() & {"messages", "turns"}:
        entry["messages" if chats.is_chat(prompt) else "turns"] = entry.pop("prompt")
    if not entry.keys() & {"prompt", "messages", "tokens", "turns"}:
        entry = _read_known_format(record, entry, task) | entry
    if "system" not in entry and (system := record.read_first("system_prompt")):
        entry["system"] = system
    if "choices" in entry:
        _add_choices(record, entry)
    sampling = chats.decoded(entry.get("sampling", {}))
    if not isinstance(sampling, dict):
        raise record.error(f"has sampling that is not a mapping: {sampling!r}")
    entry["sampling"] = _read_sampling_columns(record) | sampling
    return entry


def read_solution(record: Record) -> Any:
    """Return the reference answer of Alpaca, MT-bench and the like, or None."""
    return record.read_first(*_SOLUTION_COLUMNS)


def _read_known_format(record: Record, entry: Entry, task: str) -> Entry:
    values = record.values
    if isinstance(values.get("body"), dict):
        return _read_batch_request(record, task)
    if (messages := record.read_first(*CHAT_COLUMNS)) is not None:
        return {"messages": messages}
    if "turns" in values:
        return {"turns": record.read("turns")}
    found: Entry = {}
    if "instruction" in values:
        found = _read_alpaca(record)
    elif (question := record.read_first(*QUESTION_COLUMNS)) is not None:
        context = record.read_first("context", "passage")
        if not isinstance(context, str | None):
            raise record.error("has a context that is not text: write the prompt with workload.template")
        found = {"prompt": f"{context}\n\n{question}" if context else question}
        if "choices" not in entry and (choices := record.read_first("choices", "options")) is not None:
            found["choices"] = choices
        if "expected" not in entry and (answer := record.read_first("answer", "answerKey")) is not None:
            found |= {"solution": answer, "expected": _result_of(answer)}
    return found


def _result_of(answer: Any) -> Any:
    """Return what follows the `####` that ends a solution of GSM8K, with and without its commas."""
    if isinstance(answer, str) and (result := _GSM8K_RESULT.search(answer)):
        plain = re.sub(r"(?<=\d),(?=\d{3})", "", result[1])
        grouped = f"{int(plain):,}" if re.fullmatch(r"-?[1-9][0-9]{,17}", plain) else plain
        return list(dict.fromkeys([plain, grouped]))
    return answer


def _read_alpaca(record: Record) -> Entry:
    parts = [record.read_first(name) for name in ("instruction", "input", "context")]
    history = chats.decoded(record.read_first("history")) or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise record.error("has a history that is not a list of [instruction, answer] pairs")
    messages = [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return {"prompt": "\n".join(str(part) for part in parts if part is not None), "messages": messages}


def _read_batch_request(record: Record, task: str) -> Entry:
    """Read a line of a file for OpenAI's Batch API."""
    body, url = dict(record.read("body")), record.read("url")
    record.read("method")
    if url is not None and (needed := _BATCH_TASKS.get(str(url))) != task:
        problem = f"needs workload.task={needed}" if needed else "no task sends"
        raise record.error(f"is a request for {url}, which {problem}")
    # The cell has its own model, and the others only label a request.
    for name in ("model", "user", "metadata", "store"):
        if body.pop(name, None) is not None:
            record.unread[f"body.{name}"] = None
    found: Entry = {name: body.pop(name, None) for name in ("messages", "tools")}
    prompt = body.pop("input" if "input" in body else "prompt", None)
    if isinstance(prompt, list) and prompt and all(type(token) is int for token in prompt):
        found["tokens"] = prompt
    elif isinstance(prompt, list) and len(prompt) != 1:
        raise record.error(f"has {len(prompt)} prompts in one request: give each a line of its own")
    else:
        found["prompt"] = prompt[0] if isinstance(prompt, list) else prompt
    sampling = {name: value for name, value in body.items() if value is not None}
    return {name: value for name, value in found.items() if value is not None} | {"sampling": sampling}


def _add_choices(record: Record, entry: Entry) -> None:
    """List the choices under the question, and turn an expected position or label into a letter."""
    choices: Any = chats.decoded(entry["choices"])
    labels: Any = None
    if isinstance(choices, dict):
        labels, choices = choices.get("label"), choices.get("text")
    if not (isinstance(choices, list) and choices):
        raise record.error("has choices that are not a list")
    entry["choices"] = choices
    if isinstance(entry.get("prompt"), str):
        entry["prompt"] += "\n" + lettered(record, choices)
    if (expected := entry.get("expected")) is None:
        return
    letters = list(string.ascii_uppercase[: len(choices)])
    # A number in a table is text, and counts from 0 like any other, unless a choice has that text.
    for names in (labels or (), letters, choices if isinstance(expected, str) else ()):
        if expected in names:
            position = names.index(expected)
            break
    else:
        position = chats.decoded(expected)
    if type(position) is not int or not 0 <= position < len(letters):
        raise record.error(f"expects {expected!r}, which is none of its {len(choices)} choices")
    entry["expected"] = entry["solution"] = letters[position]


def _read_sampling_columns(record: Record) -> dict[str, Any]:
    sampling = {}
    for name in [name for name in record.unread if name in _SAMPLING_COLUMNS]:
        value = chats.decoded(written := record.peek(name))
        if is_blank(value):
            record.read(name)
        elif type(value) in _SAMPLING_COLUMNS[name] or type(value := written) in _SAMPLING_COLUMNS[name]:
            record.read(name)
            sampling[name] = value
    return sampling


def from_openai(record: Record, request: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the parameters of OpenAI's API that have other names in `workload.sampling`."""
    sampling = dict(request)
    if "max_completion_tokens" in sampling:
        sampling["max_tokens"] = sampling.pop("max_completion_tokens")
    if isinstance(sampling.get("logprobs"), bool):
        wanted, count = sampling.pop("logprobs"), sampling.pop("top_logprobs", 0)
        sampling |= {"logprobs": count} if wanted else {}
    match sampling.pop("response_format", None):
        case None | {"type": "text"}:
            pass
        case {"type": "json_object"}:
            sampling["structured_outputs"] = {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            sampling["structured_outputs"] = {"json": schema}
        case other:
            raise record.error(f"has a response_format that is not text, json_object or json_schema: {other}")
    return sampling
