"""Checks the client of `workload.load`: against a server with known timings, and beside vLLM's own client."""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from measuring import Row, wall_time

from matrixrun.cell.drivers.openai.api import Api
from matrixrun.cell.drivers.openai.client import Client
from matrixrun.cell.drivers.openai.server import Server, local_address
from matrixrun.cell.drivers.vllm.patches import alias_cpu_build
from matrixrun.cell.measurements import Measurements, to_metrics
from matrixrun.cell.processes import wait_until
from matrixrun.cell.workload.rows import load_batches
from matrixrun.core.config import CellConfig

MODEL = "distilbert/distilgpt2"
_STREAMS = 512
_PROMPT_TOKENS, _ANSWER_TOKENS, _CONCURRENCY, _REQUESTS = 64, 16, 4, 96
_VLLM = str(Path(sys.executable).with_name("vllm"))
_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "no_proxy": "127.0.0.1",
    # The engine keeps to one core, so that either client has another.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
# Each of our metrics, with its name in the results of `vllm bench serve`.
_NAMES = {
    "ttft_mean": "mean_ttft_ms",
    "ttft_p50": "median_ttft_ms",
    "tpot_p50": "median_tpot_ms",
    "itl_p50": "median_itl_ms",
    "latency_p50": "median_e2el_ms",
    "tokens_per_second": "output_throughput",
}


def measure_streams(quick: bool) -> list[Row]:
    cores, added = os.sched_getaffinity(0), []
    with _timed_server(ttft=0.5, gap=0.025) as server:
        os.sched_setaffinity(0, {min(cores)})
        try:
            for _ in range(1 if quick else 3):
                ours = _ours(server, "timed", requests=4 * _STREAMS, concurrency=_STREAMS, tokens=64)
                real, most = json.loads(server.read_optional("/measured"))
                added.append((ours["ttft_p50"] - real) * 1000)
        finally:
            os.sched_setaffinity(0, cores)
    found = statistics.median(added)
    return [
        Row(
            work=f"The load client on one core, {_STREAMS} streams of 40 tokens a second",
            against="the median TTFT that a stub server measures of itself",
            target="under 5 ms more",
            found=f"{found:.1f} ms",
            met=found < 5 and most == _STREAMS,
            detail=f"{min(added):.1f} to {max(added):.1f} ms, n={len(added)}; {most} streams at once",
        )
    ]


def measure(quick: bool) -> list[Row]:
    alias_cpu_build()
    engine = ["--enforce-eager", "--dtype=float32", "--kv-cache-memory-bytes=134217728"]
    with running_server([_VLLM, "serve", MODEL, "--host=127.0.0.1", "--port={port}", *engine]) as server:
        rows = [_compare("real vLLM", server, 1 if quick else 7)]
    with _timed_server(ttft=0.1, gap=0.02) as server:
        return [*rows, _compare("a stub with fixed timings", server, 1)]


def _compare(name: str, server: Server, repeats: int) -> Row:
    ours, theirs = [], []
    for seed in range(repeats):
        ours.append(_ours(server, MODEL, _REQUESTS, _CONCURRENCY, _ANSWER_TOKENS))
        theirs.append(_theirs(server, seed))
        print(
            f"  { ({metric: (ours[-1][metric], theirs[-1][metric]) for metric in _NAMES}) }", file=sys.stderr
        )
    changes = {
        metric: statistics.median(run[metric] for run in ours) / statistics.median(r[metric] for r in theirs)
        - 1
        for metric in _NAMES
    }
    worst = max(map(abs, changes.values()))
    return Row(
        work=f"The load client's figures, on {name}",
        against="`vllm bench serve` on the same server",
        target="within 5%",
        found=f"{worst:.1%}",
        met=worst <= 0.05,
        detail=", ".join(f"`{metric}` {change:+.1%}" for metric, change in changes.items())
        + f"; n={repeats}",
    )


def _ours(server: Server, model: str, requests: int, concurrency: int, tokens: int) -> Mapping[str, float]:
    workload = {
        "data": {"generator": "tokens", "length": _PROMPT_TOKENS},
        "rows": requests,
        "sampling": {"max_tokens": tokens},
        "load": {"concurrency": concurrency},
    }
    config = CellConfig({"workload": workload})
    client, (batch,) = Client(server, Api(server, "generate", model), config), load_batches(config.workload)
    client.begin([batch])
    client.answer(batch)
    return to_metrics([client.end(Measurements())])


def _theirs(server: Server, seed: int) -> Mapping[str, float]:
    options = {
        "base-url": server.address.url.removesuffix("/v1"),
        "model": MODEL,
        "dataset-name": "random",
        "random-input-len": _PROMPT_TOKENS,
        "random-output-len": _ANSWER_TOKENS,
        "num-prompts": _REQUESTS,
        "max-concurrency": _CONCURRENCY,
        "num-warmups": _CONCURRENCY,
        "temperature": 0,
        "seed": seed,
        "percentile-metrics": "ttft,tpot,itl,e2el",
        "result-filename": "result.json",
    }
    command = [_VLLM, "bench", "serve", "--save-result", *(f"--{k}={v}" for k, v in options.items())]
    with tempfile.TemporaryDirectory() as folder:
        wall_time(command, Path(folder), os.environ | _VARIABLES)
        result = json.loads(Path(folder, "result.json").read_text())
    if result["failed"]:
        raise RuntimeError(f"{result['failed']} requests of vllm bench serve failed")
    return {ours: result[name] / (1000 if name.endswith("_ms") else 1) for ours, name in _NAMES.items()}


def _timed_server(ttft: float, gap: float) -> AbstractContextManager[Server]:
    script = str(Path(__file__).with_name("timed_server.py"))
    return running_server([sys.executable, script, "{port}", str(ttft), str(gap)])


@contextmanager
def running_server(command: Sequence[str]) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server, words = Server(local_address(port, None)), [word.replace("{port}", str(port)) for word in command]
    with subprocess.Popen(words, env=os.environ | _VARIABLES, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: process.poll() is not None or bool(server.read_optional("/v1/models")), 600)
            if process.poll() is not None:
                raise RuntimeError(f"{words[0]} exited with {process.returncode}")
            yield server
        finally:
            process.terminate()
