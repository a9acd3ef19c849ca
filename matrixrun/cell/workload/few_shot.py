"""Puts solved examples before each prompt."""

from collections.abc import Sequence
from dataclasses import replace

from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.workload.inputs import Row
from matrixrun.cell.workload.record import template_opening
from matrixrun.cell.workload.row_parser import Parsed

KEY = "workload.few_shot"
_SEPARATOR = "\n\n"


class Examples:
    """The same examples for every row: earlier messages of a chat, or else text before the prompt."""

    def __init__(self, parsed: Sequence[Parsed], task: str, template: str | None) -> None:
        if task not in ("chat", "generate"):
            raise WorkloadError(KEY, f"it is for the task generate or chat, not {task}")
        self._task, self._template = task, template or ""
        self._solved: list[tuple[Row, str]] = []
        for number, example in enumerate(parsed, 1):
            row = example.rows[0]
            if example.solution is None:
                problem = f"example {number} has no answer; name its column in workload.columns.expected"
                raise WorkloadError(KEY, problem)
            if len(example.rows) > 1 or row.tokens:
                raise WorkloadError(
                    KEY, f"example {number} has tokens or several turns, and not one question"
                )
            self._solved.append((row, example.solution))
        self._asked = {row.asked for row, _ in self._solved}
        self._text = "".join(_join(row.prompt or "", answer) + _SEPARATOR for row, answer in self._solved)
        self._messages = [
            message
            for row, answer in self._solved
            for message in (*row.conversation(), {"role": "assistant", "content": answer})
            if message["role"] != "system"
        ]

    def include(self, row: Row) -> bool:
        """Whether the row is one of the examples, and so would be shown its own answer."""
        return row.asked in self._asked

    def put_before(self, row: Row) -> Row:
        if row.tokens:
            raise WorkloadError(KEY, "examples are text, and cannot come before a row of token ids")
        if self._task == "generate":
            return replace(row, prompt=f"{self._text}{row.prompt}", question_start=len(self._text))
        system = next(
            (at for at, each in enumerate(row.messages) if each["role"] != "system"), len(row.messages)
        )
        return replace(row, messages=[*row.messages[:system], *self._messages, *row.messages[system:]])

    def default_sampling(self) -> dict[str, list[str]]:
        """Return a stop string. A base model goes on to invent a question, whose answer would be scored."""
        if self._task != "generate":
            return {}
        if opening := template_opening(self._template):
            return {"stop": [f"\n{opening}"]}
        return {} if any(_SEPARATOR in answer for _, answer in self._solved) else {"stop": [_SEPARATOR]}


def _join(prompt: str, answer: str) -> str:
    return prompt + answer if prompt[-1:].isspace() else f"{prompt} {answer}"
