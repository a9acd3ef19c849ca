"""Checks a record of the data, and turns it into rows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from matrixrun.cell.mistakes import WorkloadError, require_keys, texts_of
from matrixrun.cell.workload import chats, formats
from matrixrun.cell.workload.formats import COLUMN_KEYS, ROW_KEYS, Entry
from matrixrun.cell.workload.inputs import URL_PREFIXES, Row
from matrixrun.cell.workload.record import Record, fill_template, is_blank, template_columns
from matrixrun.core.config import WorkloadConfig


@dataclass(frozen=True)
class Parsed:
    """What one record gives."""

    rows: tuple[Row, ...]  # One for each turn that is sent.
    solution: str | None  # The answer in full, as a few-shot example shows it.


class RowParser:
    """Parses the records of one source of data, and keeps track of what it leaves out."""

    def __init__(
        self, key: str, workload: WorkloadConfig, cwd: Path, *, is_file: bool, needs_solutions: bool = False
    ) -> None:
        require_keys("workload.columns", "it", workload.columns, COLUMN_KEYS)
        self._key, self._workload, self._cwd, self._is_file = key, workload, cwd, is_file
        self._needs_solutions = needs_solutions or bool(workload.score)
        self._template_columns = template_columns(workload.template or "")
        if workload.template is not None and not self._template_columns:
            problem = "it names no column, as {question} would, so every row would be the same"
            raise WorkloadError("workload.template", problem)
        self._first: Record | None = None
        self._missing_columns = dict(workload.columns)
        self._unread: dict[str, None] = {}
        self._counts: Counter[str] = Counter()

    @property
    def named_columns(self) -> list[str]:
        return [*self._workload.columns.values(), *self._template_columns]

    def parse(self, place: str, written: Any) -> Parsed | None:
        """Return None for a conversation in a file that has no question, as ShareGPT has many."""
        if isinstance(written, str) or (written and chats.is_chat(written)):
            written = {"prompt" if isinstance(written, str) else "messages": written}
        if not isinstance(written, Mapping):
            require_keys(self._key, place, written, ROW_KEYS)
        record = Record(self._key, place, written)
        self._first = self._first or record
        self._note_columns(record)
        entry = formats.find_entry(record, self._workload.columns, self._workload.task)
        self._apply_template(record, entry)
        self._take_messages(record, entry)
        if self._needs_solutions and "solution" not in entry and "expected" not in entry:
            entry["solution"] = formats.read_solution(record)
        if not self._is_file:
            require_keys(self._key, place, record.unread, ROW_KEYS)
        self._unread.update(record.unread)
        if entry.get("has_no_question"):
            self._counts["no question"] += 1
            return None
        solution = entry.get("solution") if entry.get("solution") is not None else entry.get("expected")
        solution = solution[0] if isinstance(solution, list) and solution else solution
        rows = self._turns(record, entry) if "turns" in entry else (self._row(record, entry),)
        return Parsed(rows, str(solution) if isinstance(solution, str | int | float) else None)

    def finish(self) -> list[str]:
        """Return a sentence on each kind of thing that was left out. Call this after the last record."""
        for name, column in self._missing_columns.items():
            if self._first:
                raise self._first.lacks(f"workload.columns.{name}", column)
        notes = []
        if self._unread:
            notes.append(f"these columns are not used: {', '.join(map(str, self._unread))}")
        if count := self._counts["reference"]:
            notes.append(f"the assistant's last message is not sent, in {count:,} of the conversations")
        if count := self._counts["no question"]:
            notes.append(f"conversations with no question are left out: {count:,}")
        return notes

    def _note_columns(self, record: Record) -> None:
        """A column may be missing from some records, unless it holds the question."""
        for name, column in self._workload.columns.items():
            if record.has(column):
                self._missing_columns.pop(name, None)
            elif name in ("prompt", "messages", "turns", "tokens"):
                raise record.lacks(f"workload.columns.{name}", column)

    def _apply_template(self, record: Record, entry: Entry) -> None:
        if (template := self._workload.template) is None:
            return
        if "turns" in entry:
            raise WorkloadError(
                "workload.template", f"{record.place} has turns, and a template makes one prompt"
            )
        known: Entry = {name: entry[name] for name in ("prompt", "choices") if name in entry}
        entry["prompt"] = fill_template(template, record, known)

    def _take_messages(self, record: Record, entry: Entry) -> None:
        """Put the system message first, and take a reference answer off the end."""
        messages = chats.parse_messages(record, entry.get("messages") or [])
        questions = (message.get("content") for message in messages if message["role"] == "user")
        # In UltraChat and others, `prompt` is a copy of the first question.
        if self._is_file and "prompt" in entry and entry["prompt"] == next(questions, None):
            del entry["prompt"]
        is_whole_chat = "messages" in entry and not entry.keys() & {"prompt", "turns", "tokens"}
        continues = {**self._workload.sampling, **entry["sampling"]}.get("continue_final_message")
        if is_whole_chat and not continues:
            has_system_only = bool(messages) and messages[-1]["role"] == "system"
            messages, reference = chats.split_reference(messages)
            if self._is_file and not has_system_only and all(each["role"] == "system" for each in messages):
                entry["has_no_question"] = True
            elif reference:
                self._counts["reference"] += 1
                entry.setdefault("solution", reference[0].get("tool_calls") or reference[0].get("content"))
                if self._workload.score == "tool_call" and not reference[0].get("tool_calls"):
                    entry["solution"] = []
        if not is_blank(system := entry.get("system")):
            if not isinstance(system, str):
                raise record.error(f"has a system message that is not text: {system!r}")
            first = {"role": "system", "content": system}
            messages = messages if messages[:1] == [first] else [first, *messages]
        entry["messages"] = messages

    def _turns(self, record: Record, entry: Entry) -> tuple[Row, ...]:
        turns = chats.decoded(entry["turns"])
        if not (isinstance(turns, list) and turns):
            raise record.error("has turns that are not a list of questions")
        if len(turns) > 1 and self._workload.task != "chat":
            raise record.error("has several turns, which need workload.task=chat")
        answers: dict[str, list[Any]] = {}
        for name in ("expected", "solution"):
            values = [None] * len(turns) if entry.get(name) in (None, []) else entry[name]
            answers[name] = values if isinstance(values, list) else [values]
            if len(answers[name]) != len(turns):
                raise record.error(f"has {len(turns)} turns, so it needs a list of as many answers")
        rows: list[Row] = []
        for index, question in enumerate(turns):
            own = {name: values[index] for name, values in answers.items() if values[index] != ""}
            earlier = [{"role": "user", "content": turn} for turn in turns[:index]]
            shared = {name: value for name, value in entry.items() if name not in answers}
            turn = {**shared, **own, "prompt": question, "messages": [*entry["messages"], *earlier]}
            row = self._row(record, {**turn, "images": None} if index else turn)
            rows.append(replace(row, turn=index + 1))
        return tuple(rows)

    def _row(self, record: Record, entry: Entry) -> Row:
        key, place, task = self._key, record.place, self._workload.task
        prompt, messages = entry.get("prompt"), entry["messages"]
        images = texts_of(key, f"{place}: images", entry.get("images"))
        tokens, adapter = chats.decoded(entry.get("tokens")), entry.get("adapter")
        if adapter is not None and not (isinstance(adapter, str) and adapter.strip()):
            problem = f"{place}: adapter must be a folder, a repository or random, not {adapter!r}"
            raise WorkloadError(key, problem)
        common = {
            "adapter": adapter,
            "sampling": self._sampling(record, entry),
            **self._expected(record, entry),
        }
        if tokens is not None:
            are_ids = isinstance(tokens, list) and all(type(token) is int and token >= 0 for token in tokens)
            if not (tokens and are_ids):
                raise WorkloadError(key, f"{place}: tokens must be a list of token ids")
            if task == "chat" or prompt or messages or images:
                raise record.error("has tokens, so it cannot be a chat or have a prompt, messages or images")
            return Row(tokens=tuple(tokens), **common)
        has_only_messages = messages and prompt is None and not images and not _is_system_column(entry)
        if not has_only_messages and not (isinstance(prompt, str) and prompt):
            others = ", ".join(map(str, record.unread))
            hint = f"; workload.columns.prompt can name one of {others}" if others else ""
            raise record.error(f"needs a prompt, as text{hint}")
        if task != "chat" and (messages or images):
            what = "a system message" if "system" in entry else "messages or images"
            raise record.error(f"has {what}, which need{'s' * ('system' in entry)} workload.task=chat")
        for image in images:
            if not image.startswith(URL_PREFIXES) and not (self._cwd / Path(image).expanduser()).is_file():
                raise WorkloadError(key, f"{place}: there is no image file {image}")
        return Row(prompt=prompt, messages=messages, images=images, **common)

    def _expected(self, record: Record, entry: Entry) -> dict[str, Any]:
        score, expected = self._workload.score, entry.get("expected")
        if expected is None and score:
            # No model repeats a reference answer word for word, so it is no condition without a scorer.
            expected = entry.get("solution")
        if expected is None:
            return {}
        values = expected if isinstance(expected, list) else [expected]
        if score == "tool_call" or any(isinstance(value, dict) for value in values):
            return {"expected_calls": chats.parse_calls(record, expected)}
        if score == "number" or self._is_file:
            # JSON, unlike YAML, has one spelling of true, and the digits of a number are all there.
            values = [_as_text(value) if type(value) in (float, bool) else value for value in values]
        return {"expected": texts_of(self._key, f"{record.place}: expected", values)}

    def _sampling(self, record: Record, entry: Entry) -> dict[str, Any]:
        sampling = formats.from_openai(record, entry["sampling"]) if entry["sampling"] else {}
        if "tools" in entry and (tools := chats.parse_tools(record, entry["tools"])):
            if self._workload.task != "chat":
                raise record.error("has tools, which need workload.task=chat")
            sampling["tools"] = tools
        if type(count := sampling.get("n", 1)) is not int or count < 1:
            raise record.error(f"has n of {count!r}, which is not a whole number from 1")
        return sampling


def _is_system_column(entry: Entry) -> bool:
    """Whether the row's only message comes from its column `system`."""
    return "system" in entry and len(entry["messages"]) == 1


def _as_text(value: float | bool) -> str:
    return str(value).lower().removesuffix(".0")
