"""Runs `server.command`, with its placeholders filled in."""

import functools
import json
import os
import re
import signal
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matrixrun.cell import parts, processes
from matrixrun.cell.drivers.openai import server
from matrixrun.cell.drivers.vllm import patches
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.core import shell
from matrixrun.core.close_match import closest
from matrixrun.core.config import CellConfig
from matrixrun.core.roles import roles_of

_PORT = "{port}"
_HOST = "{host}"
_ENGINE_FLAGS = "{engine}"
_ENGINE_FILE = "{engine_file}"
_PLACEHOLDER = re.compile(r"\{[\w.-]+\}")
_ROLE_PLACEHOLDER = re.compile(r"\{([\w-]+)\.(\w+)\}")
_ROLE_FIELDS = ("host", "port")


def validate(command: Sequence[str]) -> None:
    if not any(_PORT in word for word in command):
        raise WorkloadError("server.command", f"it must have {_PORT}, which is where the cell connects")
    if any(_ENGINE_FLAGS in word and word != _ENGINE_FLAGS for word in command):
        raise WorkloadError(
            "server.command", f"{_ENGINE_FLAGS} becomes several arguments, so it stands alone"
        )


def validate_parts(config: CellConfig) -> None:
    """Check the placeholders with which a command finds the cell's other parts."""
    text = " ".join(config.server.command or ())
    if config.parallel.nodes > 1 and "{master_addr}" not in text:
        problem = "server.command runs on each node, and needs {master_addr} for them to form one server"
        raise WorkloadError("parallel.nodes", problem)
    if config.parallel.nodes > 1 and config.parallel.max_replicas > 1:
        raise WorkloadError("parallel.replicas", "replicas on several nodes would share {master_port}")
    # Without roles such a word may be the program's own, as in a Python format string.
    if not config.roles:
        return
    replicas = {role.name: role.config.parallel.max_replicas for role in roles_of(config)}
    for name, field in _ROLE_PLACEHOLDER.findall(text):
        if field not in _ROLE_FIELDS:
            if name in replicas and closest(field, _ROLE_FIELDS):
                raise WorkloadError("server.command", f"a role has no {field!r}", field, _ROLE_FIELDS)
            continue
        if name not in replicas:
            raise WorkloadError("server.command", f"the cell has no role {name!r}", name, replicas)
        if replicas[name] > 1:
            raise WorkloadError("server.command", f"the role {name} has replicas, and so no single port")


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
    command = config.server.command or ()
    words = fill(_fill_addresses(command), port, config.engine)
    host = parts.this_part().host if any(_HOST in word for word in command) else server.HOST
    address = server.local_address(port, api_key, host)
    children: list[processes.Process] = []
    try:
        with server.start(functools.partial(_execute, words), address) as started:
            try:
                yield started
            finally:
                assert started.process and started.process.pid
                children = processes.descendants(started.process.pid)
    finally:
        _stop(children)


def _fill_addresses(command: Sequence[str]) -> list[str]:
    """Fill in where this part is, and where the first part of each role is."""
    part = parts.this_part()
    head = parts.of_role(part.role)[0]
    values = {
        _HOST: part.host,
        "{node_rank}": part.rank,
        "{master_addr}": head.host,
        "{master_port}": head.master_port,
    }
    for other in parts.all_parts():
        if other.rank == 0:
            values |= {f"{{{other.role}.host}}": other.host, f"{{{other.role}.port}}": other.port}
    return [_PLACEHOLDER.sub(lambda found: str(values.get(found[0], found[0])), word) for word in command]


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
