"""Finds the tool calls in an offline engine's text, with the parser that vLLM's server would use."""

import importlib
import importlib.util
import inspect
from collections.abc import Mapping
from typing import Any

from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.outputs import Answer

# These are arguments of `vllm serve`, which `vllm.LLM` does not take.
SERVER_ARGUMENTS = ("tool_call_parser", "enable_auto_tool_choice")


def require_parser(sampling: Mapping[str, Any], engine: Mapping[str, Any], driver: str) -> None:
    """Raise WorkloadError for a request with tools that a driver without a server cannot answer."""
    for name, default in (("tool_choice", "auto"), ("parallel_tool_calls", True)):
        if sampling.get(name, default) != default:
            problem = f"the driver {driver} lets the model choose its tool calls; for {name}, use vllm_serve"
            raise WorkloadError(f"workload.sampling.{name}", problem)
    if sampling.get("tools") and not engine.get("tool_call_parser"):
        problem = "the workload has tools, so it needs the name of the model's parser, such as hermes"
        raise WorkloadError("engine.tool_call_parser", problem)


class ToolCallParser:
    """Parses the answers to the requests that have these tools."""

    def __init__(self, name: str, tokenizer: Any, tools: list[dict[str, Any]]) -> None:
        has_own_package = importlib.util.find_spec("vllm.tool_parsers")
        parsers = importlib.import_module(
            f"vllm.{'' if has_own_package else 'entrypoints.openai.'}tool_parsers"
        )
        has_package_per_endpoint = importlib.util.find_spec("vllm.entrypoints.openai.chat_completion")
        protocol = importlib.import_module(
            f"vllm.entrypoints.openai.{'chat_completion.' if has_package_per_endpoint else ''}protocol"
        )
        request = protocol.ChatCompletionRequest(model="", messages=[], tools=tools, tool_choice="auto")
        parser_type = parsers.ToolParserManager.get_tool_parser(name)
        # Newer parsers read the types of the arguments from the tools.
        takes_tools = "tools" in inspect.signature(parser_type).parameters
        self._parser = parser_type(tokenizer, **({"tools": request.tools} if takes_tools else {}))
        self._request = self._parser.adjust_request(request)

    @property
    def skip_special_tokens(self) -> bool:
        """False if the model marks its calls with special tokens."""
        return bool(self._request.skip_special_tokens)

    def parse(self, answer: Answer) -> Answer:
        found = self._parser.extract_tool_calls(answer.text, self._request)
        if not found.tools_called:
            return answer
        functions = (call.function for call in found.tool_calls)
        calls = [{"name": function.name, "arguments": function.arguments} for function in functions]
        return answer.with_tool_calls(found.content or "", calls)
