"""Times suites on real vLLM: against pytest, and warm starts against cold ones."""

import json
import os
import tempfile
from pathlib import Path

from measuring import MATRIXRUN, Row, pytest_command, speedup_row, time_alternately, wall_time, write_configs

_SUITE = """
defaults: [_cpu, _self_]
set: {model: distilgpt2, workload: generate, workload.sampling.max_tokens: 8, history: null}
matrix:
  engine.max_num_seqs: [2, 4, 8]
  engine.enable_prefix_caching: [false, true]
  workload.data:
    - ["The capital of France is", "Once upon a time"]
    - ["The best way to test software is", "In the beginning"]
"""
_PEER = """
import gc, json, pathlib, pytest
from vllm import LLM, SamplingParams

CONFIGS = json.loads(pathlib.Path("cells.json").read_text())
ENGINES = sorted({json.dumps(config["engine"]) for config in CONFIGS})
PROMPTS = sorted({json.dumps(config["workload"]["data"]) for config in CONFIGS})
PARAMS = [pytest.param(e, id=str(n), marks=pytest.mark.xdist_group(str(n))) for n, e in enumerate(ENGINES)]

@pytest.fixture(scope="SCOPE", params=PARAMS)
def llm(request):
    llm = LLM(CONFIGS[0]["model"]["id"], **json.loads(request.param))
    yield llm
    llm.llm_engine.engine_core.shutdown()
    del llm
    gc.collect()

@pytest.mark.parametrize("prompts", PROMPTS)
def test_generate(llm, prompts):
    results = llm.generate(json.loads(prompts), SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
    assert len(results) == 2 and all(result.outputs[0].token_ids for result in results)
"""
_WORK = "Real vLLM, 12 cells over 6 engine configs"


def measure(quick: bool) -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "suites").mkdir()
        (folder / "suites/engines.yaml").write_text(_SUITE)
        for scope in ("function", "module"):
            (folder / f"test_{scope}.py").write_text(_PEER.replace("SCOPE", scope))
        write_configs(folder, "suite=engines")
        ours = [*MATRIXRUN, "suite=engines"]
        # This run is not timed. It downloads the model.
        wall_time([*ours, "--only", "engine.max_num_seqs=2,engine.enable_prefix_caching=true"], folder)
        # The peers get the cells' variables, keep vLLM's cache from test to test, and do not contact the hub.
        env = {
            **os.environ,
            **json.loads((folder / "cells.json").read_text())[0]["env"],
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "VLLM_CACHE_ROOT": str(folder / "cache"),
        }
        shared = pytest_command("-p", "xdist", "-n2", "--dist=loadgroup", "test_module.py")
        sides = {
            "matrixrun": lambda: wall_time(ours, folder),
            "shared": lambda: wall_time(shared, folder, env),
        }
        times = time_alternately(sides, 1 if quick else 2)
        rows = [
            speedup_row(_WORK, "pytest with shared engines, `-n2`", 1.5, times["matrixrun"], times["shared"])
        ]
        if not quick:
            per_test = wall_time(pytest_command("-p", "xdist", "test_function.py"), folder, env)
            rows.insert(
                0, speedup_row(_WORK, "pytest, an engine per test", 4, times["matrixrun"], [per_test])
            )
        return rows


def measure_warm(quick: bool) -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder, verdicts = Path(name), {}
        sweep = ["suite=text", "engine.seed=1" if quick else "engine.seed=1,2", "-m"]

        def run(start: str) -> float:
            elapsed = wall_time([*MATRIXRUN, *sweep, f"start={start}", "history=null"], folder)
            cells = json.loads((folder / "reports/latest/results.json").read_text())["cells"]
            verdicts[start] = {cell["id"]: cell["verdict"] for cell in cells}
            return elapsed

        warm = time_alternately({"warm": lambda: run("warm")}, 1 if quick else 2)["warm"]
        cold = [run("cold")]
    if verdicts["warm"] != verdicts["cold"]:
        raise RuntimeError(f"the verdicts differ: {verdicts}")
    return [
        speedup_row(
            f"`{' '.join(sweep)}`", "the same with `start=cold`, which gave the same verdicts", 3, warm, cold
        )
    ]
