"""Converts conversations, tools and tool calls from the ways that data sets write them into OpenAI's."""

import json
from collections.abc import Mapping
from typing import Any

from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.workload.record import Record

Message = dict[str, Any]

_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "system": "system",
}


def decoded(value: Any) -> Any:
    """Parse text that holds JSON, as a table's columns do. Return any other value as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, dict) and ("role" in item or "from" in item) for item in value
    )


def parse_messages(record: Record, value: Any) -> list[Message]:
    if not is_chat(value := decoded(value)):
        problem = f"{record.place}: messages must be a list of {{role, content}} or of {{from, value}}"
        raise WorkloadError(record.key, problem)
    return [turn if "role" in turn else _from_sharegpt(record, turn, at) for at, turn in enumerate(value)]


def _from_sharegpt(record: Record, turn: Mapping[str, Any], position: int) -> Message:
    speaker, text = str(turn["from"]).lower(), turn.get("value")
    if not isinstance(text, str):
        raise record.error(f"has no text as the `value` of turn {position + 1}")
    if speaker == "function_call":
        calls = [
            {
                "id": f"call_{position}_{index}",
                "type": "function",
                "function": {"name": call["name"], "arguments": json.dumps(call.get("arguments", {}))},
            }
            for index, call in enumerate(parse_calls(record, text))
        ]
        return {"role": "assistant", "content": None, "tool_calls": calls}
    if speaker not in _SHAREGPT_ROLES:
        raise record.error(f"has a turn from {speaker!r}, which is none of {', '.join(_SHAREGPT_ROLES)}")
    message = {"role": _SHAREGPT_ROLES[speaker], "content": text}
    return {**message, "tool_call_id": f"call_{position - 1}_0"} if message["role"] == "tool" else message


def split_reference(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Split off the assistant's messages at the end. They are the answer, which the model must not see."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return messages[:end], messages[end:]


def parse_tools(record: Record, value: Any) -> list[dict[str, Any]]:
    """Return tools in OpenAI's form. Many data sets give only each tool's `function`."""
    if isinstance(value := decoded(value), list) and all(isinstance(tool, dict) for tool in value):
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in value]
        if all(isinstance(tool["function"], dict) and tool["function"].get("name") for tool in tools):
            return tools
    raise record.error("has tools that are not a list of functions, each with a name")


def parse_calls(record: Record, value: Any) -> tuple[dict[str, Any], ...]:
    """Return expected tool calls, from a name, `{name, arguments}`, OpenAI's form, or a list of those."""
    value = decoded(value)
    return tuple(_parse_call(record, call) for call in (value if isinstance(value, list) else [value]))


def _parse_call(record: Record, written: Any) -> dict[str, Any]:
    call = written.get("function", written) if isinstance(written, dict) else written
    if isinstance(call, str) and call.replace("-", "_").replace(".", "_").isidentifier():
        return {"name": call}
    if isinstance(call, dict) and isinstance(call.get("name"), str) and call.keys() <= {"name", "arguments"}:
        if "arguments" not in call:
            return call
        if isinstance(arguments := decoded(call["arguments"]), dict):
            return {"name": call["name"], "arguments": arguments}
    raise record.error(f"has a tool call that is not {{name, arguments}}: {str(written)[:200]}")
