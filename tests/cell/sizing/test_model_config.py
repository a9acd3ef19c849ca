"""A model's sizes from its config, for families that spell them differently."""

import json
import subprocess
import sys

import pytest

from matrixrun.cell.sizing.model_config import apply_overrides, read_sizes

GPT2 = {"model_type": "gpt2", "n_head": 12, "n_layer": 6, "n_embd": 768, "n_positions": 1024}
LLAMA = {"model_type": "llama", "hidden_size": 2048, "num_attention_heads": 32, "num_hidden_layers": 16}
FALCON = {"model_type": "falcon", "num_attention_heads": 64, "n_layer": 32, "hidden_size": 4096}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "num_hidden_layers": 61,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "vocab_size": 129280,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 3,
    "quantization_config": {"quant_method": "fp8"},
}
# Builds each model without memory, and prints its config as it would be stored, with its parameters.
BUILD = """
import json, sys, torch, transformers
for kind, family, settings in json.loads(sys.argv[1]):
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.device("meta"):
        model = getattr(transformers, kind).from_config(config)
    print(json.dumps([json.loads(config.to_json_string()), model.num_parameters()]))
"""


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (GPT2, (12, 12, 6, 64)),
        (LLAMA | {"num_key_value_heads": 8, "head_dim": 128}, (32, 8, 16, 128)),
        (LLAMA | {"num_key_value_heads": None, "head_dim": None}, (32, 32, 16, 64)),
        (FALCON | {"multi_query": True, "num_kv_heads": 64}, (64, 1, 32, 64)),
        (
            FALCON | {"multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 8},
            (64, 8, 32, 64),
        ),
        (
            {"d_model": 6144, "n_heads": 48, "n_layers": 40, "attn_config": {"kv_n_heads": 8}},
            (48, 8, 40, 128),
        ),
        (
            {"num_layers": 28, "num_attention_heads": 32, "multi_query_group_num": 2, "kv_channels": 128},
            (32, 2, 28, 128),
        ),
        ({"dim": 5120, "n_layers": 40, "n_heads": 32, "n_kv_heads": 8, "head_dim": 128}, (32, 8, 40, 128)),
        ({"d_model": 512, "num_heads": 6, "num_layers": 8, "d_kv": 64}, (6, 6, 8, 64)),
        (DEEPSEEK, (128, 128, 61, 192)),
        ({"llm_config": LLAMA, "vision_config": {"num_attention_heads": 3}}, (32, 32, 16, 64)),
        ({"hidden_size": 9, "thinker_config": {"text_config": GPT2}}, (12, 12, 6, 64)),
        # LLaVA 1.5 and Gemma 3 store only what differs from the defaults of the nested class.
        ({"text_config": {"model_type": "llama", "vocab_size": 32064}}, (32, 32, 32, 128)),
        ({"text_config": {"model_type": "gemma3_text", "num_hidden_layers": 34}}, (8, 4, 34, 256)),
        ({"num_attention_heads": "many", "num_hidden_layers": True, "text_config": 3}, (None,) * 4),
    ],
)
def test_heads_kv_heads_layers_and_head_dim(config, expected):
    sizes = read_sizes(config)
    assert (sizes["heads"], sizes["kv_heads"], sizes["layers"], sizes["head_dim"]) == expected


@pytest.mark.parametrize(
    ("changes", "length"),
    [
        ({"max_position_embeddings": 4096, "seq_length": 1024}, 1024),
        ({"max_position_embeddings": 8192, "model_max_length": 131072}, 131072),
        ({"max_position_embeddings": 4096, "rope_scaling": {"type": "linear", "factor": 4.0}}, 16384),
        ({"max_position_embeddings": 4096, "rope_scaling": {"rope_type": "llama3", "factor": 32.0}}, 4096),
        ({"model_type": "bloom"}, 2048),
    ],
)
def test_the_longest_sequence_is_the_one_that_vllm_derives(changes, length):
    assert read_sizes(LLAMA | changes)["shape"]["max_length"] == length


def test_an_override_updates_a_nested_config_and_leaves_a_llama_its_head_dim():
    config = apply_overrides({"text_config": LLAMA}, {"text_config": {"num_attention_heads": 4}})
    assert [read_sizes(config)[name] for name in ("heads", "layers", "head_dim")] == [4, 16, 64]


def test_deepseek_v3_has_a_latent_cache_experts_and_its_published_size():
    sizes = read_sizes(DEEPSEEK)
    assert [sizes["shape"][name] for name in ("latent", "experts", "active_experts")] == [576, 256, 8]
    assert 671e9 < sizes["weights"] < 1.1 * 671e9


def test_the_weights_follow_from_the_config_as_transformers_counts_them():
    pytest.importorskip("transformers")
    few = {"num_hidden_layers": 4}
    text = [(family, few) for family in ("llama", "qwen3", "gemma2", "mixtral", "qwen2_moe", "qwen3_moe")]
    text += [(family, few) for family in ("gpt2", "opt", "gpt_neox", "falcon", "phi3", "deepseek_v3")]
    models = [("AutoModelForCausalLM", *model) for model in text]
    models += [("AutoModel", "bert", {}), ("AutoModelForImageTextToText", "llava", {"text_config": few})]
    command = [sys.executable, "-c", BUILD, json.dumps(models)]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    ratios = {
        c["model_type"]: read_sizes(c, "bfloat16")["weights"] / 2 / n for c, n in map(json.loads, lines)
    }
    assert len(ratios) == len(models)
    assert {family: ratio for family, ratio in ratios.items() if not 0.98 < ratio < 1.03} == {}
