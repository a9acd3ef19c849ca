"""Builds a cell's environment with uv, once for all runs on the node.

Run as `python -m matrixrun.node.environments FOLDER UV PYTHON REQUIREMENT...`, under a supervisor.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from matrixrun.cell import channel
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Config, digest
from matrixrun.node.folders import cache_folder, locked, remove_tree
from matrixrun.node.messages import NodeSetup

_NOT_SOURCE = re.compile(r"\..*|__pycache__|build|dist|reports|.*\.egg-info")


def environment_key(config: Config) -> str:
    environment = config["environment"]
    if not environment["python"] and not environment["packages"]:
        return "own"
    return digest([environment["python"], environment["packages"]])


def interpreter(environment: Mapping[str, Any], setup: NodeSetup) -> tuple[str, list[str] | None]:
    """The cell's Python, and the command that builds it if it has to be built."""
    python, packages = environment["python"], environment["packages"]
    is_version = bool(python and re.fullmatch(r"\d+(\.\d+)*", python))
    if not python:
        python = sys.executable
    elif "/" in python:
        python = os.path.abspath(Path(setup.cwd, python).expanduser())  # noqa: PTH100 (a venv's is a link)
        python = f"{python}/bin/python" if Path(python).is_dir() else python
    elif not is_version:
        python = shutil.which(python, path=setup.environ.get("PATH")) or python
    if not packages and not is_version:
        return python, None
    requirements = [_requirement(name, text, setup) for name, text in sorted(packages.items())]
    contents = [_content(source) for text in packages.values() if (source := _local_source(text, setup))]
    folder = cache_folder(setup.environ) / "environments" / digest([python, requirements, contents])
    build = [sys.executable, "-m", __name__, str(folder), find_tool("uv") or "uv", python, *requirements]
    return str(folder / "bin" / "python"), build


def find_tool(name: str) -> str | None:
    """A program that was installed with matrixrun, whose folder need not be on PATH."""
    beside = Path(sys.executable).with_name(name)
    return str(beside) if beside.exists() else shutil.which(name)


def _requirement(name: str, text: str | None, setup: NodeSetup) -> str:
    if not text or text in ("*", "latest"):
        return name
    if source := _local_source(text, setup):
        return f"{name} @ {source.as_uri()}"
    if "://" in text:
        return f"{name} @ {text}"
    return f"{name}=={text}" if text[0].isalnum() else f"{name}{text}"


def _local_source(text: str | None, setup: NodeSetup) -> Path | None:
    if text and "://" not in text and (text[0] == "." or "/" in text or text.endswith((".whl", ".tar.gz"))):
        return Path(setup.cwd, os.path.expanduser(text)).resolve()  # noqa: PTH111
    return None


def _content(source: Path) -> str:
    total = hashlib.sha256()
    for path in _files(source):
        total.update(bytes(path.relative_to(source)))
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                total.update(chunk)
    return total.hexdigest()


def _files(path: Path, top: bool = True) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and not (path / "pyvenv.cfg").exists():
        for entry in sorted(path.iterdir()):
            made = _NOT_SOURCE.fullmatch(entry.name) and (
                top or entry.name not in ("build", "dist", "reports")
            )
            if not made and not (entry.is_symlink() and entry.is_dir()):
                yield from _files(entry, top=False)


def _build(folder: Path, uv: str, python: str, requirements: list[str]) -> int:
    # An environment cannot be moved into place once built, so a mark says that it is whole.
    whole = folder / "whole"
    with locked(folder.with_suffix(".lock"), wait=True):
        if whole.exists():
            return 0
        remove_tree(folder)
        for step in _steps(folder, uv, python, requirements):
            if failure := _failure_of(step):
                remove_tree(folder)
                channel.send(channel.Result(cause=failure))
                return 1
        whole.touch()
    return 0


def _steps(folder: Path, uv: str, python: str, requirements: list[str]) -> Iterator[list[str]]:
    yield [uv, "venv", "--no-project", "--python", python, str(folder)]
    if requirements:
        # uv would otherwise reuse its build of a local folder whose code has changed.
        local = [each.partition(" @ ")[0] for each in requirements if " @ file:" in each]
        options = ["--compile-bytecode", *(f"--reinstall-package={name}" for name in local)]
        yield [uv, "pip", "install", "--python", str(folder), *options, "--", *requirements]


def _failure_of(command: list[str]) -> Cause | None:
    try:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        )
    except OSError as error:
        return Cause(
            type="BuildFailed", message=f"cannot run uv on the node: {error.strerror}", kind="dependency"
        )
    assert process.stdout is not None
    lines = []
    for line in process.stdout:
        print(line, end="", flush=True)
        lines.append(line)
    if process.wait() == 0:
        return None
    first = next((i for i, line in enumerate(lines) if re.match(r"\s*(×|error:)", line)), 0)
    message = " ".join(re.sub(r"[×│├╰─▶]", " ", "".join(lines[first:])).split())[:1500]
    network = re.search(r"Failed to (fetch|download `)|error sending request|timed out", message)
    return Cause(type="BuildFailed", message=message, kind="network" if network else "dependency")


if __name__ == "__main__":
    sys.exit(_build(Path(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4:]))
