"""Estimates the memory of a model's weights and KV cache. None means that a size is not known."""

import math

from matrixrun.cell.driver import driver_traits
from matrixrun.cell.sizing import ranks
from matrixrun.cell.sizing.shape import dtype_bytes, is_dense, model_shape, positive_int
from matrixrun.core.config import CellConfig, ModelConfig, WorkloadConfig

GIB = 2**30
# The measured memory of a vLLM rank on a CPU, without weights and cache.
_CPU_RANK_BYTES = 3 * GIB // 2
# The host memory of a rank on a GPU. A warm cell of one rank measured 0.8 to 1.6 GiB, with its frontend.
_GPU_RANK_HOST_BYTES = 3 * GIB // 2
# The host memory of the process that holds the tokenizer and sends the rows.
_FRONTEND_BYTES = GIB // 2
# Further rows wait for room in the cache, which only costs time.
_MAX_CONCURRENT_ROWS = 16
# Most rows are far shorter than the model's limit, so together they get this many tokens.
_TYPICAL_TOKENS = 16384
# The cache comes in blocks, and vLLM keeps one back, so it refuses a cache of exactly one row's length.
_SPARE_TOKENS = 256
_DEFAULT_BLOCK_SIZE = 16


def is_plain_torch(config: CellConfig) -> bool:
    """Whether the cell's driver runs the model on torch alone, and not on vLLM."""
    return driver_traits(config.driver).memory_model == "torch"


def loaded_weights(config: CellConfig, model: ModelConfig) -> int:
    """Return the bytes of the cell's model or its draft model, in the dtype that the engine computes in."""
    weights, stored_width = model.weights or 0, dtype_bytes(model.dtype)
    if not stored_width or model_shape(model).quantized:
        return int(weights)
    return int(weights * activation_bytes(config) // stored_width)


def replica_weights(config: CellConfig) -> int:
    """Return the bytes of the weights on all ranks of a replica, which share one copy of the experts."""
    shape, copies = model_shape(config.model), ranks.weight_copies(config)
    eplb = config.engine.get("eplb_config")
    redundant = positive_int(eplb.get("num_redundant_experts")) if isinstance(eplb, dict) else None
    expert_copies = 1 + (redundant or 0) / (shape.experts or 1)
    # Written as a difference, this is exact for an engine of one copy.
    return int(
        loaded_weights(config, config.model) * (copies - shape.expert_share * (copies - expert_copies))
    )


def activation_bytes(config: CellConfig) -> int:
    """Return the bytes of one activation. By default, vLLM loads float32 weights as 16 bits."""
    default = dtype_bytes(config.model.dtype) if is_plain_torch(config) else None
    return dtype_bytes(config.engine.get("dtype")) or default or 2


def min_gpu_memory(config: CellConfig, gpus: int) -> int:
    """Return a lower bound on the weights on each GPU: 0 if the engine may quantize or offload them."""
    engine = config.engine
    if engine.get("quantization") or engine.get("cpu_offload_gb"):
        return 0
    # A model whose experts were not counted may consist of little else, and then its ranks share one copy.
    is_counted = is_dense(config.model) or model_shape(config.model).experts
    weights = replica_weights(config) if is_counted else loaded_weights(config, config.model)
    return weights // max(ranks_per_replica(config), gpus // config.parallel.max_replicas)


def max_length(config: CellConfig) -> int | None:
    """Return the maximum tokens of one sequence: `engine.max_model_len`, or else the model's limit."""
    return positive_int(config.engine.get("max_model_len")) or model_shape(config.model).max_length


def kv_cache_bytes(config: CellConfig, rows: int | None = None) -> int | None:
    """Return one rank's KV cache, for the workload or for this many rows. It fits the longest row."""
    model, engine = config.model, config.engine
    if configured := positive_int(engine.get("kv_cache_memory_bytes")):
        return configured
    shape, length, per_token = model_shape(model), max_length(config), _kv_bytes_per_token(config, model)
    if not (length and per_token) or shape.recurrent:
        return None
    if shape.draft:
        per_token += _kv_bytes_per_token(config, ModelConfig(shape.draft))
    if blocks := positive_int(engine.get("num_gpu_blocks_override")):
        return per_token * blocks * (positive_int(engine.get("block_size")) or _DEFAULT_BLOCK_SIZE)
    rows = min(rows or config.workload.rows or _MAX_CONCURRENT_ROWS, _MAX_CONCURRENT_ROWS)
    rows = min(rows, positive_int(engine.get("max_num_seqs")) or rows)
    # transformers cannot make rows wait for room in the cache, so each row gets the full configured length.
    full_length = positive_int(engine.get("max_model_len")) if is_plain_torch(config) else None
    tokens = max(_TYPICAL_TOKENS, length, rows * (full_length or _known_row_length(config.workload)))
    own_tokens = math.ceil(min(tokens, rows * length) / ranks.decode_context_size(config))
    return per_token * (own_tokens + _SPARE_TOKENS)


def cpu_replica_bytes(config: CellConfig) -> int:
    """Return the host memory of one replica that runs on a CPU."""
    try:
        cache = max(int(float(config.env.get("VLLM_CPU_KVCACHE_SPACE", 0)) * GIB), 0)
    except (ValueError, OverflowError):
        cache = 0
    # The weights take more than their stored size if `engine.dtype` is wider, and never less.
    weights = max(config.model.weights or 0, replica_weights(config))
    return weights + ranks_per_replica(config) * (_CPU_RANK_BYTES + cache)


def gpu_replica_host_bytes(config: CellConfig) -> int:
    """Return the host memory of one replica on GPUs. Its weights only pass through the page cache."""
    offloaded_gib = config.engine.get("cpu_offload_gb")
    per_rank = _GPU_RANK_HOST_BYTES + (
        int(offloaded_gib * GIB) if isinstance(offloaded_gib, int | float) else 0
    )
    frontends = 0 if is_plain_torch(config) else config.parallel.dp
    return ranks_per_replica(config) * per_rank + frontends * _FRONTEND_BYTES


def ranks_per_replica(config: CellConfig) -> int:
    """Return the number of worker processes in one replica. Each has its own device."""
    return config.parallel.world_size * ranks.weight_copies(config)


def ranks_per_node(config: CellConfig) -> int:
    """Return the ranks that one replica has on each of its nodes."""
    return math.ceil(ranks_per_replica(config) / config.parallel.nodes)


def _kv_bytes_per_token(config: CellConfig, model: ModelConfig) -> int:
    """Return the bytes of one token in one rank's KV cache, or 0 if the model's sizes are not known."""
    parallel, heads = config.parallel, model.kv_heads or model.heads
    if not (heads and model.layers and model.head_dim):
        return 0
    # Every rank holds the whole latent vector, whereas keys and values are split by head.
    values = model_shape(model).latent or 2 * math.ceil(heads / parallel.tp) * model.head_dim
    width = 1 if str(config.engine.get("kv_cache_dtype")).startswith("fp8") else activation_bytes(config)
    return int(math.ceil(model.layers / parallel.pp) * values * width)


def _known_row_length(workload: WorkloadConfig) -> int:
    """Return the tokens of a row that the config states: a generated prompt's, and the answer's."""
    data, sampling = workload.data, workload.sampling or {}
    prompt = positive_int(data.get("length")) if isinstance(data, dict) else None
    return (prompt or 0) + (positive_int(sampling.get("max_tokens")) or 0)
