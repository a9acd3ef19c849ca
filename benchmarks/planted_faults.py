"""Gates real vLLM against itself without a fault: ten times with none, and once with each of two faults.

The server starts once, since a start costs more than the measurements. One server answers for both sides,
because two that were started alike can differ in latency by several percent throughout.
"""

import functools
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from faulty_vllm import ATTENTION_SCALE, SLOWDOWN
from measuring import MATRIXRUN, Row
from serving import MODEL, running_server

_SUITE = """
set:
  driver: openai
  model.id: ${vars.model}
  baseline: {build: old}
  history: null
  cluster.cpus: 1  # The server has one fault at a time, so cells must not overlap.
matrix:
  build:
    old: {server.url: "${vars.server}/none/v1"}
    new: {server.url: "${vars.server}/${vars.fault}/v1"}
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
_WORK = "Real vLLM against itself without the fault"

_Outcome = tuple[int, dict[str, dict[str, Any]]]  # A run's exit code, and the new side's gates by metric.


def measure(quick: bool) -> list[Row]:
    script = str(Path(__file__).with_name("faulty_vllm.py"))
    command = [sys.executable, script, "serve", MODEL, "--host=127.0.0.1", "--port={port}", *_ENGINE]
    with tempfile.TemporaryDirectory() as name, running_server(command) as server:
        folder = Path(name)
        (folder / "suites").mkdir()
        (folder / "suites/planted.yaml").write_text(_SUITE)
        run = functools.partial(_run, folder, server.address.url.removesuffix("/v1"))
        return [
            _fault_row(f"Attention that is scaled by {ATTENTION_SCALE}", run("accuracy"), "accuracy"),
            _fault_row(f"{SLOWDOWN:.0%} more work in each step", run("latency"), "latency_p50"),
            _healthy_row([run("none") for _ in range(2 if quick else 10)]),
        ]


def _run(folder: Path, url: str, fault: str) -> _Outcome:
    start = time.perf_counter()
    overrides = ["suite=planted", f"vars.model={MODEL}", f"vars.server={url}", f"vars.fault={fault}"]
    done = subprocess.run([*MATRIXRUN, *overrides], cwd=folder, capture_output=True, text=True)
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


def _fault_row(description: str, outcome: _Outcome, metric: str) -> Row:
    code, gates = outcome
    is_caught = code == 1 and gates[metric]["state"] == "failed"
    return Row(
        work=_WORK,
        against=description,
        target="Caught",
        found="Caught" if is_caught else f"Not caught: {gates[metric]['state']}",
        met=is_caught,
        detail=_describe(gates[metric]),
    )


def _healthy_row(runs: list[_Outcome]) -> Row:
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
