"""Measures planning time: against Hydra, against itself at ten times the size, and at start-up.

python benchmarks/planning.py [--quick]
"""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from measuring import HEADER, MATRIXRUN, Row, format_times, speedup_row, time_alternately, wall_time

CELLS = 10_000
_HARDWARE = ["cluster.nodes=4", "cluster.gpus=8", "cluster.gpu_memory=80GiB", "cluster.cpus=96"]
_MODELS = {f"m{n}": {"id": f"org/model-{n}", "heads": 32, "layers": 16 + n} for n in range(5)}
_GROUPS = {
    "model": _MODELS,
    "parallel": {"one": {"tp": 1, "pp": 1}},
    "engine": {"plain": {"enforce_eager": True}},
    "workload": {"short": {"rows": 8, "data": ["Hello"]}},
}
_SET = {
    "env": {"RUN_NAME": "${model.id}-tp${parallel.tp}-${engine.seed}"},
    "engine": {"max_num_batched_tokens": "${engine.max_model_len}"},
}
# Hydra's best case: it is initialised once, its start-up is not timed, and it makes no schedule.
_COMPOSE = """
import itertools, json, sys, time
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
axes, count = json.loads(sys.argv[2]), int(sys.argv[3])
cells = list(itertools.product(*([f"{key}={value}" for value in values] for key, values in axes.items())))
with initialize_config_dir(sys.argv[1], version_base=None):
    compose("peer")
    start, sample = time.perf_counter(), cells[:: len(cells) // count]
    for overrides in sample:
        config = OmegaConf.to_container(compose("peer", list(overrides)), resolve=True)
    print((time.perf_counter() - start) / len(sample) * len(cells))
assert "$" not in config["env"]["RUN_NAME"]
"""


def make_axes(cells: int) -> dict[str, list[object]]:
    return {
        "model": list(_MODELS),
        "parallel.tp": [1, 2, 4, 8],
        "engine.max_model_len": [512, 1024, 2048, 4096, 8192],
        "engine.max_num_seqs": list(range(1, 11)),
        "engine.seed": list(range(cells // 1000)),
    }


def write_project(folder: Path) -> None:
    """Write the same groups, axes and interpolations for matrixrun and for Hydra."""
    choices = {group: next(iter(options)) for group, options in _GROUPS.items()}
    files: dict[str, object] = {
        f"conf/{group}/{name}": keys for group, options in _GROUPS.items() for name, keys in options.items()
    }
    defaults = [{group: name} for group, name in choices.items()]
    swept = {"max_model_len": 1, "max_num_seqs": 1, "seed": 0}
    files["conf/peer"] = {"defaults": [*defaults, "_self_"], **_SET, "engine": {**_SET["engine"], **swept}}
    for cells in (CELLS, 10 * CELLS):
        files[f"suites/cells{cells}"] = {"defaults": defaults, "set": _SET, "matrix": make_axes(cells)}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.yaml").write_text(json.dumps(content))


def time_plan(folder: Path, cells: int, env: dict[str, str], peaks: list[int]) -> float:
    """Return the seconds that `matrixrun plan` takes. Append its peak memory, in bytes, to `peaks`."""
    command = [*MATRIXRUN, "plan", f"suite=cells{cells}", *_HARDWARE]
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        elapsed = time.perf_counter() - start
        output.seek(0)
        if f"{cells:,} to run" not in (text := output.read()) or process.returncode:
            raise RuntimeError(f"{' '.join(command)} did not plan every cell:\n{text}")
    peaks.append(usage.ru_maxrss * 1024)
    return elapsed


def time_hydra(folder: Path, count: int, env: dict[str, str]) -> float:
    """Return the seconds that Hydra needs for all cells, extrapolated from an even sample of `count`."""
    arguments = [str(folder / "conf"), json.dumps(make_axes(CELLS)), str(count)]
    return float(subprocess.check_output([sys.executable, "-c", _COMPOSE, *arguments], env=env))


def ratio_row(
    work: str, against: str, max_ratio: float, ours: Sequence[float], theirs: Sequence[float]
) -> Row:
    ratio = statistics.median(ours) / statistics.median(theirs)
    return Row(
        work=work,
        against=against,
        target=f"at most {max_ratio:g}× the time",
        found=f"{ratio:.2f}×",
        met=ratio <= max_ratio,
        detail=f"{format_times(ours)} against {format_times(theirs)}",
    )


def measure(quick: bool) -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder, peaks, sample = Path(name), list[int](), 20 if quick else 100
        write_project(folder)
        # An installed package has bytecode. A checkout gets it from the first commands, which are not timed.
        env = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
        env["HF_HUB_OFFLINE"] = "1"  # The models are made up, so the hub is not asked for their sizes.
        startups = {
            "hydra": lambda: wall_time([sys.executable, "-c", "import hydra"], folder, env),
            "help": lambda: wall_time([*MATRIXRUN, "--help"], folder, env),
            "vlm": lambda: wall_time([*MATRIXRUN, "plan", "suite=vlm"], folder, env),
        }
        for command in startups.values():
            command()
        times = time_alternately(startups, 3 if quick else 11)
        sizes = {
            "small": lambda: time_plan(folder, CELLS, env, []),
            "large": lambda: time_plan(folder, 10 * CELLS, env, peaks),
            "composes": lambda: time_hydra(folder, sample, env),
        }
        times |= time_alternately(sizes, 1 if quick else 3)
    growth = ratio_row("`plan` of 100,000 cells", "`plan` of 10,000", 13, times["large"], times["small"])
    hydra = "starting Python and importing Hydra"
    return [
        speedup_row(
            "`plan` of 10,000 cells with interpolation",
            f"a Hydra compose per cell ({sample} timed, and scaled)",
            200,
            times["small"],
            times["composes"],
        ),
        dataclasses.replace(
            growth,
            target=f"{growth.target}, under 1 GB",
            found=f"{growth.found}, {max(peaks) / 1e9:.2f} GB",
            met=growth.met and max(peaks) < 1e9,
        ),
        ratio_row("`--help`", hydra, 1, times["help"], times["hydra"]),
        ratio_row("`plan suite=vlm`", hydra, 4, times["vlm"], times["hydra"]),
    ]


if __name__ == "__main__":
    print(HEADER, *measure("--quick" in sys.argv), sep="\n")
