"""Finds tool calls in the format that vLLM names `hermes`, which Qwen and many other models use."""

import json
import re

from matrixrun.cell.outputs import Answer

PARSER = "hermes"

_START = "<tool_call>"
_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


def parse(answer: Answer) -> Answer:
    """Move the calls out of the answer's text. As in vLLM, a malformed call leaves all of it as text."""
    try:
        calls = [
            {"name": str(call["name"]), "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
            for call in map(json.loads, _CALL.findall(answer.text))
        ]
    except (ValueError, KeyError, TypeError):
        return answer
    return answer.with_tool_calls(answer.text.partition(_START)[0], calls) if calls else answer
