"""The terms of `resources.gpu_memory=auto`, and what a GPU cell needs of its host."""

import json
from pathlib import Path

import pytest
from scheduler_helpers import GIB, make_config, make_node

from matrixrun.cell.drivers.vllm.arguments import memory_limits
from matrixrun.cell.sizing.gpu_budget import batch_limits, gpu_budget, memory_by_purpose
from matrixrun.cell.sizing.memory import kv_cache_bytes
from matrixrun.cell.sizing.model_config import read_sizes
from matrixrun.core.config import CellConfig
from matrixrun.core.machine import Gpu
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.demand import compute_demand
from matrixrun.scheduler.unfit import why_unfit

LLAMA_1B = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
TOKEN = 32 * 1024
H100 = Gpu(id="0", memory=81559 * 2**20, name="NVIDIA H100 80GB HBM3")
A100 = Gpu(id="0", memory=80 * GIB, name="NVIDIA A100-SXM4-80GB")
L4 = Gpu(id="0", memory=24 * GIB, name="NVIDIA L4")
# From benchmarks/budgets.py, with vLLM 0.26 on an H200. `kv_cache` is the size that the engine was given.
MEASURED = [json.loads(line) for line in Path(__file__).with_name("gpu_peaks.jsonl").read_text().splitlines()]


def config(shape=None, **changes):
    return CellConfig(make_config(model=read_sizes(LLAMA_1B | (shape or {})), **changes))


def term(name, shape=None, **engine):
    cell = config(shape, engine=engine)
    return memory_by_purpose(cell, batch_limits(cell))[name]


@pytest.mark.parametrize(
    ("gpus", "changes", "limits"),
    [
        ([H100], {}, (16384, 1024)),
        ([H100], {"driver": "vllm_serve"}, (8192, 1024)),
        ([Gpu(id="0", memory=180 * GIB)], {"driver": "vllm_serve"}, (16384, 1024)),
        ([H100], {"driver": "ray_data"}, (2048, 128)),
        ([A100, L4], {}, (8192, 256)),
        ([L4], {"driver": "vllm_serve"}, (2048, 256)),
        ([L4, H100], {}, (16384, 1024)),
        ([], {"engine": {"max_num_seqs": 4, "max_model_len": 512}}, (2048, 4)),
        ([], {"engine": {"max_num_batched_tokens": 64}}, (64, 64)),
        ([], {"engine": {"enable_chunked_prefill": False, "max_model_len": 40000}}, (40000, 1024)),
    ],
)
def test_the_batch_limits_are_vllms(gpus, changes, limits):
    assert batch_limits(config(**changes), gpus) == limits


@pytest.mark.parametrize("measured", MEASURED, ids=[record["case"] for record in MEASURED])
def test_a_budget_is_never_under_the_measured_peak_and_not_far_over(measured):
    cell = CellConfig(make_config(**measured["config"]))
    budget, demand = gpu_budget(cell, [H100]), compute_demand(cell)
    limits = memory_limits(cell.with_value("resources", {"gpu_memory": budget}), H100, None)
    # The engine fills whatever cache it is given, so its peak moves with that size.
    peak = measured["peak_gpu_memory"] - measured["kv_cache"] + limits["kv_cache_memory_bytes"]
    assert peak < budget <= peak + max(peak / 2, 2 * GIB)
    assert measured["peak_memory"] <= demand.memory


def test_vllm_skips_profiling_an_encoder_only_where_the_budget_counts_few_images():
    def skips(rows, **engine):
        workload = {"rows": rows, "data": {"generator": "colours"}}
        vision = {"vision_config": {"image_size": 224, "patch_size": 32}}
        cell = config(vision, workload=workload, engine=engine, resources={"gpu_memory": 20 * GIB})
        return memory_limits(cell, H100, None).get("skip_mm_profiling")

    assert (skips(3), skips(60), skips(None), skips(3, skip_mm_profiling=False)) == (True, None, None, None)


def test_twelve_compiled_engines_of_a_1b_model_share_an_h100():
    assert 12 * gpu_budget(config(), [H100]) <= H100.memory * (1 - ClusterSettings().headroom)


@pytest.mark.parametrize(
    ("changes", "tokens"),
    [
        ({"engine": {"max_model_len": 512}}, 16 * 512),
        ({}, 16384),
        ({"engine": {"max_model_len": 65536}}, 65536),
        ({"workload": {"data": {"length": 4000}, "sampling": {"max_tokens": 96}}}, 16 * 4096),
    ],
)
def test_the_cache_holds_the_longest_row_and_the_usual_ones(changes, tokens):
    assert kv_cache_bytes(config(**changes)) == (tokens + 256) * TOKEN


def test_a_latent_cache_is_small_and_is_not_split_between_ranks():
    latent = {"kv_lora_rank": 192, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
    for tp in (1, 4):
        assert kv_cache_bytes(config(latent, parallel={"tp": tp})) == kv_cache_bytes(config()) / 4


def test_each_term_follows_what_causes_it():
    assert term("activations", max_num_batched_tokens=32768) == 2 * term("activations")
    assert term("logits", {"vocab_size": 4 * 49152}, max_num_seqs=256) == term("logits")
    assert term("graphs", enforce_eager=True) == 0 < term("graphs", max_num_seqs=4) < term("graphs")
    assert term("encoders") == 0 < term("encoders", {"vision_config": {"hidden_size": 768}})
    assert (
        term("lora") == 0 < 8 * term("lora", enable_lora=True) == term("lora", enable_lora=True, max_loras=8)
    )


def test_vllm_loads_float32_weights_as_16_bits_and_leaves_quantized_ones_as_they_are():
    assert term("weights", {"dtype": "float32"}) == term("weights") < term("weights", dtype="float32")
    quantized = {"quantization_config": {"quant_method": "awq", "bits": 4}}
    assert term("weights", quantized, dtype="float32") == term("weights", quantized) < term("weights") / 2


def test_context_parallel_ranks_have_gpus_of_their_own():
    assert compute_demand(config(parallel={"tp": 2}, engine={"prefill_context_parallel_size": 2})).gpus == 4


def test_a_gpu_cell_takes_all_of_a_small_host_and_is_not_skipped():
    cell, small = config(parallel={"tp": 8}), [make_node("a", [80] * 8, cpus=2, memory=8 * GIB)]
    roomy = compute_demand(cell, [make_node("a", [80] * 8, cpus=64, memory=512 * GIB)])
    assert (roomy.cpus, roomy.memory) == (9, 12.5 * GIB)
    demand = compute_demand(cell, small)
    assert (demand.cpus, demand.memory) == (2, 8 * GIB)
    assert why_unfit(cell, demand, small, ClusterSettings()) is None
