"""Finds the commits of the code that a cell imports."""

import contextlib
import json
import logging
import os
import subprocess
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from matrixrun.core.environment import Checkout
from matrixrun.node.versions import normalised_name

logger = logging.getLogger(__name__)

_STATUS_TIMEOUT_SECONDS = 10.0
# A git hook sets these. They would point every git command at the hook's repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")


def git_variables() -> dict[str, str]:
    """Return variables under which git uses the repository of its folder, and `status` writes nothing."""
    inherited = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    return {**inherited, "GIT_OPTIONAL_LOCKS": "0"}


def git(folder: str | Path, *arguments: str, timeout: float | None = None) -> str:
    """Return git's output. Raises CalledProcessError, or OSError if git or the folder is missing."""
    return subprocess.run(
        ["git", *arguments],
        cwd=folder,
        env=git_variables(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="surrogateescape",
        timeout=timeout,
        check=True,
    ).stdout


def read_checkout(folder: str | Path) -> Checkout | None:
    """Return the commit of the repository that holds the folder, or None if there is none."""
    options = ("--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=no")
    try:
        lines = git(folder, "status", *options, timeout=_STATUS_TIMEOUT_SECONDS).splitlines()
    except (OSError, subprocess.SubprocessError) as error:
        logger.debug("No commit is recorded for %s: %s", folder, getattr(error, "stderr", None) or error)
        return None
    commit = next(line.split()[-1] for line in lines if line.startswith("# branch.oid"))
    if commit == "(initial)":
        return None
    return Checkout(commit=commit, folder=str(folder), modified=any(line[:1] != "#" for line in lines))


def editable_installs(import_path: Iterable[str]) -> dict[str, Path]:
    """Return the source folder of each package that is installed in editable mode."""
    return {
        name: Path(urllib.parse.unquote(urllib.parse.urlsplit(origin["url"]).path))
        for name, origin in _origins(import_path)
        if origin.get("dir_info", {}).get("editable")
    }


def find_checkouts(import_path: Iterable[str], sources: Mapping[str, Path]) -> dict[str, Checkout]:
    """Return the commits of the installs from a repository's URL, of editable ones, and of `sources`."""
    import_path = list(import_path)
    from_urls = {
        name: Checkout(commit=origin["vcs_info"]["commit_id"])
        for name, origin in _origins(import_path)
        if "commit_id" in origin.get("vcs_info", {})
    }
    folders = {**editable_installs(import_path), **sources}
    return from_urls | {name: found for name, path in folders.items() if (found := read_checkout(path))}


def _origins(import_path: Iterable[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the `direct_url.json` of each package that has one, unless an earlier folder hides it."""
    seen = set()
    for metadata in (path for folder in import_path for path in Path(folder).glob("*.dist-info")):
        if (name := normalised_name(metadata.name.partition("-")[0])) not in seen:
            seen.add(name)
            with contextlib.suppress(OSError, ValueError):
                yield name, json.loads((metadata / "direct_url.json").read_bytes())
