"""From `resources.gpu_memory` to an engine's own limits."""

import pytest
from packing import GIB, make_config

from matrixrun.cell.drivers.vllm_arguments import memory_limits
from matrixrun.core import memory
from matrixrun.plan.demand import demand_of

LLAMA = {"heads": 32, "kv_heads": 8, "layers": 32, "head_dim": 128, "weights": 10 * GIB, "dtype": "bfloat16"}


def config(budget=20 * GIB, gpus=None, **changes):
    return make_config(**{"model": LLAMA, "resources": {"gpu_memory": budget, "gpus": gpus}, **changes})


def test_vllm_gets_its_share_and_the_rest_of_the_budget_as_cache():
    limits = memory_limits(config(), 80 * GIB, None)
    assert limits == {"gpu_memory_utilization": 0.25, "kv_cache_memory_bytes": 7 * GIB}


def test_ranks_split_the_weights_and_replicas_on_one_gpu_split_the_budget():
    assert memory_limits(config(parallel={"tp": 2}), 80 * GIB, None)["kv_cache_memory_bytes"] == 12.5 * GIB
    twice = config(40 * GIB, gpus=1, parallel={"replicas": 2})
    assert memory_limits(twice, 80 * GIB, None) == memory_limits(config(), 80 * GIB, None)


def test_the_cells_own_limits_stand_unless_they_ask_for_more_than_was_booked():
    for stated, share in ((0.1, 0.1), (0.9, 0.25)):
        engine = {"gpu_memory_utilization": stated, "kv_cache_memory_bytes": GIB}
        assert memory_limits(config(engine=engine), 80 * GIB, None) == {"gpu_memory_utilization": share}


def test_a_smaller_share_of_the_cells_own_also_bounds_the_cache():
    limits = memory_limits(config(40 * GIB, engine={"gpu_memory_utilization": 0.25}), 80 * GIB, None)
    assert limits["kv_cache_memory_bytes"] == 7 * GIB


def test_the_files_tell_the_weights_of_a_model_that_does_not():
    unknown = config(model={})
    assert memory_limits(unknown, 80 * GIB, 10 * GIB)["kv_cache_memory_bytes"] == 7 * GIB
    assert "kv_cache_memory_bytes" not in memory_limits(unknown, 80 * GIB, None)


@pytest.mark.parametrize("tp", [1, 2, 8])
def test_auto_leaves_the_engine_the_cache_that_the_workload_needs(tp):
    changes = {"engine": {"max_model_len": 4096}, "workload": {"rows": 4}, "parallel": {"tp": tp}}
    budget = demand_of(config("auto", **changes)).gpu_memory
    cache = memory_limits(config(budget, **changes), 80 * GIB, None)["kv_cache_memory_bytes"]
    needed = 4 * 4096 * 2 * 32 * 8 * 128 * 2 / tp
    assert needed < cache < needed + GIB / 2


def test_torch_leaves_room_for_the_cuda_context():
    assert memory.torch_fraction(20 * GIB, 80 * GIB) * 80 == 19.25
    assert memory.torch_fraction(GIB // 2, 80 * GIB) * 80 == 0.25


def test_a_cell_that_checks_throughput_has_its_gpu_to_itself():
    assert demand_of(config(workload={"checks": {"max_load_seconds": 9}})).gpu_memory == 20 * GIB
    assert demand_of(config(workload={"checks": {"min_tokens_per_second": 9}})).gpu_memory is None
