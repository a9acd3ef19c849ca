"""The advice to share GPUs, in a run's last line."""

from pathlib import Path

import builders
import pytest

from matrixrun.report.terminal.summary import closing_lines

SIZES = {"id": "./m", "heads": 32, "kv_heads": 8, "layers": 16, "head_dim": 64, "weights": 2 * 2**30}


def last_line(seconds, **changes):
    stated = {"device": "cuda", "driver": "vllm", "engine.max_model_len": 512, **changes}
    stated |= {f"model.{name}": value for name, value in SIZES.items()}
    cells = [builders.cell({"engine.seed": seed}, set=stated) for seed in range(4)]
    attempts = [
        builders.attempt_events(cell, builders.attempt(seconds=seconds, gpus=("0",))) for cell in cells
    ]
    run = builders.run(cells, *attempts, nodes=(builders.node(gpus=1),))
    return "".join(text for text, _ in closing_lines(run, Path("reports"))[-1])


def test_a_runs_last_line_gives_the_saving_by_the_times_that_its_cells_took():
    assert last_line(50) == (
        "Sharing GPUs could cut the cells' time from 3m20s to as little as 50s: set resources.gpu_memory=auto"
    )


@pytest.mark.parametrize(
    ("seconds", "changes"),
    [
        (5, {}),
        (50, {"resources.gpu_memory": "auto"}),
        (50, {"resources.gpu_memory": 70 * 2**30}),
        (50, {"resources.cpus": 8}),
        (50, {"workload.checks.min_tokens_per_second": 10}),
        (50, {"device": "cpu"}),
    ],
)
def test_a_run_gives_no_advice_where_sharing_saves_little_or_is_decided(seconds, changes):
    assert last_line(seconds, **changes).startswith("Reports")
