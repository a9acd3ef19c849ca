"""How much memory a model's weights and KV cache take. None means that too little is known of the model."""

import math
from collections.abc import Mapping
from typing import Any

from matrixrun.cell.driver import driver_traits
from matrixrun.cell.sizing.shape import count_of, shape_of, width_of
from matrixrun.core.cell import Config

GIB = 2**30
# Measured: a rank of vLLM on a CPU, before weights and cache.
_CPU_RANK = 3 * GIB // 2
# The host memory of a rank on a GPU. Measured with the next: 0.8 to 1.6 GiB for a warm cell of one rank.
_GPU_RANK_ON_HOST = 3 * GIB // 2
# The host memory of the process that holds the tokenizer and sends the rows.
_FRONT_END = GIB // 2
# More rows than this take turns in the cache, which costs time and nothing else.
_MAX_ROWS_AT_ONCE = 16
# Most rows are far shorter than the model's limit, so together they get this many tokens.
_USUAL_TOKENS = 16384
# The cache comes in blocks, and vLLM keeps one back, so it refuses a cache of exactly one row's length.
_SPARE_TOKENS = 256
_DEFAULT_BLOCK_SIZE = 16


def weight_bytes(config: Config) -> int | None:
    """One replica's weights in host memory: more than stored when `engine.dtype` is wider."""
    weights = config["model"]["weights"]
    return None if weights is None else max(weights, loaded_weights(config, config["model"]))


def loaded_weights(config: Config, model: Mapping[str, Any]) -> int:
    """The weights of the cell's model or of its draft model, in the type that the engine computes in."""
    weights, stored = model["weights"] or 0, width_of(model["dtype"])
    if not stored or shape_of(model).quantized:
        return int(weights)
    return int(weights * value_width(config) // stored)


def value_width(config: Config) -> int:
    """The bytes of one activation. Left to itself, vLLM loads float32 weights as 16 bits."""
    default = (
        width_of(config["model"]["dtype"])
        if driver_traits(config["driver"]).memory_model == "torch"
        else None
    )
    return width_of(config["engine"].get("dtype")) or default or 2


def min_gpu_memory(config: Config, gpus: int) -> int:
    """The weights on each GPU, at the very least: 0 where the engine may shrink or offload them."""
    engine = config["engine"]
    if engine.get("quantization") or engine.get("cpu_offload_gb"):
        return 0
    return loaded_weights(config, config["model"]) // max(shards_of(config), gpus // max_replicas(config))


def max_length(config: Config) -> int | None:
    """The most tokens of one sequence: `engine.max_model_len`, or else the model's own limit."""
    return count_of(config["engine"].get("max_model_len")) or shape_of(config["model"]).max_length


def kv_cache_bytes(config: Config, rows: int | None = None) -> int | None:
    """The KV cache of one rank, for the workload or for this many rows. It holds one row of any length."""
    model, engine = config["model"], config["engine"]
    if stated := count_of(engine.get("kv_cache_memory_bytes")):
        return stated
    shape, length, token = shape_of(model), max_length(config), _token_bytes(config, model)
    if not (length and token) or shape.recurrent:
        return None
    if shape.draft:
        token += _token_bytes(config, shape.draft)
    if blocks := count_of(engine.get("num_gpu_blocks_override")):
        return token * blocks * (count_of(engine.get("block_size")) or _DEFAULT_BLOCK_SIZE)
    rows = min(rows or config["workload"]["rows"] or _MAX_ROWS_AT_ONCE, _MAX_ROWS_AT_ONCE)
    rows = min(rows, count_of(engine.get("max_num_seqs")) or rows)
    # transformers cannot make rows wait for room in the cache, so each gets the length that was stated.
    in_full = driver_traits(config["driver"]).memory_model == "torch" and count_of(
        engine.get("max_model_len")
    )
    tokens = max(_USUAL_TOKENS, length, rows * (in_full or _known_row_length(config["workload"])))
    return token * (min(tokens, rows * length) + _SPARE_TOKENS)


def cpu_replica_bytes(config: Config) -> int:
    """The host memory of one replica that runs on a CPU."""
    try:
        cache = max(int(float(config["env"].get("VLLM_CPU_KVCACHE_SPACE", 0)) * GIB), 0)
    except (ValueError, OverflowError):
        cache = 0
    return (weight_bytes(config) or 0) + ranks_of(config) * (_CPU_RANK + cache)


def gpu_replica_host_bytes(config: Config) -> int:
    """The host memory of one replica that runs on GPUs. Its weights pass through the page cache only."""
    offloaded = config["engine"].get("cpu_offload_gb")
    rank = _GPU_RANK_ON_HOST + (int(offloaded * GIB) if isinstance(offloaded, int | float) else 0)
    return ranks_of(config) * rank + (
        0 if driver_traits(config["driver"]).memory_model == "torch" else _FRONT_END
    )


def max_replicas(config: Config) -> int:
    """Of a range, the most."""
    replicas = config["parallel"]["replicas"]
    return replicas if isinstance(replicas, int) else int(replicas["max"])


def shards_of(config: Config) -> int:
    """The number of parts that one replica's weights are split into."""
    return int(config["parallel"]["tp"] * config["parallel"]["pp"])


def ranks_of(config: Config) -> int:
    """The worker processes of one replica, each with a device of its own."""
    return shards_of(config) * (count_of(config["engine"].get("prefill_context_parallel_size")) or 1)


def _token_bytes(config: Config, model: Mapping[str, Any]) -> int:
    """What one token takes in one rank's KV cache, or 0 if the model's sizes are not known."""
    parallel, heads = config["parallel"], model["kv_heads"] or model["heads"]
    if not (heads and model["layers"] and model["head_dim"]):
        return 0
    # Every rank holds the whole latent vector, whereas keys and values are split by head.
    values = shape_of(model).latent or 2 * math.ceil(heads / parallel["tp"]) * model["head_dim"]
    width = 1 if str(config["engine"].get("kv_cache_dtype")).startswith("fp8") else value_width(config)
    return int(math.ceil(model["layers"] / parallel["pp"]) * values * width)


def _known_row_length(workload: Mapping[str, Any]) -> int:
    """The tokens of a row that the config gives away: those of a generated prompt, and of the answer."""
    data, sampling = workload.get("data"), workload.get("sampling") or {}
    prompt = count_of(data.get("length")) if isinstance(data, dict) else None
    return (prompt or 0) + (count_of(sampling.get("max_tokens")) or 0)
