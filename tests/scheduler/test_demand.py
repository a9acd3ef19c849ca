"""What a cell takes, and the reasons given when it cannot run."""

import pytest
from scheduler_helpers import GIB, make_config, make_node

from matrixrun.cell.sizing.memory import kv_cache_bytes
from matrixrun.core.config import CellConfig
from matrixrun.core.settings import ClusterSettings
from matrixrun.core.units import format_size
from matrixrun.scheduler.demand import Demand, compute_demand, estimate_seconds
from matrixrun.scheduler.unfit import why_unfit

LLAMA = {"heads": 32, "kv_heads": 8, "layers": 32, "head_dim": 128, "weights": 16 * GIB, "dtype": "bfloat16"}
NODE = make_node("a", [24, 24], cpus=4, memory=32 * GIB)


def unfit(nodes=(NODE,), **changes):
    config = make_config(**changes)
    return why_unfit(CellConfig(config), compute_demand(CellConfig(config)), nodes, ClusterSettings())


@pytest.mark.parametrize(
    ("changes", "demand"),
    [
        ({"driver": "command", "parallel": {"tp": 4}}, Demand(0, None, 1, 0)),
        ({"driver": "python", "resources": {"gpus": 2, "gpu_memory": 5, "cpus": 0.5}}, Demand(2, 5, 0.5, 0)),
        (
            {"parallel": {"tp": 2, "pp": 2, "replicas": {"min": 1, "max": 3}}},
            Demand(12, None, 15, 19.5 * GIB),
        ),
        ({"resources": {"gpu_memory": "auto"}}, Demand(1, None, 1, 2 * GIB)),
        ({"device": "cpu", "model": {"needs_gpu": True}}, Demand(1, None, 1, 2 * GIB)),
        ({"device": "cpu", "resources": {"gpu_memory": 5, "memory": 7}}, Demand(0, None, 1, 7)),
        (
            {
                "device": "cpu",
                "model": LLAMA,
                "engine": {"dtype": "float32"},
                "parallel": {"tp": 2, "replicas": 2},
                "env": {"VLLM_CPU_KVCACHE_SPACE": "1"},
            },
            Demand(0, None, 4, (2 * 32 + 4 * 2.5) * GIB),
        ),
    ],
)
def test_demand(changes, demand):
    assert compute_demand(CellConfig(make_config(**changes))) == demand


def test_the_cache_is_split_between_ranks_down_to_one_head():
    def cache(**parallel):
        engine = {"max_model_len": 1920}
        return kv_cache_bytes(
            CellConfig(make_config(model=LLAMA, engine=engine, workload={"rows": 2}, parallel=parallel))
        )

    assert cache() == 4096 * 128 * 1024  # 128 KiB a token; two rows and the spare blocks
    assert cache(tp=2, pp=2) == cache() / 4
    assert cache(tp=16) == cache(tp=8) == cache() / 8


@pytest.mark.parametrize("length", [None, "auto", -1])
def test_auto_takes_whole_gpus_when_the_length_is_not_known(length):
    config = make_config(model=LLAMA, engine={"max_model_len": length}, resources={"gpu_memory": "auto"})
    assert compute_demand(CellConfig(config)).gpu_memory is None


def test_auto_holds_weights_and_cache_and_little_more():
    config = make_config(model=LLAMA, engine={"max_model_len": 4096}, resources={"gpu_memory": "auto"})
    assert (
        GIB
        < compute_demand(CellConfig(config)).gpu_memory - 16 * GIB - kv_cache_bytes(CellConfig(config))
        < 7 * GIB
    )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model": {"heads": 9}, "parallel": {"tp": 2}}, "9 attention heads are not divisible by tp=2"),
        (
            {"model": {"heads": 12, "kv_heads": 3}, "parallel": {"tp": 2}},
            "3 KV heads are not divisible by tp=2",
        ),
        ({"model": {"layers": 1}, "parallel": {"pp": 2}}, "pp=2 is more than the model's 1 layer"),
        ({"parallel": {"tp": 4}}, "needs 4 GPUs, and the node has 2"),
        ({"resources": {"gpu_memory": 30 * GIB}}, "needs 30 GiB of GPU memory"),
        ({"resources": {"gpu_memory": 24 * GIB + 1}}, "25,769,803,777 bytes"),
        (
            {"model": {"weights": 60 * GIB}, "parallel": {"tp": 2}},
            "30 GiB of GPU memory on each of 2 GPUs for its weights",
        ),
        ({"model": {"weights": 60 * GIB}, "resources": {"gpu_memory": GIB}}, "needs 60 GiB of GPU memory"),
        ({"resources": {"cpus": 4.5}}, "needs 4.5 cores, and the node has 4"),
        (
            {"device": "cpu", "model": {"weights": 40 * GIB}},
            "needs 41.5 GiB of host memory, and the node has 32 GiB",
        ),
    ],
)
def test_the_reason_has_the_numbers(changes, reason):
    assert reason in unfit(**changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"model": {"heads": 8, "kv_heads": 1}, "parallel": {"tp": 2}},
        {"driver": "command", "model": {"heads": 9}, "parallel": {"tp": 2}},
        {"resources": {"gpu_memory": 24 * GIB}},
        {"model": {"weights": 40 * GIB}, "engine": {"quantization": "fp8"}},
        {"model": {"weights": 40 * GIB, "dtype": "float32"}, "engine": {"dtype": "half"}},
        {"model": {"weights": 900 * GIB}, "nodes": [make_node("a", [None])]},
    ],
)
def test_what_may_run_is_not_skipped(changes):
    assert unfit(**changes) is None


def test_a_cell_needs_everything_on_one_node():
    nodes = [make_node("a", [80], cpus=2), make_node("b", [], cpus=64)]
    assert unfit(nodes, resources={"cpus": 8}).endswith("that meets its other needs has 2")


def test_estimates():
    assert estimate_seconds(CellConfig(make_config(estimate=0))) == 0
    assert (
        estimate_seconds(CellConfig(make_config(driver="python")))
        < estimate_seconds(CellConfig(make_config()))
        < estimate_seconds(CellConfig(make_config(model=LLAMA)))
    )


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0 B"), (1536, "1.5 KiB"), (GIB - 1, "1 GiB"), (2**51, "2048 TiB")]
)
def test_sizes(count, text):
    assert format_size(count) == text
