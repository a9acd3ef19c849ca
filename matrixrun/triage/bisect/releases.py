"""Lists a package's releases. uv is asked, so that they come from the indexes that a trial installs from."""

import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from matrixrun.core.errors import RunError
from matrixrun.node.environments import find_tool


@dataclass(frozen=True)
class Index:
    """The releases that uv finds for an interpreter, in a folder and with some variables."""

    python: str
    cwd: Path
    variables: Mapping[str, str]

    def releases_between(self, name: str, first: str, last: str) -> list[str]:
        """Return the releases between two versions, in the direction from `first` to `last`."""
        low, high = sorted(Version(Version(text).public) for text in (first, last))
        found, wants_prereleases = [], low.is_prerelease or high.is_prerelease
        # uv has no command that lists releases, so each call finds the newest below the one before.
        while release := self.newest(f"{name}>={low},!={low},<={high},!={high}"):
            high = Version(Version(release).public)
            # uv falls back on a pre-release where nothing else is left.
            if wants_prereleases or not high.is_prerelease:
                found.append(str(high))
        return found if Version(first) > Version(last) else found[::-1]

    def newest(self, requirement: str) -> str | None:
        """Return the newest release that meets the requirement, or None if there is none."""
        options = ["--no-deps", "--no-header", "--no-annotate", "--quiet", "--color=never"]
        done = subprocess.run(
            [find_tool("uv") or "uv", "pip", "compile", "-", *options, "--python", self.python],
            input=requirement,
            cwd=self.cwd,
            env=self.variables,
            capture_output=True,
            errors="replace",
            check=False,
        )
        if done.returncode == 0:
            return done.stdout.partition("==")[2].strip() or None
        if "No solution found" in done.stderr:
            return None
        raise RunError(f"cannot list the releases of {requirement}: {' '.join(done.stderr.split())}")
