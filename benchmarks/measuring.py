"""What the benchmarks share: timing commands side by side, and the rows of the table."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from matrixrun.node.environments import find_tool
from matrixrun.runner.planning import plan_request
from matrixrun.runner.request import RunRequest

MATRIXRUN = [sys.executable, "-m", "matrixrun"]
# These make pytest fastest: it loads only the plugins named with -p, and writes no cache.
PYTEST_OPTIONS = [
    "-q",
    "--disable-plugin-autoload",
    "-p",
    "no:cacheprovider",
    "-c",
    os.devnull,
    "--rootdir",
    ".",
]


@dataclass(frozen=True, kw_only=True)
class Row:
    """One row of the table in docs/performance.md."""

    work: str
    against: str
    target: str
    found: str  # The result, such as a ratio.
    met: bool
    detail: str  # The measurements behind the result.

    def __str__(self) -> str:
        cells = (
            self.work,
            self.against,
            self.target,
            self.found,
            "yes" if self.met else "**no**",
            self.detail,
        )
        return f"| {' | '.join(cells)} |"


HEADER = "| Work | Against | Target | Found | Met | Figures |\n|---|---|---|---|---|---|"


def wall_time(command: Sequence[str], cwd: Path, env: Mapping[str, str] | None = None) -> float:
    """Return the seconds that a command takes. Raise RuntimeError if it fails."""
    start = time.perf_counter()
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    elapsed = time.perf_counter() - start
    if done.returncode:
        output = done.stdout + done.stderr
        raise RuntimeError(f"{' '.join(command)} exited with {done.returncode}:\n{output[-100_000:]}")
    return elapsed


def pytest_command(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "pytest", *PYTEST_OPTIONS, *arguments]


def install_into(folder: str | Path, *arguments: str) -> None:
    """Install a peer into `folder`, because its requirements would change matrixrun's environment."""
    install = ["pip", "install", "--python", sys.executable, "--compile-bytecode", "--target", str(folder)]
    wall_time([find_tool("uv") or "uv", *install, *arguments], Path.cwd())


def write_configs(folder: Path, *overrides: str, count: int | None = None) -> None:
    """Write the first `count` cells' configs, or all, to cells.json, so that a peer does the same work."""
    cells = plan_request(RunRequest(overrides=overrides, multirun=True, cwd=folder)).cells
    (folder / "cells.json").write_text(json.dumps([cell.config for cell in cells[:count]]))


def time_alternately(sides: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, list[float]]:
    """Time the compared programs in rotation, so that a change in the machine's load affects them equally."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            times[name].append(side())
            print(f"  {name}: {times[name][-1]:.2f} s", file=sys.stderr, flush=True)
    return times


def format_times(times: Sequence[float]) -> str:
    spread = f" ({min(times):.3g} to {max(times):.3g}, n={len(times)})" if len(times) > 1 else " (once)"
    return f"{statistics.median(times):.3g} s{spread}"


def speedup_row(
    work: str, against: str, target: float, ours: Sequence[float], theirs: Sequence[float]
) -> Row:
    ratio = statistics.median(theirs) / statistics.median(ours)
    return Row(
        work=work,
        against=against,
        target="no slower" if target == 1 else f"{target:g}× faster",
        found=f"{ratio:.2f}×",
        met=ratio >= target,
        detail=f"{format_times(ours)} against {format_times(theirs)}",
    )
