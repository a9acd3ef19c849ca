"""Compares `resources.gpu_memory=auto` with the peak that NVML measures, for varied vLLM configs.

python benchmarks/budgets.py [--out FOLDER] [CASE...]

All configs run at once, in one run. BENCH_MODEL names a Llama and BENCH_VISION_MODEL a vision-language model,
each by its hub id or folder. The other shapes have dummy weights and BENCH_MODEL's tokenizer.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from measuring import HEADER, MATRIXRUN, Row

from matrixrun.cell.sizing import gpu_budget
from matrixrun.cell.sizing.memory import GIB
from matrixrun.core.config import CellConfig
from matrixrun.node.devices.nvidia import find_gpus
from matrixrun.runner.planning import plan_request
from matrixrun.runner.request import RunRequest

_MODEL = os.environ.get("BENCH_MODEL", "unsloth/Llama-3.2-1B-Instruct")
_VISION_MODEL = os.environ.get("BENCH_VISION_MODEL", "HuggingFaceTB/SmolVLM-256M-Instruct")

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 49152,
    "max_position_embeddings": 131072,
}
_SHAPES = {
    "small": _LLAMA,
    "draft": _LLAMA | {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16},
    "wide_vocabulary": _LLAMA | {"vocab_size": 262144, "num_hidden_layers": 2},
    "7b_8_layers": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 8},
    "experts": _LLAMA
    | {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "intermediate_size": 4096}
    | {"num_local_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 2, "vocab_size": 131072},
}
# vLLM imports a worker's extension in the process that uses the GPU. This one records torch's own peaks,
# which separate the allocator's part of NVML's figure from the CUDA context's.
_PROBE = """
import json, os, pathlib, threading, time, torch

class Extension:
    pass

def watch():
    start, steps = time.monotonic(), [[0, 0, 0]]
    while True:
        time.sleep(0.25)
        if torch.cuda.is_initialized():
            peaks = [torch.cuda.max_memory_reserved(0), torch.cuda.max_memory_allocated(0)]
            if peaks != steps[-1][1:]:
                steps.append([round(time.monotonic() - start, 1), *peaks])
                pathlib.Path(os.environ["MATRIXRUN_OUT"], "torch.json").write_text(json.dumps(steps))

threading.Thread(target=watch, daemon=True).start()
"""


def cases(folder: Path) -> dict[str, dict[str, Any]]:
    """Return the keys that each case sets. The generated models' configs are written to `folder`."""
    for name, config in _SHAPES.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))

    def dummy(shape: str, **engine: Any) -> dict[str, Any]:
        engine = {"load_format": "dummy", "tokenizer": _MODEL, **engine}
        return {"model": str(folder / shape), "engine": engine}

    compiled = {"enforce_eager": False}
    draft = {"method": "draft_model", "model": str(folder / "draft"), "num_speculative_tokens": 2}
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    images = {"workload.task": "chat", "workload.data": {"generator": "colours"}, "workload.rows": 3}
    images |= {"workload.checks.expected": False, "model": _VISION_MODEL}
    found: dict[str, dict[str, Any]] = {
        "eager": {},
        "compiled": {"engine": compiled},
        "compiled_4_layers": dummy("small", **compiled),
        "compiled_small_batches": dummy("small", max_num_seqs=16, max_num_batched_tokens=2048, **compiled),
        "small_batches": {"engine": {"max_num_seqs": 16, "max_num_batched_tokens": 1024}},
        "large_batches": dummy("small", max_num_batched_tokens=32768),
        "long_context": dummy("small", max_model_len=131072)
        | {"workload.data": {"generator": "tokens", "length": 40000}, "workload.rows": 2},
        "wide_vocabulary": dummy("wide_vocabulary"),
        "lora_slots": dummy("small", enable_lora=True, max_loras=8, max_lora_rank=256),
        "ngram": dummy("small", speculative_config=ngram),
        "draft_model": dummy("small", speculative_config=draft, max_num_seqs=256),
        "experts": dummy("experts"),
        "vision": images | {"engine": {"max_model_len": 4096, "limit_mm_per_prompt": {"image": 1}}},
        "pooling": dummy("small", convert="embed") | {"workload.task": "embed"},
        "server": {"driver": "vllm_serve"},
        "7b_8_layers": dummy("7b_8_layers"),
    }
    # 16,000 prompt tokens fill a step. Random weights may choose only blanks unless limited to words.
    rows = {"workload.data": {"generator": "tokens", "length": 1000}, "workload.rows": 16}
    sampling = {"workload.sampling": {"max_tokens": 8, "allowed_token_ids": [1284, 1282, 1281, 1288]}}
    engine = {"enforce_eager": True, "max_model_len": 2048, "worker_extension_cls": "probe.Extension"}
    return {
        name: {"model": _MODEL, **rows, **({} if name == "pooling" else sampling), **case}
        | {"estimate": 90 if name.startswith(("compiled", "vision", "lora")) else 45}
        | {"engine": engine | case.get("engine", {})}
        for name, case in found.items()
    }


def run(folder: Path, names: Sequence[str] = (), overrides: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Run the cases in `folder`, and return the budget, its terms and the measurements of each."""
    chosen = {name: {"set": case} for name, case in cases(folder).items() if not names or name in names}
    shared = {"resources.gpu_memory": "auto", "retry.attempts": 1, "timeout.total": "4m", "history": None}
    (folder / "suites").mkdir()
    (folder / "suites/budgets.yaml").write_text(json.dumps({"set": shared, "cases": chosen}, indent=1))
    (folder / "probe.py").write_text(_PROBE)
    overrides = ["suite=budgets", *overrides]
    plan = plan_request(RunRequest(overrides=overrides, cwd=folder))
    # A config that fails makes the run red, and the others' measurements still count.
    subprocess.run([*MATRIXRUN, *overrides, "reports.dir=run"], cwd=folder, stdout=sys.stderr, check=False)
    results = {cell["id"]: cell for cell in json.loads((folder / "run/results.json").read_text())["cells"]}
    found = []
    for cell in plan.cells:
        result, job = results[cell.id], plan.schedule.jobs.get(cell.key)
        attempt = result["attempts"][-1] if result["attempts"] else {}
        budget = job.demand.gpu_memory if job else None
        config = CellConfig(cell.config)
        terms = gpu_budget.memory_by_purpose(config, gpu_budget.batch_limits(config, plan.nodes[0].gpus))
        probed = folder / "run" / (attempt.get("out") or "") / "torch.json"
        found.append(
            {
                "case": cell.id.removeprefix("case="),
                "verdict": result["verdict"],
                "reason": result["reason"],
                "budget": budget,
                "terms": terms | {"kv_cache": budget - sum(terms.values()) if budget else 0},
                "metrics": attempt.get("metrics", {}),
                "torch": json.loads(probed.read_text() or "[]") if probed.exists() else [],
                "config": {key: cell.config[key] for key in ("driver", "model", "engine", "workload")},
            }
        )
    return found


def budget_row(case: dict[str, Any]) -> Row:
    budget, peak = case["budget"], case["metrics"].get("peak_gpu_memory")
    terms = ", ".join(f"{name} {count / GIB:.2f}" for name, count in case["terms"].items() if count)
    measured = bool(budget and peak and case["verdict"] == "passed")
    if case["torch"]:
        terms += f"; torch reserved {max(step[1] for step in case['torch']) / GIB:.2f}"
    problem = "no peak was measured" if case["verdict"] == "passed" else case["verdict"]
    return Row(
        work=f"The `auto` budget of `{case['case']}`",
        against="its peak in NVML",
        target="never under; over by at most a half or 2 GiB",
        found=f"{budget / GIB:.2f} GiB for {peak / GIB:.2f} GiB" if measured else problem,
        met=measured and peak <= budget <= peak + max(peak / 2, 2 * GIB),
        detail=f"In GiB: {terms}",
    )


def measure(quick: bool) -> list[Row]:
    if not (find_gpus(None) and importlib.util.find_spec("vllm")):
        print("Not measured: this machine has no NVIDIA GPU, or no vLLM.", file=sys.stderr)
        return []
    with tempfile.TemporaryDirectory() as name:
        return list(map(budget_row, run(Path(name), ("eager", "compiled", "vision") if quick else ())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="CASE|OVERRIDE", help="default: all cases")
    parser.add_argument("--out", type=Path, help="a new folder that keeps the run and budgets.json")
    arguments = parser.parse_args()
    names = [word for word in arguments.words if "=" not in word]
    with tempfile.TemporaryDirectory() as name:
        folder = (arguments.out or Path(name)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        found = run(folder, names, [word for word in arguments.words if "=" in word])
        (folder / "budgets.json").write_text(json.dumps(found, indent=1))
    brief = [{key: case[key] for key in ("case", "verdict", "budget", "metrics")} for case in found]
    print(json.dumps(brief), HEADER, *map(budget_row, found), sep="\n")


if __name__ == "__main__":
    main()
