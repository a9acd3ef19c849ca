"""Measures how a scored cell grows with its rows, and how long it keeps other cells waiting."""

import json
import os
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from measuring import MATRIXRUN, Row, wall_time

from matrixrun.core.config import CellConfig
from matrixrun.results.checks.evaluate import run_checks
from matrixrun.storage.journal import read_run

_ROWS = (10_000, 50_000, 100_000)
_MAX_GROWTH = 1.25
_MAX_WAIT_SECONDS = 1.0
_SHORT_CELLS = 300
# The driver has no model, so that only matrixrun's own work is measured.
_DRIVER = """
import os, pathlib, resource, threading, time
from contextlib import contextmanager
from matrixrun.cell.model_driver import ModelDriver
from matrixrun.cell.outputs import Answer

# The metric peak_memory is sampled too rarely for a cell of a few seconds.
def record_peak():
    out = pathlib.Path(os.environ["MATRIXRUN_OUT"])
    while True:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        (out / "peak").write_text('{"max_rss": %d}' % peak)
        (out / "peak").replace(out / "metrics.json")
        time.sleep(0.05)

class Adder(ModelDriver):
    @contextmanager
    def engine(self, config):
        threading.Thread(target=record_peak, daemon=True).start()
        yield self

    def answer(self, batch):
        working = "First take the jars on each shelf, and then add them up. " * 4
        return [
            Answer(row=row.number, text=f"{working}That is {row.number - (row.number % 4 == 0)}.",
                   token_ids=list(range(64)))
            for row in batch.rows
        ]

def short(config):
    time.sleep(0.1)
"""
_SUITE = """
set: {history: null, cluster.cpus: 2, resources.cpus: 1}
cases:
  scored:
    set: {driver: adder, model.id: ., estimate: 1h, workload: {data: sums.jsonl, score: number}}
  short:
    set: {function: "adder:short", estimate: 1s}
    matrix: {vars.n: %s}
"""
# The runner's own usage, without Ray's processes, is only known inside it.
_RUNNER = """
import resource, sys
from matrixrun.cli.main import main
status = main(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_SELF)
open("usage", "w").write(f"{usage.ru_utime + usage.ru_stime} {usage.ru_maxrss * 1024}")
sys.exit(status)
"""


def measure(quick: bool) -> list[Row]:
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="b") as name:  # Ray's socket paths must be short.
        folder = Path(name)
        env = _write_project(folder)
        rounds = [[_cost(folder, env, count) for count in _ROWS] for _ in range(1 if quick else 2)]
        # Other work on the machine only adds to a cost, so the least is the best estimate.
        costs = [min(runs) for runs in zip(*rounds, strict=True)]
        rows = [
            _growth_row("CPU time", [cost[0] for cost in costs], "s", 1),
            _growth_row("the runner's peak memory", [cost[1] for cost in costs], "MiB", 2**20),
            _growth_row("the cell's peak memory", [cost[2] for cost in costs], "MiB", 2**20),
        ]
        return [*rows, _waiting_row(folder, env)]


def _write_project(folder: Path) -> dict[str, str]:
    files = {
        "adder.py": _DRIVER,
        "adder-0.dist-info/METADATA": "Name: adder\nVersion: 0\n",
        "adder-0.dist-info/entry_points.txt": "[matrixrun.drivers]\nadder = adder:Adder\n",
        "suites/sums.yaml": _SUITE % list(range(_SHORT_CELLS)),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return {**os.environ, "PYTHONPATH": str(folder)}


def _cost(folder: Path, env: dict[str, str], count: int) -> tuple[float, int, int]:
    """Run one scored cell. Return the CPU seconds of the runner and the cell, and the peak bytes of each."""
    story = "A shop keeps its jars on two shelves, and counts them each evening. " * 3
    with (folder / "sums.jsonl").open("w") as file:
        for total in range(1, count + 1):
            record = {"question": f"{story}What is {total - 1} and 1?", "answer": f"Add them.\n#### {total}"}
            file.write(json.dumps(record) + "\n")
    seconds = wall_time([sys.executable, "-c", _RUNNER, "suite=sums", "--only", "case=scored"], folder, env)
    (cell,) = json.loads((folder / "reports/latest/results.json").read_text())["cells"]
    metrics = cell["attempts"][0]["metrics"]
    if metrics["accuracy"] != 0.75:
        raise RuntimeError(f"three answers in four are right, and the accuracy is {metrics['accuracy']}")
    runner_seconds, runner_bytes = (folder / "usage").read_text().split()
    cost = float(runner_seconds) + metrics["cpu_seconds"], int(runner_bytes), metrics["max_rss"]
    print(f"  {count:,} rows: {seconds:.1f} s in all, {cost}", file=sys.stderr, flush=True)
    return cost


def _growth_row(what: str, values: list[float], unit: str, scale: float) -> Row:
    """Compare the cost of each further row in the two steps, which leaves out the cost of starting."""
    low, high = (
        (b - a) / (more - fewer) for (fewer, a), (more, b) in pairwise(zip(_ROWS, values, strict=True))
    )
    return Row(
        work=f"A scored row between {_ROWS[1]:,} and {_ROWS[2]:,}: {what}",
        against=f"One between {_ROWS[0]:,} and {_ROWS[1]:,}",
        target=f"at most {_MAX_GROWTH}×",
        found=f"{high / low:.2f}×",
        met=high / low <= _MAX_GROWTH,
        detail=", ".join(
            f"{value / scale:.3g} {unit} for {rows:,}" for rows, value in zip(_ROWS, values, strict=True)
        ),
    )


def _waiting_row(folder: Path, env: dict[str, str]) -> Row:
    """Run short cells beside the largest one, and find the longest time in which none of them ran."""
    wall_time([*MATRIXRUN, "suite=sums"], folder, env)
    run_folder = folder / "reports/latest"
    records = list(read_run(run_folder).records.values())
    (scored,) = (record for record in records if record.cell.axes["case"] == "scored")
    start = time.perf_counter()
    run_checks(CellConfig(scored.cell.config), run_folder / scored.attempts[0].out, {}, folder)
    checking = time.perf_counter() - start
    short = sorted(
        (record.attempts[0].start, record.attempts[0].end) for record in records if record is not scored
    )
    if short[-1][1] < scored.attempts[0].end + checking:
        raise RuntimeError("the short cells ended before the scored cell was checked")
    wait = max(next_start - end for (_, end), (next_start, _) in pairwise(short))
    return Row(
        work=f"The longest wait of other cells, beside {_ROWS[-1]:,} scored rows",
        against="The time of its checks",
        target=f"under {_MAX_WAIT_SECONDS:g} s",
        found=f"{wait:.2f} s",
        met=wait < _MAX_WAIT_SECONDS,
        detail=f"{_SHORT_CELLS} cells of 0.1 s; the checks take {checking:.2g} s",
    )
