"""Builds a cell's environment with uv, once for all runs on the node.

Run as `python -m matrixrun.node.environments FOLDER UV PYTHON REQUIREMENT...`, under a supervisor.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from matrixrun.cell import channel
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Config, digest
from matrixrun.core.config import CellConfig, EnvironmentConfig
from matrixrun.node.folders import cache_folder, locked, remove_tree
from matrixrun.node.messages import NodeSetup

_NOT_SOURCE = re.compile(r"\..*|__pycache__|build|dist|reports|.*\.egg-info")


def environment_key(config: Config) -> str:
    """Return a key that is equal for cells that run in the same environment."""
    environment = CellConfig(config).environment
    if not environment.python and not environment.packages:
        return "own"
    return digest([environment.python, environment.packages])


def resolve_interpreter(environment: EnvironmentConfig, setup: NodeSetup) -> tuple[str, list[str] | None]:
    """Return the path of the cell's Python, and the command that builds its environment if one is needed."""
    python, packages = environment.python, environment.packages
    is_version = bool(python and re.fullmatch(r"\d+(\.\d+)*", python))
    if not python:
        python = sys.executable
    elif "/" in python:
        python = os.path.abspath(Path(setup.cwd, python).expanduser())  # noqa: PTH100 (keeps a venv's link)
        python = f"{python}/bin/python" if Path(python).is_dir() else python
    elif not is_version:
        python = shutil.which(python, path=setup.environ.get("PATH")) or python
    if not packages and not is_version:
        return python, None
    requirements = [_requirement(name, text, setup) for name, text in sorted(packages.items())]
    contents = [
        _content_digest(source) for text in packages.values() if (source := _local_source(text, setup))
    ]
    folder = cache_folder(setup.environ) / "environments" / digest([python, requirements, contents])
    build = [sys.executable, "-m", __name__, str(folder), find_tool("uv") or "uv", python, *requirements]
    return str(folder / "bin" / "python"), build


def find_tool(name: str) -> str | None:
    """Find a program that was installed with matrixrun, even if its folder is not on PATH."""
    sibling = Path(sys.executable).with_name(name)
    return str(sibling) if sibling.exists() else shutil.which(name)


def _requirement(name: str, text: str | None, setup: NodeSetup) -> str:
    """Turn an entry of `environment.packages` into a pip requirement."""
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


def _content_digest(source: Path) -> str:
    total = hashlib.sha256()
    for path in _source_files(source):
        total.update(bytes(path.relative_to(source)))
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                total.update(chunk)
    return total.hexdigest()


def _source_files(path: Path, top: bool = True) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and not (path / "pyvenv.cfg").exists():
        for entry in sorted(path.iterdir()):
            is_generated = _NOT_SOURCE.fullmatch(entry.name) and (
                top or entry.name not in ("build", "dist", "reports")
            )
            if not is_generated and not (entry.is_symlink() and entry.is_dir()):
                yield from _source_files(entry, top=False)


def _build(folder: Path, uv: str, python: str, requirements: list[str]) -> int:
    # An environment cannot be moved into place once built, so a marker file shows that it is complete.
    marker = folder / "whole"
    with locked(folder.with_suffix(".lock")):
        if marker.exists():
            return 0
        remove_tree(folder)
        for step in _build_steps(folder, uv, python, requirements):
            if failure := _run_step(step):
                remove_tree(folder)
                channel.send(channel.Result(cause=failure))
                return 1
        marker.touch()
    return 0


def _build_steps(folder: Path, uv: str, python: str, requirements: list[str]) -> Iterator[list[str]]:
    yield [uv, "venv", "--no-project", "--python", python, str(folder)]
    if requirements:
        # uv would otherwise reuse its build of a local folder whose code has changed.
        local = [requirement.partition(" @ ")[0] for requirement in requirements if " @ file:" in requirement]
        options = ["--compile-bytecode", *(f"--reinstall-package={name}" for name in local)]
        yield [uv, "pip", "install", "--python", str(folder), *options, "--", *requirements]


def _run_step(command: list[str]) -> Cause | None:
    """Run uv and pass its output on. Return the cause if it fails."""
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
