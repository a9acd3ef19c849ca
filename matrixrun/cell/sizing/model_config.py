"""Reads a model's sizes from its config.json or params.json, whatever its family calls them."""

import re
from collections.abc import Mapping
from typing import Any

from matrixrun.cell.sizing.shape import dtype_bytes, positive_int

Json = Mapping[str, Any]

# The keys that may hold each size. The first that a config has is used, and a dotted key is nested.
_SIZE_KEYS = {
    "heads": (
        *("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"),
        *("decoder_attention_heads", "encoder_attention_heads"),
    ),
    "kv_heads": (
        *("n_head_kv", "num_kv_heads", "num_key_value_heads", "multi_query_group_num"),
        *("num_attention_groups", "n_kv_heads", "attn_config.kv_n_heads"),
    ),
    "layers": (
        *("decoder_layers", "num_decoder_layers", "num_hidden_layers", "n_layer", "n_layers"),
        *("num_layers", "encoder_layers", "depth", "layers"),
    ),
    "head_dim": ("head_dim", "attention_head_dim", "hidden_size_per_head", "kv_channels", "d_kv", "d_head"),
    "hidden": ("hidden_size", "n_embd", "n_embed", "d_model", "dim", "embed_dim", "width"),
    "intermediate": (
        *("intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner", "d_ff", "hidden_dim"),
        *("decoder_ffn_dim", "encoder_ffn_dim", "ffn_config.ffn_hidden_size"),
    ),
    "vocabulary": ("padded_vocab_size", "vocab_size"),
    "experts": (
        *("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts"),
        *("ffn_config.moe_num_experts", "moe.num_experts"),
    ),
    "active_experts": (
        *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "moe_topk", "moe_top_k"),
        *("moe_k", "top_k_experts", "ffn_config.moe_top_k", "moe.num_experts_per_tok"),
    ),
    "expert_intermediate": ("moe_intermediate_size", "expert_ffn_hidden_size", "moe.expert_hidden_dim"),
}
_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions"),
    *("max_sequence_length", "max_seq_length", "seq_len"),
)
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config", "decoder", "generator")
_ENCODER_SECTIONS = ("vision_config", "vision_encoder", "visual", "audio_config", "encoder")
_RECURRENT_KEYS = ("mamba", "ssm_", "linear_attn", "linear_conv", "conv_L_cache", "state_size", "lru_width")
# A config may leave the number of experts to the default of its class, or give it for each layer.
_EXPERT_WORDS = re.compile("expert|moe|mixtral|llama4", re.IGNORECASE)
# These families have two matrices in a feed-forward block. The others have a third, the gate.
_UNGATED_FAMILIES = frozenset(
    {"bart", "bert", "bloom", "distilbert", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "mpnet"}
    | {"mpt", "nemotron", "opt", "phi", "roberta", "starcoder2", "t5", "whisper", "xlm-roberta"}
)
_TIED_EMBEDDING_FAMILIES = frozenset(
    {"bart", "bert", "bloom", "cohere", "distilbert", "falcon", "gemma", "gemma2", "gemma3_text", "gpt2"}
    | {"gpt_bigcode", "mpnet", "mpt", "opt", "roberta", "starcoder2", "t5", "whisper", "xlm-roberta"}
)
_LEARNED_POSITION_FAMILIES = frozenset(
    {"bert", "distilbert", "gpt2", "gpt_bigcode", "opt", "roberta", "xlm-roberta"}
)
# transformers leaves out of a nested config each value that equals the default of its class.
_DEFAULT_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "vocab_size", "max_position_embeddings"),
)
_FAMILY_DEFAULTS = {
    "llama": (4096, 11008, 32, 32, None, None, 32000, 2048),
    "mistral": (4096, 14336, 32, 32, 8, None, 32000, 131072),
    "qwen2": (4096, 22016, 32, 32, 32, None, 151936, 32768),
    "gemma": (3072, 24576, 28, 16, 16, 256, 256000, 8192),
    "gemma2": (2304, 9216, 26, 8, 4, 256, 256000, 8192),
    "gemma3_text": (2304, 9216, 26, 8, 4, 256, 262208, 131072),
    "gpt2": (768, None, 12, 12, None, None, 50257, 1024),
    "bert": (768, 3072, 12, 12, None, None, 30522, 512),
}
# The defaults of CLIP, SigLIP and Idefics3's encoder, where they agree.
_ENCODER_HIDDEN, _ENCODER_LAYERS = 768, 12


def apply_overrides(config: Json, overrides: Json) -> dict[str, Any]:
    """Apply `hf_overrides` as vLLM does: a nested config is updated, and any other value is replaced."""
    merged = dict(config)
    if overrides and config.get("model_type") == "llama":
        # transformers has worked these two out by the time that the overrides are applied.
        sizes = read_sizes(config)
        merged |= {"head_dim": sizes["head_dim"], "num_key_value_heads": sizes["kv_heads"]}
    for name, value in overrides.items():
        nested = name.endswith("_config") and isinstance(value, dict) and isinstance(config.get(name), dict)
        merged[name] = apply_overrides(config[name], value) if nested else value
    return merged


def text_section(config: Json) -> Json:
    """Return the part of a config that describes the language model, which may be all of it."""
    for name in _TEXT_SECTIONS:
        if isinstance(config.get(name), dict) and config[name]:
            return text_section(config[name])
    return config


def text_config(config: Json) -> Json:
    """Return the language model's config, with the defaults of its class."""
    text = text_section(config)
    defaults = dict(zip(_DEFAULT_KEYS, _FAMILY_DEFAULTS.get(str(text.get("model_type")), ()), strict=False))
    for names in (*_SIZE_KEYS.values(), _LENGTH_KEYS):
        if any(name in text for name in names):
            defaults = {name: value for name, value in defaults.items() if name not in names}
    return {**defaults, **text}


def read_sizes(config: Json, dtype: str | None = None) -> dict[str, Any]:
    """Return the entries of `model` that a config gives. `weights` is worked out from the other sizes.

    `dtype` is the type that the weight files have, which wins over the one that the config names.
    """
    text = text_config(config)
    heads, hidden, layers = (_find_size(text, name) for name in ("heads", "hidden", "layers"))
    dtypes = (dtype, *(section.get(key) for section in (config, text) for key in ("dtype", "torch_dtype")))
    sizes: dict[str, Any] = {
        "heads": heads,
        "kv_heads": _kv_heads(text, heads),
        "layers": layers,
        "head_dim": _head_dim(text) or (hidden // heads if hidden and heads else None),
        "dtype": next((name.removeprefix("torch.") for name in dtypes if isinstance(name, str)), None),
        "weights": None,
    }
    if hidden and layers:
        sizes["shape"] = shape = _shape(config, text, hidden)
        sizes["weights"] = _weight_bytes(config, text, sizes)
        if shape.get("experts"):
            expert_bytes = _routed_expert_parameters(text, shape, layers) * _block_width(config, text, sizes)
            shape["expert_share"] = round(expert_bytes / sizes["weights"], 4)
    return sizes


def _find_size(config: Json, size: str) -> int | None:
    for name in _SIZE_KEYS[size]:
        section, _, key = name.rpartition(".")
        inner = config.get(section) if section else config
        value = inner.get(key) if isinstance(inner, dict) else None
        # A family whose layers differ has a list with a value for each.
        if largest := max((positive_int(layer_size) or 0 for layer_size in _as_list(value)), default=0):
            return largest
    return None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _kv_heads(text: Json, heads: int | None) -> int | None:
    if text.get("multi_query") and not text.get("new_decoder_architecture"):
        return 1
    if text.get("multi_query_attention") is False:
        return heads
    # Some families configure the attention of each block separately.
    group_sizes = []
    for block in _as_list(text.get("block_configs")):
        match block:
            case {"attention": {"n_heads_in_group": size}} if positive_int(size):
                group_sizes.append(size)
    return heads // min(group_sizes) if heads and group_sizes else _find_size(text, "kv_heads") or heads


def _head_dim(text: Json) -> int | None:
    if _latent_width(text):
        parts = ("qk_nope_head_dim", "qk_rope_head_dim")
        return sum(positive_int(text.get(name)) or 0 for name in parts) or None
    return max(_find_size(text, "head_dim") or 0, positive_int(text.get("global_head_dim")) or 0) or None


def _latent_width(text: Json) -> int:
    rank = positive_int(text.get("kv_lora_rank"))
    return rank + (positive_int(text.get("qk_rope_head_dim")) or 0) if rank else 0


def _max_length(text: Json) -> int:
    """Derive the maximum length as vLLM does, which multiplies it by most kinds of RoPE scaling."""
    lengths = [length for name in _LENGTH_KEYS if (length := positive_int(text.get(name)))]
    # Mistral's params.json has no `model_type`.
    fallback = 2048 if "model_type" in text else 128000
    length = positive_int(text.get("model_max_length")) or min(lengths, default=fallback)
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    if not isinstance(rope, dict) or "gemma3" in str(text.get("model_type")):
        return length
    kind, factor = rope.get("rope_type") or rope.get("type"), rope.get("factor")
    if kind in ("su", "longrope", "llama3") or not isinstance(factor, int | float):
        return length
    if kind == "yarn":
        length = positive_int(rope.get("original_max_position_embeddings")) or length
    return int(length * factor)


def _shape(config: Json, text: Json, hidden: int) -> dict[str, Any]:
    """Return the fields of `Shape` as JSON, without the optional ones that are empty."""
    intermediate, experts = _find_size(text, "intermediate") or 4 * hidden, _find_size(text, "experts") or 0
    shape: dict[str, Any] = {
        "hidden": hidden,
        "intermediate": intermediate,
        "vocabulary": _find_size(text, "vocabulary") or _find_size(config, "vocabulary") or 0,
    }
    optional = {
        "max_length": _max_length(text),
        "uncounted_experts": experts <= 1 and bool(_EXPERT_WORDS.search(repr(text))),
        "latent": _latent_width(text),
        "recurrent": any(name.startswith(_RECURRENT_KEYS) for name in text),
        "quantized": bool(_quantization(config, text)),
        "encoders": [_encoder(config, section) for section in _encoder_sections(config)],
    }
    if experts > 1:
        optional |= {
            "experts": experts,
            "active_experts": _find_size(text, "active_experts") or 2,
            "expert_intermediate": _find_size(text, "expert_intermediate") or intermediate,
        }
    return shape | {name: value for name, value in optional.items() if value}


def _encoder_sections(config: Json) -> list[Json]:
    parents = [parent for parent in (config, config.get("thinker_config")) if isinstance(parent, dict)]
    return [
        parent[name] for parent in parents for name in _ENCODER_SECTIONS if isinstance(parent.get(name), dict)
    ]


def _encoder(config: Json, section: Json) -> dict[str, int]:
    """Return one entry of `Shape.encoders`."""
    # In Qwen2-VL's encoder, `hidden_size` is the language model's and `embed_dim` is its own.
    hidden = positive_int(section.get("embed_dim")) or _find_size(section, "hidden") or _ENCODER_HIDDEN
    patch_size = positive_int(section.get("patch_size")) or 14
    image_size = positive_int(section.get("image_size"))
    stride = positive_int(config.get("scale_factor") or config.get("spatial_merge_size"))
    merge = (stride or positive_int(section.get("spatial_merge_size")) or 1) ** 2
    if isinstance(ratio := config.get("downsample_ratio") or section.get("pixel_shuffle_ratio"), float):
        merge = max(round(ratio**-2), 1) if ratio > 0 else merge
    elif image_size and (tokens := positive_int(config.get("mm_tokens_per_image"))):
        merge = max((image_size // patch_size) ** 2 // tokens, 1)
    return {
        "hidden": hidden,
        "intermediate": _find_size(section, "intermediate") or 4 * hidden,
        "layers": _find_size(section, "layers") or _ENCODER_LAYERS,
        "patch": 3 * patch_size * patch_size * (positive_int(section.get("temporal_patch_size")) or 1),
        "merge": merge,
        "tile": ((image_size or 0) // patch_size) ** 2 // merge,
    }


def _quantization(config: Json, text: Json) -> Json:
    names = ("quantization_config", "compression_config", "quantization")
    candidates = (section.get(name) for section in (config, text) for name in names)
    return next((value for value in candidates if isinstance(value, dict)), {})


def _quantized_bits(quantization: Json) -> int:
    groups = quantization.get("config_groups")
    schemes = [group.get("weights") for group in groups.values()] if isinstance(groups, dict) else []
    bit_widths = [scheme.get("num_bits") for scheme in schemes if isinstance(scheme, dict)]
    bit_widths.append(quantization.get("bits"))
    method = f"{quantization.get('quant_method')} {quantization.get('quant_algo')}".lower()
    by_method = 4 if "fp4" in method or quantization.get("load_in_4bit") else 8
    return max((positive_int(bits) or 0 for bits in bit_widths), default=0) or by_method


def _weight_bytes(config: Json, text: Json, sizes: Json) -> int:
    """Estimate the bytes of the weights from the matrices. Norms and biases are too small to matter."""
    shape, family = sizes["shape"], str(text.get("model_type"))
    hidden, layers = shape["hidden"], sizes["layers"]
    blocks = layers * _attention_parameters(text, sizes) + _feed_forward_parameters(text, shape, layers)
    if config.get("is_encoder_decoder"):
        # The encoder has layers like the decoder's, and the decoder attends to it in each of its own.
        blocks = 2 * blocks + layers * _attention_parameters(text, sizes)
    tied = text.get(
        "tie_word_embeddings", config.get("tie_word_embeddings", family in _TIED_EMBEDDING_FAMILIES)
    )
    unquantized = (1 if tied else 2) * shape["vocabulary"] * hidden
    unquantized += shape["max_length"] * hidden if family in _LEARNED_POSITION_FAMILIES else 0
    for encoder in shape.get("encoders", ()):
        layer = encoder["hidden"] * (4 * encoder["hidden"] + 2 * encoder["intermediate"])
        projector = encoder["hidden"] * encoder["merge"] * hidden + hidden * hidden
        unquantized += encoder["layers"] * layer + projector
    return int(blocks * _block_width(config, text, sizes) + unquantized * (dtype_bytes(sizes["dtype"]) or 2))


def _block_width(config: Json, text: Json, sizes: Json) -> float:
    """Return the bytes of one weight in an attention or feed-forward block."""
    if quantization := _quantization(config, text):
        # Scales and zero points add up to half a bit to each quantized weight.
        return (_quantized_bits(quantization) + 0.5) / 8
    return dtype_bytes(sizes["dtype"]) or 2


def _attention_parameters(text: Json, sizes: Json) -> int:
    """Count the attention parameters of one layer."""
    hidden, heads, head_dim = sizes["shape"]["hidden"], sizes["heads"], sizes["head_dim"]
    if not (heads and head_dim):
        return int(4 * hidden * hidden)
    if not (latent := _latent_width(text)):
        return int(2 * hidden * head_dim * (heads + sizes["kv_heads"]))
    rank, values = positive_int(text.get("q_lora_rank")), positive_int(text.get("v_head_dim")) or head_dim
    queries = rank * (hidden + heads * head_dim) if rank else hidden * heads * head_dim
    return int(queries + latent * (hidden + 2 * heads * values) + heads * values * hidden)


def _feed_forward_parameters(text: Json, shape: Json, layers: int) -> int:
    """Count the feed-forward parameters of all layers, with their experts."""
    column = _column_parameters(text, shape)
    if not shape.get("experts"):
        return int(layers * column * shape["intermediate"])
    sparse = _sparse_layers(text, layers)
    experts = shape["experts"] + (positive_int(text.get("n_shared_experts")) or 0)
    shared = positive_int(text.get("shared_expert_intermediate_size")) or 0
    columns = sparse * (experts * shape["expert_intermediate"] + shared)
    return int(column * (columns + (layers - sparse) * shape["intermediate"]))


def _routed_expert_parameters(text: Json, shape: Json, layers: int) -> int:
    columns = _sparse_layers(text, layers) * shape["experts"] * shape["expert_intermediate"]
    return int(columns * _column_parameters(text, shape))


def _column_parameters(text: Json, shape: Json) -> int:
    """Count the parameters that one unit of a feed-forward block's intermediate size takes."""
    return (2 if str(text.get("model_type")) in _UNGATED_FAMILIES else 3) * int(shape["hidden"])


def _sparse_layers(text: Json, layers: int) -> int:
    """Count the layers that have experts."""
    steps = ("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period")
    step = max(positive_int(text.get(name)) or 1 for name in steps)
    return max(layers - (positive_int(text.get("first_k_dense_replace")) or 0), 0) // step
