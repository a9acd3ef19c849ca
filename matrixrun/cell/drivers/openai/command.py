"""Runs `server.command`, with its placeholders filled in."""

import functools
import json
import os
import signal
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matrixrun.cell import processes
from matrixrun.cell.drivers.openai import server
from matrixrun.cell.drivers.vllm import patches
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.core import shell
from matrixrun.core.config import CellConfig

_PORT = "{port}"
_ENGINE_FLAGS = "{engine}"
_ENGINE_FILE = "{engine_file}"


def validate(command: Sequence[str]) -> None:
    if not any(_PORT in word for word in command):
        raise WorkloadError("server.command", f"it must have {_PORT}, which is where the cell connects")
    if any(_ENGINE_FLAGS in word and word != _ENGINE_FLAGS for word in command):
        raise WorkloadError(
            "server.command", f"{_ENGINE_FLAGS} becomes several arguments, so it stands alone"
        )


def takes_engine(command: Sequence[str]) -> bool:
    return any(word == _ENGINE_FLAGS or _ENGINE_FILE in word for word in command)


def fill(command: Sequence[str], port: int, engine: Mapping[str, Any]) -> list[str]:
    words: list[str] = []
    for word in command:
        if word == _ENGINE_FLAGS:
            words += _flags(engine)
        elif _ENGINE_FILE in word:
            with tempfile.NamedTemporaryFile("w", suffix=".yaml", delete=False) as file:
                json.dump(dict(engine), file)
            words.append(word.replace(_PORT, str(port)).replace(_ENGINE_FILE, file.name))
        else:
            words.append(word.replace(_PORT, str(port)))
    return words


def flag_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


@contextmanager
def start(config: CellConfig, api_key: str | None) -> Iterator[server.Server]:
    port = server.claim_port(config.parallel.max_replicas)
    words = fill(config.server.command or (), port, config.engine)
    children: list[processes.Process] = []
    try:
        with server.start(functools.partial(_execute, words), server.local_address(port, api_key)) as started:
            try:
                yield started
            finally:
                assert started.process and started.process.pid
                children = processes.descendants(started.process.pid)
    finally:
        _stop(children)


def _flags(engine: Mapping[str, Any]) -> Iterator[str]:
    for name, value in engine.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif value is not None:
            yield from (f"--{flag}", *map(flag_value, value if isinstance(value, list) else [value]))


def _execute(words: list[str]) -> None:
    print(f"$ {shell.join(words)}\n", end="", flush=True)
    if Path(words[0]).name == "vllm":
        patches.alias_cpu_build()
    try:
        os.execvp(words[0], words)
    except OSError as error:
        raise type(error)(f"server.command: cannot run {words[0]}: {error.strerror}") from None


def _stop(children: list[processes.Process]) -> None:
    """Stop what the command had started. A shell script ends on SIGTERM, and does not pass it on."""

    def remaining() -> list[processes.Process]:
        now = ((child, processes.get_process(child.pid)) for child in children)
        return [
            child for child, found in now if found and found.start_time == child.start_time and not found.dead
        ]

    processes.send_signal(remaining(), signal.SIGTERM)
    processes.wait_until(lambda: not remaining(), server.STOP_SECONDS)
