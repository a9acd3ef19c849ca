"""How much memory a model's weights and KV cache take. None means that too little is known of the model."""

import math

from matrixrun.cell.driver import driver_traits
from matrixrun.cell.sizing.shape import dtype_bytes, model_shape, positive_int
from matrixrun.core.config import CellConfig, ModelConfig, WorkloadConfig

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


def weight_bytes(config: CellConfig) -> int | None:
    """One replica's weights in host memory: more than stored when `engine.dtype` is wider."""
    weights = config.model.weights
    return None if weights is None else max(weights, loaded_weights(config, config.model))


def loaded_weights(config: CellConfig, model: ModelConfig) -> int:
    """The weights of the cell's model or of its draft model, in the type that the engine computes in."""
    weights, stored = model.weights or 0, dtype_bytes(model.dtype)
    if not stored or model_shape(model).quantized:
        return int(weights)
    return int(weights * activation_bytes(config) // stored)


def activation_bytes(config: CellConfig) -> int:
    """The bytes of one activation. Left to itself, vLLM loads float32 weights as 16 bits."""
    default = (
        dtype_bytes(config.model.dtype) if driver_traits(config.driver).memory_model == "torch" else None
    )
    return dtype_bytes(config.engine.get("dtype")) or default or 2


def min_gpu_memory(config: CellConfig, gpus: int) -> int:
    """The weights on each GPU, at the very least: 0 where the engine may shrink or offload them."""
    engine = config.engine
    if engine.get("quantization") or engine.get("cpu_offload_gb"):
        return 0
    return loaded_weights(config, config.model) // max(
        config.parallel.world_size, gpus // config.parallel.max_replicas
    )


def max_length(config: CellConfig) -> int | None:
    """The most tokens of one sequence: `engine.max_model_len`, or else the model's own limit."""
    return positive_int(config.engine.get("max_model_len")) or model_shape(config.model).max_length


def kv_cache_bytes(config: CellConfig, rows: int | None = None) -> int | None:
    """The KV cache of one rank, for the workload or for this many rows. It holds one row of any length."""
    model, engine = config.model, config.engine
    if stated := positive_int(engine.get("kv_cache_memory_bytes")):
        return stated
    shape, length, token = model_shape(model), max_length(config), _token_bytes(config, model)
    if not (length and token) or shape.recurrent:
        return None
    if shape.draft:
        token += _token_bytes(config, ModelConfig(shape.draft))
    if blocks := positive_int(engine.get("num_gpu_blocks_override")):
        return token * blocks * (positive_int(engine.get("block_size")) or _DEFAULT_BLOCK_SIZE)
    rows = min(rows or config.workload.rows or _MAX_ROWS_AT_ONCE, _MAX_ROWS_AT_ONCE)
    rows = min(rows, positive_int(engine.get("max_num_seqs")) or rows)
    # transformers cannot make rows wait for room in the cache, so each gets the length that was stated.
    in_full = driver_traits(config.driver).memory_model == "torch" and positive_int(
        engine.get("max_model_len")
    )
    tokens = max(_USUAL_TOKENS, length, rows * (in_full or _known_row_length(config.workload)))
    return token * (min(tokens, rows * length) + _SPARE_TOKENS)


def cpu_replica_bytes(config: CellConfig) -> int:
    """The host memory of one replica that runs on a CPU."""
    try:
        cache = max(int(float(config.env.get("VLLM_CPU_KVCACHE_SPACE", 0)) * GIB), 0)
    except (ValueError, OverflowError):
        cache = 0
    return (weight_bytes(config) or 0) + ranks_per_replica(config) * (_CPU_RANK + cache)


def gpu_replica_host_bytes(config: CellConfig) -> int:
    """The host memory of one replica that runs on GPUs. Its weights pass through the page cache only."""
    offloaded = config.engine.get("cpu_offload_gb")
    rank = _GPU_RANK_ON_HOST + (int(offloaded * GIB) if isinstance(offloaded, int | float) else 0)
    return ranks_per_replica(config) * rank + (
        0 if driver_traits(config.driver).memory_model == "torch" else _FRONT_END
    )


def ranks_per_replica(config: CellConfig) -> int:
    """The worker processes of one replica, each with a device of its own."""
    return config.parallel.world_size * (
        positive_int(config.engine.get("prefill_context_parallel_size")) or 1
    )


def _token_bytes(config: CellConfig, model: ModelConfig) -> int:
    """What one token takes in one rank's KV cache, or 0 if the model's sizes are not known."""
    parallel, heads = config.parallel, model.kv_heads or model.heads
    if not (heads and model.layers and model.head_dim):
        return 0
    # Every rank holds the whole latent vector, whereas keys and values are split by head.
    values = model_shape(model).latent or 2 * math.ceil(heads / parallel.tp) * model.head_dim
    width = 1 if str(config.engine.get("kv_cache_dtype")).startswith("fp8") else activation_bytes(config)
    return int(math.ceil(model.layers / parallel.pp) * values * width)


def _known_row_length(workload: WorkloadConfig) -> int:
    """The tokens of a row that the config gives away: those of a generated prompt, and of the answer."""
    data, sampling = workload.data, workload.sampling or {}
    prompt = positive_int(data.get("length")) if isinstance(data, dict) else None
    return (prompt or 0) + (positive_int(sampling.get("max_tokens")) or 0)
