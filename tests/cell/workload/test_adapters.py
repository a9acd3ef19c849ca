"""Random LoRA adapters, which must have the sizes and names of the model's language layers."""

import json

import pytest

from matrixrun.cell.workload.adapters import write_random_adapter

TEXT = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("model", "module"),
    [
        (TEXT, "model"),
        ({"model_type": "llava", "text_config": TEXT}, "language_model.model"),
        ({"model_type": "internvl_chat", "llm_config": TEXT}, "language_model.model"),
        ({"model_type": "idefics3", "text_config": TEXT}, "model.text_model"),
    ],
)
def test_an_adapter_fits_the_language_model_wherever_that_is_nested(tmp_path, model, module):
    write_random_adapter(tmp_path, model, seed=0)
    raw = (tmp_path / "adapter_model.safetensors").read_bytes()
    header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])
    layer = f"base_model.model.{module}.layers.0.self_attn.v_proj"
    shapes = {f"{layer}.lora_A.weight": [8, 96], f"{layer}.lora_B.weight": [32, 8]}
    assert {name: tensor["shape"] for name, tensor in header.items()} == shapes


def test_a_model_of_another_kind_is_refused(tmp_path):
    with pytest.raises(ValueError, match="needs a model like Llama"):
        write_random_adapter(tmp_path, {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 1}, seed=0)
