"""A workload's rows: read from the config or a file, or generated, and grouped into batches.

The cell and the checks each work the rows out from the config, so a driver cannot vouch for its own count.
"""

import base64
import csv
import io
import json
import mimetypes
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from matrixrun.cell.generators import GENERATORS

TASKS = ("generate", "chat")
SAMPLING = {"temperature": 0.0, "max_tokens": 32}
_ROW_KEYS = ("prompt", "messages", "images", "expected")
_PHASE_KEYS = ("data", "rows", "sampling", "repeat")
_URLS = ("data:", "http://", "https://")


class WorkloadError(ValueError):
    """A mistake at a config key. If a name is at fault, `name` is it and `known` are the valid ones."""

    def __init__(self, key: str, problem: str, name: str = "", known: Iterable[str] = ()) -> None:
        super().__init__(f"{key}: {problem}")
        self.key, self.problem, self.name, self.known = key, problem, name, tuple(known)


@dataclass(frozen=True, kw_only=True)
class Row:
    """`number` counts from 1 through all of a cell's batches. Any one of `expected` will do."""

    number: int = 0
    prompt: str | None = None
    messages: list[dict[str, Any]] = field(default_factory=list)
    images: tuple[str, ...] = ()
    expected: tuple[str, ...] = ()

    def conversation(self) -> list[dict[str, Any]]:
        """The row as messages of OpenAI's chat format."""
        if self.prompt is None:
            return self.messages
        parts = [{"type": "image_url", "image_url": {"url": _url_of(image)}} for image in self.images]
        content = [*parts, {"type": "text", "text": self.prompt}] if parts else self.prompt
        return [*self.messages, {"role": "user", "content": content}]

    def question(self) -> str:
        """The last thing asked, as text for people to read."""
        if self.prompt is not None:
            return self.prompt
        content = self.messages[-1].get("content")
        if isinstance(content, list):
            return " ".join(
                str(part["text"]) for part in content if isinstance(part, dict) and "text" in part
            )
        return str(content)


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Rows that go to the engine together. `phase` counts from 1."""

    task: str
    phase: int
    rows: tuple[Row, ...]
    sampling: Mapping[str, Any]


def batches_of(workload: Mapping[str, Any]) -> list[Batch]:
    task = workload["task"]
    if task not in TASKS:
        raise WorkloadError("workload.task", f"there is no task named {task!r}", str(task), TASKS)
    if not isinstance(workload["phases"], list):
        raise WorkloadError("workload.phases", "it must be a list")
    phases: list[Any] = workload["phases"] or [{}]
    batches, done = [], 0
    for index, phase in enumerate(phases, 1):
        _require_keys("workload.phases", f"phase {index}", phase, _PHASE_KEYS)
        own = {**workload, **phase}
        key = {name: "workload.phases" if name in phase else f"workload.{name}" for name in _PHASE_KEYS}
        count = None if own["rows"] is None else _positive(key["rows"], "rows", own["rows"])
        rows = _rows(key["data"], own["data"], count, task)
        sampling = _sampling(key["sampling"], workload["sampling"], own["sampling"])
        for _ in range(_positive("workload.phases", "repeat", phase.get("repeat", 1))):
            numbered = tuple(replace(row, number=number) for number, row in enumerate(rows, done + 1))
            batches.append(Batch(task=task, phase=index, rows=numbered, sampling=sampling))
            done += len(rows)
    return batches


def _sampling(key: str, shared: Mapping[str, Any], own: Any) -> dict[str, Any]:
    if not isinstance(own, Mapping):
        raise WorkloadError(key, f"sampling must be a mapping, not {own!r}")
    sampling = {**SAMPLING, **shared, **own}
    if sampling.get("n", 1) != 1:
        raise WorkloadError(key, "a row has one answer, so n must be 1: raise workload.rows instead")
    return sampling


def _rows(key: str, data: Any, count: int | None, task: str) -> list[Row]:
    rows = [_row(key, place, entry, task) for place, entry in islice(_entries(key, data, count), count)]
    if not rows:
        raise WorkloadError(key, f"{data} has no rows" if isinstance(data, str) else "there are no rows")
    return list(islice(cycle(rows), count or len(rows)))


def _entries(key: str, data: Any, count: int | None) -> Iterator[tuple[str, Any]]:
    """Each row as it was written, after the words for where it stands."""
    if isinstance(data, str):
        return _file_entries(key, Path(data).expanduser())
    if data is None or isinstance(data, Mapping):
        source = {"generator": "openings"} if data is None else data
        _require_keys(key, "generated data", source, ("generator",))
        name = str(source.get("generator"))
        if name not in GENERATORS:
            raise WorkloadError(key, f"there is no generator named {name!r}", name, GENERATORS)
        data = GENERATORS[name](count)
    if not isinstance(data, list):
        raise WorkloadError(key, f"data must be a list of rows, a file or {{generator: NAME}}, not {data!r}")
    return ((f"row {number}", entry) for number, entry in enumerate(data, 1))


def _file_entries(key: str, path: Path) -> Iterator[tuple[str, Any]]:
    suffix = path.suffix.lower()
    if suffix not in (".jsonl", ".csv", ".txt"):
        problem = f"{str(path)!r} is not a .jsonl, .csv or .txt file; to give prompts here, write a list"
        raise WorkloadError(key, problem)
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise WorkloadError(key, f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise WorkloadError(key, f"{path} is not UTF-8 at byte {error.start}") from None
    if suffix == ".csv":
        yield from _csv_entries(key, path, text)
        return
    # Not splitlines(), which also breaks at characters that a prompt may hold, such as U+2028.
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            yield f"{path}:{number}", json.loads(line) if suffix == ".jsonl" else line.removesuffix("\n")
        except json.JSONDecodeError as error:
            raise WorkloadError(key, f"{path}:{number} is not JSON: {error.msg}") from None


def _csv_entries(key: str, path: Path, text: str) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    # Spreadsheets save with semicolons wherever the comma is the decimal mark.
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    names: list[str] = []
    try:
        for values in reader:
            place = f"{path}:{reader.line_num}"
            if not any(values):
                continue
            if not names:
                names = [name.strip().lower() for name in values]
            elif any(values[len(names) :]):
                raise WorkloadError(key, f"{place} has more columns than the header: quote its text")
            else:
                yield place, {name: value for name, value in zip(names, values, strict=False) if value}
    except csv.Error as error:
        raise WorkloadError(key, f"{path}:{reader.line_num} is not CSV: {error}") from None


def _row(key: str, place: str, entry: Any, task: str) -> Row:
    entry = {"prompt": entry} if isinstance(entry, str) else entry
    _require_keys(key, place, entry, _ROW_KEYS)
    prompt, messages = entry.get("prompt"), entry.get("messages") or []
    images, expected = (texts_of(key, f"{place}: {name}", entry.get(name)) for name in ("images", "expected"))
    if not isinstance(messages, list) or not all(isinstance(m, dict) and "role" in m for m in messages):
        raise WorkloadError(key, f"{place}: messages must be a list of {{role, content}}")
    if (prompt is not None or images or not messages) and not (isinstance(prompt, str) and prompt):
        raise WorkloadError(key, f"{place} needs a prompt, as text")
    if task != "chat" and (messages or images):
        raise WorkloadError(key, f"{place} has messages or images, which need workload.task=chat")
    for image in images:
        if not image.startswith(_URLS) and not Path(image).expanduser().is_file():
            raise WorkloadError(key, f"{place}: there is no image file {image}")
    return Row(prompt=prompt, messages=messages, images=images, expected=expected)


def texts_of(key: str, what: str, value: Any) -> tuple[str, ...]:
    """One text or several. A whole number counts; other YAML scalars have lost their spelling."""
    values = [] if value is None else value if isinstance(value, list) else [value]
    for each in values:
        if type(each) not in (str, int) or not str(each).strip():
            raise WorkloadError(key, f"{what} must be text, in quotes if need be, not {each!r}")
    return tuple(map(str, values))


def _require_keys(key: str, what: str, value: Any, known: tuple[str, ...]) -> None:
    if not isinstance(value, Mapping):
        raise WorkloadError(
            key, f"{what} must be a mapping with keys among {', '.join(known)}, not {value!r}"
        )
    for name in value:
        if name not in known:
            raise WorkloadError(key, f"{what} has the unknown key {name!r}", str(name), known)


def _positive(key: str, name: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise WorkloadError(key, f"{name} must be a whole number from 1, not {value!r}")
    return value


def _url_of(image: str) -> str:
    if image.startswith(_URLS):
        return image
    encoded = base64.b64encode(Path(image).expanduser().read_bytes()).decode()
    return f"data:{mimetypes.guess_type(image)[0] or 'image/png'};base64,{encoded}"
