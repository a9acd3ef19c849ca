"""Real vLLM on one real GPU: 24 cells of a 1B model, against pytest and xdist.

python benchmarks/cuda.py [SIDE...] [--folder DIR]

With --folder, the times and the caches are kept there, so that the sides can be run one at a time. A side
that needs filled caches uses those that the side with empty caches left. BENCH_MODEL names the model.
The side `driver` runs the test file of the side `pytest` under matrixrun. BENCH_TESTS cuts both short.
The sides `one-engine-*` and `own-engines-*` run 12 workloads on that model, with `share_engine` and without.
"""

import argparse
import bisect
import importlib.util
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import shared_engine
from measuring import (
    HEADER,
    MATRIXRUN,
    PYTEST_OPTIONS,
    Row,
    pytest_command,
    speedup_row,
    wall_time,
    write_configs,
)

from matrixrun.node.devices.host import cores
from matrixrun.node.devices.nvidia import find_gpus

_MODEL = os.environ.get("BENCH_MODEL", "unsloth/Llama-3.2-1B-Instruct")
_CELLS = 24
_TESTS = min(int(os.environ.get("BENCH_TESTS", _CELLS)), _CELLS)
_SHARED = """
set:
  model: MODEL
  engine.max_model_len: 2048
  workload.data: {generator: tokens, length: 64, vocabulary: 1000}
  workload.rows: 16
  workload.sampling: {max_tokens: 50, ignore_eos: true}
  workload.checks: {finish_reason: length}
  cluster.gpus: 1
  history: null
"""
_ALIKE = """
matrix:
  engine.seed: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]
  engine.enforce_eager: [true, false]
"""
# The same mix as in gpu.py: small models are the most common, and the largest takes half of an 80 GB card.
_MIXED = """
  engine: {enforce_eager: true, load_format: dummy}
x-wide: &wide {hidden_size: 4096, intermediate_size: 14336, head_dim: 128}
matrix:
  size:
    300m: {engine.hf_overrides: {hidden_size: 1024, intermediate_size: 4096}}
    1b: {engine.hf_overrides: {hidden_size: 2048}}
    3b: {engine.hf_overrides: {<<: *wide, num_hidden_layers: 12}}
    7b: {engine.hf_overrides: {<<: *wide, num_hidden_layers: 32}}
    18b: {engine.hf_overrides: {<<: *wide, num_hidden_layers: 76}}
  engine.seed: [1, 2, 3, 4, 5, 6, 7, 8]
exclude:
  - {size: 1b, engine.seed: ">6"}
  - {size: 3b, engine.seed: ">4"}
  - {size: [7b, 18b], engine.seed: ">3"}
"""
# Under xdist a test takes only the KV cache that its prompts need, and each worker has its own ports,
# as someone would tune it by hand.
_PEER = """
import gc, json, os, pathlib, random, pytest
from vllm import LLM, SamplingParams

CONFIGS = json.loads(pathlib.Path("cells.json").read_text())
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ["VLLM_PORT"] = str(20_000 + 100 * int(worker[2:]))
SMALL = {"gpu_memory_utilization": 0.03, "kv_cache_memory_bytes": 2**30}

@pytest.mark.parametrize("n", range(len(CONFIGS)))
def test_generate(n):
    memory = SMALL if "PYTEST_XDIST_WORKER" in os.environ else {}
    llm = LLM(CONFIGS[n]["model"]["id"], **CONFIGS[n]["engine"], **memory)
    try:
        prompts = [{"prompt_token_ids": random.Random(row).choices(range(1000), k=64)} for row in range(16)]
        sampling = SamplingParams(temperature=0, max_tokens=50, ignore_eos=True)
        results = llm.generate(prompts, sampling, use_tqdm=False)
        assert [len(result.outputs[0].token_ids) for result in results] == [50] * 16
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()
"""
_AUTO = "resources.gpu_memory=auto"
_WORK = f"{_CELLS} vLLM cells on one GPU"
# Each row: matrixrun's side, the peer's side, their descriptions, and the target.
_ROWS = (
    ("defaults", "pytest", "defaults, empty caches", "pytest, an engine per test", 1.8),
    ("auto-empty", "pytest", "`auto`, empty caches", "pytest, an engine per test", 6),
    ("auto-filled", "pytest", "`auto`, filled caches", "the same, with empty caches", 10),
    ("auto-empty", "xdist-empty", "`auto`, empty caches", "xdist, tuned by hand, empty caches", 1.4),
    ("auto-filled", "xdist-filled", "`auto`, filled caches", "xdist, tuned by hand, filled caches", 1.4),
    ("mixed", "xdist-mixed", "`auto`, mixed sizes", "xdist at the most workers that pass", 2),
)


def _time_name(side: str) -> str:
    """Return the name under which a side's time is kept, so that only equal numbers of tests are compared."""
    return f"{side} of {_TESTS}" if side in ("pytest", "driver") and _TESTS < _CELLS else side


class Benchmark:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        (folder / "suites").mkdir(parents=True, exist_ok=True)
        for name, matrix in (("alike", _ALIKE), ("mixed", _MIXED), ("workloads", shared_engine.MATRIX)):
            (folder / f"suites/{name}.yaml").write_text(_SHARED.replace("MODEL", json.dumps(_MODEL)) + matrix)
        (folder / "test_peer.py").write_text(_PEER)
        workers = min(12, int(cores()))
        self.sides: dict[str, Callable[[], float]] = {
            "defaults": lambda: self._matrixrun("suite=alike", empty=True),
            "auto-empty": lambda: self._matrixrun("suite=alike", _AUTO, empty=True),
            "auto-filled": lambda: self._matrixrun("suite=alike", _AUTO),
            "mixed": lambda: self._matrixrun("suite=mixed", _AUTO),
            "pytest": lambda: self._pytest("suite=alike", 0, empty=True, count=_TESTS),
            "driver": self._pytest_driver,
            "xdist-empty": lambda: self._pytest("suite=alike", workers, empty=True),
            "xdist-filled": lambda: self._pytest("suite=alike", workers),
            "xdist-mixed": self._xdist_at_most_workers,
            "one-engine-empty": lambda: self._workloads(shared=True, empty=True),
            "one-engine-filled": lambda: self._workloads(shared=True),
            "own-engines-empty": lambda: self._workloads(shared=False, empty=True),
            "own-engines-filled": lambda: self._workloads(shared=False),
        }

    def run(self, sides: Sequence[str]) -> list[Row]:
        """Time these sides, and return each row for which the folder now has both times."""
        file = self.folder / "times.json"
        times = json.loads(file.read_text()) if file.exists() else {}
        if not Path(_MODEL).exists():
            from huggingface_hub import snapshot_download

            snapshot_download(_MODEL)
        for side in sides:
            times[_time_name(side)] = seconds = self.sides[side]()
            print(f"  {side}: {seconds:.1f} s", file=sys.stderr, flush=True)
            file.write_text(json.dumps(times))
        rows = [(ours, theirs, f"{_WORK}: {work}", *rest) for ours, theirs, work, *rest in _ROWS]
        unchanged = f"{_TESTS} vLLM tests, unchanged, under the driver `pytest`"
        rows.append((_time_name("driver"), _time_name("pytest"), unchanged, "plain pytest", 1))
        for caches in ("empty", "filled"):
            work = f"{shared_engine.WORK}: `share_engine`, one load, {caches} caches"
            compared = (f"one-engine-{caches}", f"own-engines-{caches}")
            rows.append((*compared, work, "an engine for each cell", shared_engine.TARGET))
        return [
            speedup_row(work, against, target, [times[ours]], [times[theirs]])
            for ours, theirs, work, against, target in rows
            if ours in times and theirs in times
        ]

    def _cache(self, name: str, *, empty: bool) -> Path:
        if empty:
            shutil.rmtree(self.folder / name, ignore_errors=True)
        elif not (self.folder / name).exists():
            raise SystemExit("The caches are not filled: run the side with empty caches first.")
        return self.folder / name

    def _matrixrun(
        self, *overrides: str, empty: bool = False, count: int = _CELLS, cache: str = ".cache"
    ) -> float:
        env = {**os.environ, "MATRIXRUN_CACHE": str(self._cache(cache, empty=empty))}
        seconds = wall_time([*MATRIXRUN, *overrides], self.folder, env)
        cells = json.loads((self.folder / "reports/latest/results.json").read_text())["cells"]
        found = [(cell["verdict"], cell["attempts"][-1]["warm"]) for cell in cells if cell["attempts"]]
        if found != [("passed", True)] * count:
            raise RuntimeError(f"not every cell passed warm, in {seconds:.1f} s: {found}")
        return seconds

    def _workloads(self, *, shared: bool, empty: bool = False) -> float:
        overrides, cells = ("suite=workloads", f"share_engine={shared}"), shared_engine.CELLS
        seconds = self._matrixrun(*overrides, empty=empty, count=cells, cache=".workloads-cache")
        shared_engine.require_loads(self.folder, 1 if shared else cells)
        return seconds

    def _pytest_driver(self) -> float:
        write_configs(self.folder, "suite=alike", count=_TESTS)
        overrides = ["pytest.tests=test_peer.py", f"pytest.args={json.dumps(PYTEST_OPTIONS)}"]
        overrides += ["resources.gpus=1", "cluster.gpus=1", "history=null", "env.HF_HUB_OFFLINE='1'"]
        return self._matrixrun(*overrides, empty=True, count=_TESTS, cache=".driver-cache")

    def _pytest(self, suite: str, workers: int, *, empty: bool = False, count: int = _CELLS) -> float:
        write_configs(self.folder, suite, count=count)
        cache = self._cache(".peer-cache", empty=empty)
        env = {
            **os.environ,
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "VLLM_CACHE_ROOT": str(cache / "vllm"),
            "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
            "TRITON_CACHE_DIR": str(cache / "triton"),
            "FLASHINFER_WORKSPACE_BASE": str(cache / "flashinfer"),
        }
        return wall_time(
            pytest_command("-x", "-p", "xdist", f"-n{workers}", "test_peer.py"), self.folder, env
        )

    def _xdist_at_most_workers(self) -> float:
        """Return the time of the most workers that pass. Each try takes minutes, so the search bisects."""
        times: dict[int, float] = {}

        def fails(workers: int) -> bool:
            try:
                times[workers] = self._pytest("suite=mixed", workers)
            except RuntimeError as error:
                # vLLM may report a lack of memory only as a failed start, so the text cannot decide.
                log = self.folder / f"xdist-n{workers}.log"
                log.write_text(str(error))
                print(f"  xdist -n{workers}: failed, see {log}", file=sys.stderr, flush=True)
                return True
            print(f"  xdist -n{workers}: {times[workers]:.1f} s", file=sys.stderr, flush=True)
            return False

        bisect.bisect_left(range(2, int(cores()) + 1), True, key=fails)
        return times[max(times)] if times else self._pytest("suite=mixed", 1)


def measure(quick: bool) -> list[Row]:
    if not find_gpus(None) or not importlib.util.find_spec("vllm"):
        print("Not measured: this machine lacks an NVIDIA GPU or vLLM.", file=sys.stderr)
        return []
    with tempfile.TemporaryDirectory() as name:
        benchmark = Benchmark(Path(name))
        return benchmark.run(
            [side for side in benchmark.sides if not (quick and side in ("defaults", "pytest", "driver"))]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sides", nargs="*", help="default: all")
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        benchmark = Benchmark((arguments.folder or Path(name)).absolute())
        if unknown := set(arguments.sides) - benchmark.sides.keys():
            parser.error(
                f"no side is named {', '.join(sorted(unknown))}; there are {', '.join(benchmark.sides)}"
            )
        print(HEADER, *benchmark.run(arguments.sides or list(benchmark.sides)), sep="\n")


if __name__ == "__main__":
    main()
