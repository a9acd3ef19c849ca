"""Builds a cell's environment with uv, once for all runs on the node.

Run as `python -m matrixrun.node.environments UV BUILD...`, under a supervisor. Each BUILD is JSON.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from matrixrun.cell import channel
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Config, digest
from matrixrun.core.config import CellConfig, EnvironmentConfig
from matrixrun.node.folders import cache_folder, locked, remove_tree
from matrixrun.node.messages import NodeSetup
from matrixrun.node.overlays import extending, interpreter_import_path
from matrixrun.node.versions import normalised_name, package_versions

_NOT_SOURCE = re.compile(r"\..*|__pycache__|build|dist|reports|.*\.egg-info")


class _Build(NamedTuple):
    """One virtual environment to build."""

    folder: str
    python: str
    requirements: list[str]
    is_overlay: bool  # Whether it has the packages of `python` too.


def environment_key(config: Config) -> str:
    """Return a key that is equal for cells that run in the same environment."""
    environment = CellConfig(config).environment
    if not (environment.python or environment.packages or environment.overlay):
        return "own"
    return digest([environment.python, environment.packages, environment.overlay])


def base_interpreter(
    environment: EnvironmentConfig, cwd: str, environ: Mapping[str, str]
) -> tuple[str, bool]:
    """Return the interpreter that `environment.python` names, and whether that is only a version."""
    python = environment.python
    is_version = bool(python and re.fullmatch(r"\d+(\.\d+)*", python))
    if not python:
        python = sys.executable
    elif "/" in python:
        python = os.path.abspath(Path(cwd, python).expanduser())  # noqa: PTH100 (keeps a venv's link)
        python = f"{python}/bin/python" if Path(python).is_dir() else python
    elif not is_version:
        python = shutil.which(python, path=environ.get("PATH")) or python
    return python, is_version


def resolve_interpreter(environment: EnvironmentConfig, setup: NodeSetup) -> tuple[str, list[str] | None]:
    """Return the path of the cell's Python, and the command that builds its environment if one is needed."""
    python, is_version = base_interpreter(environment, setup.cwd, setup.environ)
    builds = []
    if environment.packages or is_version:
        builds.append(_plan_build(python, environment.packages, setup))
        python = f"{builds[-1].folder}/bin/python"
    if environment.overlay:
        # What an overlay has to install depends on the packages beneath it.
        beneath = {} if builds else _listed_versions(python)
        builds.append(_plan_build(python, environment.overlay, setup, beneath))
        python = f"{builds[-1].folder}/bin/python"
    command = [sys.executable, "-m", __name__, find_tool("uv") or "uv", *map(json.dumps, builds)]
    return python, command if builds else None


def _listed_versions(python: str) -> dict[str, str]:
    # If the interpreter does not run, the build fails too, and reports why.
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return package_versions(interpreter_import_path(python))
    return {}


def _plan_build(
    python: str, packages: Mapping[str, str], setup: NodeSetup, beneath: Mapping[str, str] | None = None
) -> _Build:
    requirements = [_requirement(name, text, setup) for name, text in sorted(packages.items())]
    contents = [
        _content_digest(source) for text in packages.values() if (source := _local_source(text, setup))
    ]
    name = digest([python, requirements, contents, *([] if beneath is None else [beneath])])
    folder = cache_folder(setup.environ) / "environments" / name
    return _Build(str(folder), python, requirements, is_overlay=beneath is not None)


def source_folders(environment: EnvironmentConfig, setup: NodeSetup) -> dict[str, Path]:
    """Return the folders that the cell names code in: by package, and by entry of `environment.paths`."""
    packages = {**environment.packages, **environment.overlay}
    sources = {normalised_name(name): _local_source(text, setup) for name, text in packages.items()}
    sources |= {path: Path(setup.cwd, os.path.expanduser(path)).resolve() for path in environment.paths or ()}  # noqa: PTH111
    return {name: path for name, path in sources.items() if name != "." and path and path.is_dir()}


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


def _build(uv: str, build: _Build) -> int:
    folder = Path(build.folder)
    # An environment cannot be moved into place once built, so a marker file shows that it is complete.
    marker = folder / "whole"
    with locked(folder.with_suffix(".lock")):
        if marker.exists():
            return 0
        remove_tree(folder)
        create = [uv, "venv", "--no-project", "--python", build.python, build.folder]
        if failure := _run_step(create) or _install(uv, build):
            remove_tree(folder)
            channel.send(channel.Result(cause=failure))
            return 1
        marker.touch()
    return 0


def _install(uv: str, build: _Build) -> Cause | None:
    if not (requirements := build.requirements):
        return None
    # uv would otherwise reuse its build of a local folder whose code has changed.
    local = [requirement.partition(" @ ")[0] for requirement in requirements if " @ file:" in requirement]
    options = ["--compile-bytecode", *(f"--reinstall-package={name}" for name in local)]
    install = [uv, "pip", "install", "--python", build.folder, *options]
    if not build.is_overlay:
        return _run_step([*install, "--", *requirements])
    # As overrides, the versions are installed even if they exclude each other. The file is in memory,
    # because a URL may hold a secret.
    with open(os.memfd_create("overrides"), "w") as overrides, extending(Path(build.folder), build.python):  # noqa: PTH123
        print(*requirements, sep="\n", file=overrides, flush=True)
        path = f"/proc/{os.getpid()}/fd/{overrides.fileno()}"
        return _run_step([*install, "--overrides", path, "--", *requirements])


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
    sys.exit(any(_build(sys.argv[1], _Build(*json.loads(text))) for text in sys.argv[2:]))
