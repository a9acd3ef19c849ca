"""From `resources.gpu_memory` to an engine's own limits."""

import pytest
from scheduler_helpers import GIB, make_config, make_node

from matrixrun.cell.drivers.vllm.arguments import memory_limits
from matrixrun.cell.sizing import gpu_budget
from matrixrun.cell.sizing.gpu_budget import BatchLimits
from matrixrun.core.config import CellConfig
from matrixrun.core.machine import Gpu
from matrixrun.scheduler.demand import compute_demand

LLAMA = {"heads": 32, "kv_heads": 8, "layers": 32, "head_dim": 128, "weights": 10 * GIB, "dtype": "bfloat16"}
H100 = Gpu(id="0", memory=80 * GIB, name="NVIDIA H100")
TOKEN = 128 * 1024


def config(budget=20 * GIB, gpus=None, **changes):
    defaults = {"model": LLAMA, "resources": {"gpu_memory": budget, "gpus": gpus}}
    return CellConfig(make_config(**defaults | changes))


def cache(config, stored=None):
    return memory_limits(config, H100, stored).get("kv_cache_memory_bytes")


def non_cache_bytes(config, limits=(16384, 1024)):
    return sum(gpu_budget.memory_by_purpose(config, BatchLimits(*limits)).values())


def test_vllm_gets_its_share_and_the_rest_of_the_budget_as_cache():
    rest = 20 * GIB - non_cache_bytes(config())
    assert 3 * GIB < rest < 8 * GIB
    assert memory_limits(config(), H100, None) == {
        "gpu_memory_utilization": 0.25,
        "kv_cache_memory_bytes": rest,
    }


def test_ranks_split_the_weights_and_replicas_on_one_gpu_split_the_budget():
    assert cache(config(parallel={"tp": 2})) > cache(config()) + 3 * GIB
    twice = config(40 * GIB, gpus=1, parallel={"replicas": 2})
    assert memory_limits(twice, H100, None) == memory_limits(config(), H100, None)


def test_the_cells_own_limits_are_kept_unless_they_ask_for_more_than_was_booked():
    for stated, share in ((0.22, 0.22), (0.9, 0.25)):
        engine = {"gpu_memory_utilization": stated, "kv_cache_memory_bytes": GIB}
        assert memory_limits(config(engine=engine), H100, None) == {"gpu_memory_utilization": share}


def test_a_smaller_share_of_the_cells_own_also_bounds_the_cache():
    assert cache(config(40 * GIB, engine={"gpu_memory_utilization": 0.25})) == cache(config())


def test_a_budget_of_the_whole_card_asks_for_no_more_than_can_be_free():
    limits = memory_limits(config(80 * GIB), H100, None)
    assert limits["gpu_memory_utilization"] == 0.92
    assert 73 * GIB < limits["kv_cache_memory_bytes"] + non_cache_bytes(config()) < 79 * GIB


def test_the_stored_size_is_used_if_the_weights_are_not_stated():
    unknown = config(model={**LLAMA, "weights": None})
    assert cache(unknown, 10 * GIB) == cache(config())
    assert cache(unknown) is None


def test_lora_slots_come_out_of_the_cache():
    engine = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 256}
    assert cache(config(engine=engine)) < cache(config()) - 2 * GIB


def test_default_batch_limits_fall_until_a_small_budget_holds_them(capsys):
    small = config(13 * GIB, engine={"max_model_len": 2048})
    limits = memory_limits(small, H100, None)
    lowered = (limits["max_num_batched_tokens"], limits["max_num_seqs"])
    assert lowered < (16384, 1024)
    assert limits["kv_cache_memory_bytes"] > 2048 * TOKEN
    assert limits["kv_cache_memory_bytes"] + non_cache_bytes(small, lowered) == 13 * GIB
    assert f"max_num_seqs={lowered[1]}" in capsys.readouterr().out


def test_stated_batch_limits_are_kept_and_the_log_says_that_they_do_not_fit(capsys):
    engine = {"max_model_len": 2048, "max_num_batched_tokens": 16384, "max_num_seqs": 1024}
    assert memory_limits(config(13 * GIB, engine=engine), H100, None).keys() == {"gpu_memory_utilization"}
    assert "The budget of 13 GiB is less than" in capsys.readouterr().out


@pytest.mark.parametrize("card", [24, 80])
@pytest.mark.parametrize("tp", [1, 2, 8])
def test_auto_leaves_the_engine_its_batch_limits_and_the_cache_that_the_workload_needs(tp, card):
    changes = {"engine": {"max_model_len": 4096}, "workload": {"rows": 4}, "parallel": {"tp": tp}}
    node = make_node("a", [card] * 8)
    budget = compute_demand(config("auto", **changes), [node]).gpu_memory
    limits = memory_limits(config(budget, **changes), node.gpus[0], None)
    needed = 4 * 4096 * TOKEN / tp
    assert limits.keys() == {"gpu_memory_utilization", "kv_cache_memory_bytes"}
    assert needed < limits["kv_cache_memory_bytes"] < needed + GIB / 2


def test_torch_leaves_room_for_the_cuda_context():
    assert gpu_budget.torch_fraction(20 * GIB, 80 * GIB) * 80 == 19.25
    assert gpu_budget.torch_fraction(GIB // 2, 80 * GIB) * 80 == 0.25


def test_a_cell_that_checks_throughput_has_its_gpu_to_itself():
    assert compute_demand(config(workload={"checks": {"max_load_seconds": 9}})).gpu_memory == 20 * GIB
    assert compute_demand(config(workload={"checks": {"min_tokens_per_second": 9}})).gpu_memory is None
