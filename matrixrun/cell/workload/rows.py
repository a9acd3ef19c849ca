"""A workload's rows: read from the config or a file, or generated, and grouped into batches.

The cell and the checks each work the rows out from the config, so a driver cannot vouch for its own count.
"""

import base64
import mimetypes
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from matrixrun.cell.mistakes import WorkloadError, require_keys, texts_of, whole
from matrixrun.cell.workload.generators import generate
from matrixrun.cell.workload.prompt_files import ROW_KEYS, read_entries
from matrixrun.core.config import CellConfig, WorkloadConfig

POOLING = ("embed", "classify")
TASKS = ("generate", "chat", *POOLING)
SAMPLING = {"temperature": 0.0, "max_tokens": 32}
_PHASE_KEYS = ("data", "rows", "sampling", "repeat")
_CWD = "cwd"  # The entry that `with_cwd` adds to a workload.
_URLS = ("data:", "http://", "https://")


@dataclass(frozen=True, kw_only=True)
class Row:
    """`number` counts from 1 through all of a cell's batches. Any one of `expected` will do.

    `tokens` is a prompt given as token ids, in place of `prompt`. `adapter` names a LoRA adapter.
    """

    number: int = 0
    prompt: str | None = None
    messages: list[dict[str, Any]] = field(default_factory=list)
    images: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()
    adapter: str | None = None
    expected: tuple[str, ...] = ()

    @property
    def asked(self) -> str:
        """Equal for rows that ask the same, with whatever adapter."""
        return repr((self.prompt, self.messages, self.images, self.tokens))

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
        if self.tokens:
            return f"{len(self.tokens)} token ids from {self.tokens[0]}"
        content = self.messages[-1].get("content")
        if isinstance(content, list):
            return " ".join(
                str(part["text"]) for part in content if isinstance(part, dict) and "text" in part
            )
        return str(content)


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Rows that go to the engine together. `phase` counts from 1.

    `sampling` is JSON in vLLM's words, with any constraint as `structured_outputs: {json | regex | choice}`.
    For the tasks in POOLING it has pooling parameters, and no defaults.
    """

    task: str
    phase: int
    rows: tuple[Row, ...]
    sampling: Mapping[str, Any]


def with_cwd(config: CellConfig, cwd: Path) -> CellConfig:
    """Return a copy of the config for which `load_batches` finds relative paths from `cwd`.

    A cell's process runs in that folder, but the runner's may not. The folder is put into the config so that
    it also reaches the drivers that load rows in `validate`. The copy must not be stored or sent to a node.
    """
    return CellConfig({**config.raw, "workload": {**config.workload.raw, _CWD: str(cwd)}})


def load_batches(workload: WorkloadConfig) -> list[Batch]:
    task, cwd = workload.task, Path(workload.raw.get(_CWD, ""))
    if task not in TASKS:
        raise WorkloadError("workload.task", f"there is no task named {task!r}", str(task), TASKS)
    if not isinstance(workload.phases, list):
        raise WorkloadError("workload.phases", "it must be a list")
    phases: list[Any] = workload.phases or [{}]
    batches, done = [], 0
    for index, phase in enumerate(phases, 1):
        require_keys("workload.phases", f"phase {index}", phase, _PHASE_KEYS)
        own = {**workload.raw, **phase}
        key = {name: "workload.phases" if name in phase else f"workload.{name}" for name in _PHASE_KEYS}
        count = None if own["rows"] is None else whole(key["rows"], "rows", own["rows"])
        rows = _rows(key["data"], own["data"], count, task, cwd)
        if workload.checks.get("adapters", True):
            rows += _without_adapters(rows)
        defaults = {} if task in POOLING else SAMPLING
        sampling = _sampling(key["sampling"], {**defaults, **workload.sampling}, own["sampling"])
        for _ in range(whole("workload.phases", "repeat", phase.get("repeat", 1))):
            numbered = tuple(replace(row, number=number) for number, row in enumerate(rows, done + 1))
            batches.append(Batch(task=task, phase=index, rows=numbered, sampling=sampling))
            done += len(rows)
    return batches


def _without_adapters(rows: list[Row]) -> list[Row]:
    """What the base model must be asked as well, to tell whether an adapter changes its answers."""
    adapted = {row.asked: replace(row, adapter=None, expected=()) for row in rows if row.adapter}
    plain = {row.asked for row in rows if adapted and not row.adapter}
    return [row for asked, row in adapted.items() if asked not in plain]


def _sampling(key: str, shared: Mapping[str, Any], own: Any) -> dict[str, Any]:
    if not isinstance(own, Mapping):
        raise WorkloadError(key, f"sampling must be a mapping, not {own!r}")
    sampling = {**shared, **own}
    if sampling.get("n", 1) != 1:
        raise WorkloadError(key, "a row has one answer, so n must be 1: raise workload.rows instead")
    return sampling


def _rows(key: str, data: Any, count: int | None, task: str, cwd: Path) -> list[Row]:
    rows = [
        _row(key, place, entry, task, cwd) for place, entry in islice(_entries(key, data, count, cwd), count)
    ]
    if not rows:
        raise WorkloadError(key, f"{data} has no rows" if isinstance(data, str) else "there are no rows")
    return list(islice(cycle(rows), count or len(rows)))


def _entries(key: str, data: Any, count: int | None, cwd: Path) -> Iterator[tuple[str, Any]]:
    """Each row as it was written, after the words for where it stands."""
    if isinstance(data, str):
        return read_entries(key, Path(data).expanduser(), cwd)
    if data is None or isinstance(data, Mapping):
        data = generate(key, {"generator": "openings"} if data is None else data, count)
    if not isinstance(data, list):
        raise WorkloadError(key, f"data must be a list of rows, a file or {{generator: NAME}}, not {data!r}")
    return ((f"row {number}", entry) for number, entry in enumerate(data, 1))


def _row(key: str, place: str, entry: Any, task: str, cwd: Path) -> Row:
    entry = {"prompt": entry} if isinstance(entry, str) else entry
    require_keys(key, place, entry, ROW_KEYS)
    prompt, messages = entry.get("prompt"), entry.get("messages") or []
    images, expected = (texts_of(key, f"{place}: {name}", entry.get(name)) for name in ("images", "expected"))
    if not isinstance(messages, list) or not all(isinstance(m, dict) and "role" in m for m in messages):
        raise WorkloadError(key, f"{place}: messages must be a list of {{role, content}}")
    tokens, adapter = entry.get("tokens"), entry.get("adapter")
    if adapter is not None and not (isinstance(adapter, str) and adapter.strip()):
        raise WorkloadError(
            key, f"{place}: adapter must be a folder, a repository or random, not {adapter!r}"
        )
    if tokens is not None:
        if not (isinstance(tokens, list) and tokens and all(type(t) is int and t >= 0 for t in tokens)):
            raise WorkloadError(key, f"{place}: tokens must be a list of token ids")
        if task == "chat" or prompt or messages or images:
            raise WorkloadError(key, f"{place} has tokens, which stand for the whole prompt and make no chat")
        return Row(tokens=tuple(tokens), adapter=adapter, expected=expected)
    if (prompt is not None or images or not messages) and not (isinstance(prompt, str) and prompt):
        raise WorkloadError(key, f"{place} needs a prompt, as text")
    if task != "chat" and (messages or images):
        raise WorkloadError(key, f"{place} has messages or images, which need workload.task=chat")
    for image in images:
        if not image.startswith(_URLS) and not (cwd / Path(image).expanduser()).is_file():
            raise WorkloadError(key, f"{place}: there is no image file {image}")
    return Row(prompt=prompt, messages=messages, images=images, adapter=adapter, expected=expected)


def _url_of(image: str) -> str:
    if image.startswith(_URLS):
        return image
    encoded = base64.b64encode(Path(image).expanduser().read_bytes()).decode()
    return f"data:{mimetypes.guess_type(image)[0] or 'image/png'};base64,{encoded}"
