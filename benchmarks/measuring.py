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


@dataclass(frozen=True, kw_only=True)
class Row:
    """`found` is the ratio in words, and `detail` the figures that it was made from."""

    work: str
    against: str
    target: str
    found: str
    met: bool
    detail: str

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


def wall(command: Sequence[str], cwd: Path, env: Mapping[str, str] | None = None) -> float:
    """Seconds that the command takes. A time counts only if the command passed."""
    began = time.perf_counter()
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    took = time.perf_counter() - began
    if done.returncode:
        output = done.stdout + done.stderr
        raise RuntimeError(f"{' '.join(command)} exited with {done.returncode}:\n{output[-100_000:]}")
    return took


def pytest_command(*arguments: str) -> list[str]:
    """At its best: no plugin but those that the arguments name with -p, and nothing written."""
    quiet = ["-q", "--disable-plugin-autoload", "-p", "no:cacheprovider", "-c", os.devnull, "--rootdir", "."]
    return [sys.executable, "-m", "pytest", *quiet, *arguments]


def install_apart(folder: str | Path, *arguments: str) -> None:
    """For a peer whose requirements would change matrixrun's environment."""
    install = ["pip", "install", "--python", sys.executable, "--compile-bytecode", "--target", str(folder)]
    wall([find_tool("uv") or "uv", *install, *arguments], Path.cwd())


def write_configs(folder: Path, *overrides: str) -> None:
    """Writes the cells' configs to cells.json, so that a peer does the same work."""
    cells = plan_request(RunRequest(overrides=overrides, multirun=True, cwd=folder)).cells
    (folder / "cells.json").write_text(json.dumps([cell.config for cell in cells]))


def in_turn(sides: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, list[float]]:
    """The sides take turns, so that a machine that slows down slows all of them."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            times[name].append(side())
            print(f"  {name}: {times[name][-1]:.2f} s", file=sys.stderr, flush=True)
    return times


def seconds(times: Sequence[float]) -> str:
    spread = f" ({min(times):.3g} to {max(times):.3g}, n={len(times)})" if len(times) > 1 else " (once)"
    return f"{statistics.median(times):.3g} s{spread}"


def faster(work: str, against: str, target: float, ours: Sequence[float], theirs: Sequence[float]) -> Row:
    ratio = statistics.median(theirs) / statistics.median(ours)
    return Row(
        work=work,
        against=against,
        target="no slower" if target == 1 else f"{target:g}× faster",
        found=f"{ratio:.2f}×",
        met=ratio >= target,
        detail=f"{seconds(ours)} against {seconds(theirs)}",
    )
