"""Gates real vLLM against a healthy copy of itself: ten times with no fault, and once with each fault.

Both servers start once, since a start costs more than the measurements. Each run is a whole run of matrixrun.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from faulty_vllm import SLOWDOWN
from measuring import MATRIXRUN, Row
from serving import MODEL, running_server

from matrixrun.cell.drivers.openai.server import Server

_SUITE = """
set: {driver: openai, model.id: MODEL, baseline: {build: old}, history: null}
matrix:
  build:
    old: {server.url: "OLD_URL"}
    new: {server.url: "NEW_URL"}
cases:
  accuracy:
    set:
      workload: {data: {generator: copying}, rows: 300, score: contains, sampling.max_tokens: 1}
  latency:
    set:
      workload: {rows: 9, sampling.max_tokens: 2, load: {concurrency: 1, warmup: 1}, checks.non_empty: false}
      gates.latency_p50.max_rise: 10%
"""
_ENGINE = ["--enforce-eager", "--dtype=float32", "--kv-cache-memory-bytes=134217728", "--max-model-len=256"]
_WORK = "Real vLLM against a healthy copy"

_Gates = dict[str, dict[str, Any]]  # The entries of results.json, by metric.


def measure(quick: bool) -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with _server(folder / "old") as old, _server(folder / "new") as new:
            suite = _SUITE.replace("OLD_URL", old.address.url).replace("NEW_URL", new.address.url)
            (folder / "suites").mkdir()
            (folder / "suites/planted.yaml").write_text(suite.replace("MODEL", MODEL))
            return [
                _fault_row(folder, "accuracy", "accuracy", "Attention that is scaled by 0.9"),
                _fault_row(folder, "latency", "latency_p50", f"{SLOWDOWN:.0%} more work in each step"),
                _healthy_row([_run(folder, "none") for _ in range(2 if quick else 10)]),
            ]


def _server(fault_file: Path) -> AbstractContextManager[Server]:
    fault_file.write_text("none")
    script = [sys.executable, str(Path(__file__).with_name("faulty_vllm.py")), str(fault_file)]
    return running_server([*script, "serve", MODEL, "--host=127.0.0.1", "--port={port}", *_ENGINE])


def _run(folder: Path, fault: str) -> tuple[int, _Gates]:
    """Run the suite with this fault in the new server. Return the exit code, and that server's gates."""
    (folder / "new").write_text(fault)
    start = time.perf_counter()
    done = subprocess.run([*MATRIXRUN, "suite=planted"], cwd=folder, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        raise RuntimeError(f"matrixrun exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    cells = json.loads((folder / "reports/latest/results.json").read_text())["cells"]
    gates = {
        gate["metric"]: gate for cell in cells if cell["axes"]["build"] == "new" for gate in cell["gates"]
    }
    if len(gates) < 2:
        raise RuntimeError(f"a cell did not reach its gate:\n{done.stdout}{done.stderr}")
    states = "; ".join(f"{gate['state']} {_describe(gate)}" for gate in gates.values())
    print(f"  {fault}, {time.perf_counter() - start:.0f} s: {states}", file=sys.stderr, flush=True)
    return done.returncode, gates


def _fault_row(folder: Path, fault: str, metric: str, description: str) -> Row:
    code, gates = _run(folder, fault)
    is_caught = code == 1 and gates[metric]["state"] == "failed"
    return Row(
        work=_WORK,
        against=description,
        target="Caught",
        found="Caught" if is_caught else f"Not caught: {gates[metric]['state']}",
        met=is_caught,
        detail=_describe(gates[metric]),
    )


def _healthy_row(runs: list[tuple[int, _Gates]]) -> Row:
    green = sum(code == 0 for code, _ in runs)
    latencies = [gates["latency_p50"] for _, gates in runs]
    changes = [gate["value"] / gate["baseline"] - 1 for gate in latencies]
    pairs = [gate["rounds"] for gate in latencies]
    states = Counter(gate["state"] for _, gates in runs for gate in gates.values())
    return Row(
        work=_WORK,
        against=f"No fault, {len(runs)} runs",
        target="All green",
        found=f"{green} green",
        met=green == len(runs),
        detail=f"Latency {min(changes):+.1%} to {max(changes):+.1%}, in {min(pairs)} to {max(pairs)} pairs;"
        f" {states['noisy']} warned of noise",
    )


def _describe(gate: dict[str, Any]) -> str:
    return f"`{gate['metric']}` {gate['value']:.3g} against {gate['baseline']:.3g}; {gate['detail']}"
