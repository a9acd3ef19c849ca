"""Times 12 workloads on one model with `share_engine` and without. cuda.py runs the same cells on a GPU."""

import json
import os
import tempfile
from pathlib import Path

from measuring import MATRIXRUN, Row, speedup_row, time_alternately, wall_time

WORK, CELLS, TARGET = "12 workloads on one model", 12, 3
MATRIX = """
matrix:
  workload.data.length: [16, 32, 64, 128]
  workload.rows: [2, 4, 8]
"""
_ON_CPU = """
defaults: [_cpu, _self_]
set:
  model: distilgpt2
  workload.data: {generator: tokens, length: 16, vocabulary: 1000}
  workload.sampling: {max_tokens: 8, ignore_eos: true}
  history: null
"""


def require_loads(folder: Path, expected: int) -> None:
    """Raise RuntimeError unless each cell of the latest run passed at once, with this many loads in all."""
    cells = json.loads((folder / "reports/latest/results.json").read_text())["cells"]
    attempts = [attempt for cell in cells for attempt in cell["attempts"]]
    loads = sum("load_seconds" in attempt["metrics"] for attempt in attempts)
    if [attempt["ending"] for attempt in attempts] != ["passed"] * CELLS or loads != expected:
        raise RuntimeError(f"{len(attempts)} attempts had {loads} loads, and {expected} were expected")


def measure(quick: bool) -> list[Row]:
    from huggingface_hub import snapshot_download

    snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "*.safetensors"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "suites").mkdir()
        (folder / "suites/workloads.yaml").write_text(_ON_CPU + MATRIX)

        def run(*, shared: bool) -> float:
            env = {**os.environ, "MATRIXRUN_CACHE": tempfile.mkdtemp(dir=folder)}
            seconds = wall_time([*MATRIXRUN, "suite=workloads", f"share_engine={shared}"], folder, env)
            require_loads(folder, 1 if shared else CELLS)
            return seconds

        sides = {"shared": lambda: run(shared=True), "alone": lambda: run(shared=False)}
        times = time_alternately(sides, 1 if quick else 3)
    work = f"{WORK}, on a CPU: `share_engine`, one load"
    return [speedup_row(work, "an engine for each cell", TARGET, times["shared"], times["alone"])]
