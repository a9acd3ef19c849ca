"""The GPUs and memory of data, expert and context parallelism, and the layouts that vLLM would refuse."""

import pytest
from scheduler_helpers import GIB, make_config, make_node

from matrixrun.cell.drivers.vllm.serve import command_line
from matrixrun.cell.sizing import memory
from matrixrun.cell.sizing.gpu_budget import batch_limits, memory_by_purpose
from matrixrun.cell.sizing.model_config import read_sizes
from matrixrun.core.config import CellConfig
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.demand import compute_demand
from matrixrun.scheduler.unfit import why_unfit

DENSE = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 8,
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 32000,
    "max_position_embeddings": 8192,
}
MOE = DENSE | {"model_type": "mixtral", "num_local_experts": 8}
MOE_BY_LAYER = DENSE | {"block_configs": [{"block_type": "moe", "n_routed_experts": 8}]}
LATENT = MOE | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
EXPERT_BYTES = 8 * 8 * 3 * 1024 * 4096 * 2
EP, EPLB = {"enable_expert_parallel": True}, {"enable_eplb": True}


def cell(model=DENSE, *, driver="vllm_serve", device="cuda", engine=None, pcp=1, dcp=1, **parallel):
    engine = {"prefill_context_parallel_size": pcp, "decode_context_parallel_size": dcp, **(engine or {})}
    sizes = read_sizes(model) if model else {}
    return CellConfig(
        make_config(driver=driver, device=device, model=sizes, engine=engine, parallel=parallel)
    )


def reason(config):
    return why_unfit(config, compute_demand(config), [make_node("a", [80] * 32)], ClusterSettings())


def term(name, config):
    return memory_by_purpose(config, batch_limits(config))[name]


@pytest.mark.parametrize("driver", ["vllm", "vllm_serve", "ray_data"])
def test_only_data_and_prefill_context_parallelism_add_gpus(driver):
    assert compute_demand(cell(driver=driver, tp=2, pp=3, dp=5, replicas=7)).gpus == 210
    assert compute_demand(cell(driver=driver, tp=4, dp=3, pcp=2, dcp=2, engine=EP)).gpus == 24


def test_each_data_parallel_rank_holds_a_dense_model_whole():
    weights = read_sizes(DENSE)["weights"]
    assert compute_demand(cell(dp=4)).min_card == weights
    assert term("weights", cell(dp=4)) == pytest.approx(1.1 * weights)
    assert compute_demand(cell(dp=4, device="cpu")).memory == 4 * (weights + 1.5 * GIB)


@pytest.mark.parametrize("engine", [{}, EP])
def test_data_parallel_ranks_share_the_experts_and_copy_the_rest(engine):
    rest = read_sizes(MOE)["weights"] - EXPERT_BYTES
    demand = compute_demand(cell(MOE, tp=2, dp=4, engine=engine))
    assert demand.min_card == pytest.approx(rest / 2 + EXPERT_BYTES / 8, rel=0.001)


def test_redundant_experts_take_memory():
    balanced = cell(MOE, dp=2, engine=EP | EPLB | {"eplb_config": {"num_redundant_experts": 4}})
    added = memory.replica_weights(balanced) - memory.replica_weights(cell(MOE, dp=2, engine=EP))
    assert added == pytest.approx(EXPERT_BYTES / 2, rel=0.001)


def test_a_model_that_was_not_read_is_not_skipped_for_weights_that_may_be_experts():
    config = cell(None, dp=8).with_value("model.weights", 400 * GIB)
    assert reason(config) is None


def test_experts_get_the_tokens_of_every_data_parallel_rank():
    assert term("activations", cell(MOE, dp=8, engine=EP)) > 6 * term("activations", cell(MOE))


def test_decode_context_parallelism_splits_the_kv_cache():
    per_token = 8 * 2 * 64 * 2
    assert memory.kv_cache_bytes(cell(tp=8)) == per_token * (16384 + 256)
    assert memory.kv_cache_bytes(cell(tp=8, dcp=4)) == per_token * (4096 + 256)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (cell(tp=2, engine=EP), "needs a mixture of experts, and this model is dense"),
        (cell(MOE, tp=2, engine=EPLB), "needs engine.enable_expert_parallel"),
        (cell(MOE, engine=EP | EPLB), "needs tp or dp above 1"),
        (cell(MOE, tp=2, engine=EP | EPLB, device="cpu"), "this run has cpu"),
        (cell(None, tp=4, dcp=3), "tp=4 is not divisible by engine.decode_context_parallel_size=3"),
        (cell(None, tp=4, pcp=2, dcp=4), "must be 1 or 2 or 8"),
        (cell(tp=2, dcp=2), "needs a tp of at least 4 for the model's 2 KV heads"),
        (cell(DENSE | {"num_key_value_heads": 8}, tp=2, pcp=2, dcp=2), "at least 16"),
        (cell(pcp=2, device="cpu"), "on a CPU has no context parallelism"),
        (cell(dp=2, driver="vllm"), "only for a mixture of experts"),
        (cell(MOE, dp=2, driver="vllm", engine={"distributed_executor_backend": "ray"}), "backend=ray"),
        (cell(dp=2, driver="ray_data", engine={"data_parallel_backend": "ray"}), "backend=ray"),
        (cell(dp=2, driver="transformers"), "no tp, pp or dp"),
    ],
)
def test_a_layout_that_would_be_refused_is_skipped_with_the_reason(config, words):
    assert words in reason(config)


@pytest.mark.parametrize(
    "config",
    [
        cell(dp=2),
        cell(dp=2, driver="ray_data"),
        cell(MOE, dp=2, driver="vllm", engine=EP | EPLB),
        cell(MOE_BY_LAYER, tp=2, engine=EP),
        cell(None, tp=2, dp=2, dcp=2, driver="vllm", engine=EP),
        cell(tp=8, dcp=4),
        cell(LATENT, tp=2, dcp=2),
        cell(tp=2, engine=EP, driver="openai"),
    ],
)
def test_a_layout_that_may_run_is_planned(config):
    assert reason(config) is None


def test_data_parallel_ranks_have_one_api_server_unless_the_cell_asks_for_more():
    engine = {"model": "m", "data_parallel_size": 4}
    assert "--api-server-count=1" in command_line(engine, {}, 1)
    assert "--api-server-count=4" in command_line(engine | {"api_server_count": 4}, {}, 1)
