"""Times pytest tests that have slow imports: warm against pytest-forked, and against cold starts."""

import contextlib
import json
import os
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from measuring import (
    MATRIXRUN,
    PYTEST_OPTIONS,
    Row,
    pytest_command,
    speedup_row,
    time_alternately,
    wall_time,
)

_COUNT = 60
_TESTS = f"""
import time

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

@pytest.mark.parametrize("seed", range({_COUNT}))
def test_forward(seed):
    end = time.process_time() + 1
    torch.manual_seed(seed)
    config = GPT2Config(n_layer=2, n_head=2, n_embd=64, vocab_size=512, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config).eval()
    while time.process_time() < end:
        with torch.no_grad():
            assert model(torch.randint(512, (4, 32))).logits.isfinite().all()
"""
_WORK = f"{_COUNT} pytest tests that import torch and Transformers, and compute for 1 s"
_MAX_TIME_RATIO = 1.2


def measure(quick: bool) -> list[Row]:
    with _project() as (folder, env):
        forked = pytest_command("-p", "xdist", "-p", "pytest_forked", "-n2", "--forked", "test_model.py")
        sides = {"warm": lambda: _run(folder, env, "warm"), "pytest": lambda: wall_time(forked, folder, env)}
        times = time_alternately(sides, 1 if quick else 2)
    row = speedup_row(_WORK, "`pytest -n2 --forked`", 1 / _MAX_TIME_RATIO, times["warm"], times["pytest"])
    ratio = statistics.median(times["warm"]) / statistics.median(times["pytest"])
    return [replace(row, target=f"at most {_MAX_TIME_RATIO}× its time", found=f"{ratio:.2f}×")]


def measure_cold(quick: bool) -> list[Row]:
    """The cold side takes minutes, so it runs once, between two warm runs."""
    with _project() as (folder, env):
        warm = [_run(folder, env, "warm")]
        cold = [_run(folder, env, "cold")]
        warm += [] if quick else [_run(folder, env, "warm")]
    return [speedup_row(_WORK, "`start=cold`", 3, warm, cold)]


@contextlib.contextmanager
def _project() -> Iterator[tuple[Path, dict[str, str]]]:
    """Yield the folder of the tests, and the variables for every side."""
    with tempfile.TemporaryDirectory() as name:
        Path(name, "test_model.py").write_text(_TESTS)
        yield Path(name), {**os.environ, "OMP_NUM_THREADS": "1", "MATRIXRUN_CACHE": f"{name}/.cache"}


def _run(folder: Path, env: dict[str, str], start: str) -> float:
    overrides = ["pytest.tests=test_model.py", f"pytest.args={json.dumps(PYTEST_OPTIONS)}", f"start={start}"]
    seconds = wall_time([*MATRIXRUN, *overrides, "cluster.cpus=2", "history=null"], folder, env)
    cells = json.loads((folder / "reports/latest/results.json").read_text())["cells"]
    found = [(cell["verdict"], cell["attempts"][-1]["warm"]) for cell in cells]
    if found != [("passed", start == "warm")] * _COUNT:
        raise RuntimeError(f"not every test passed {start}: {found}")
    return seconds
