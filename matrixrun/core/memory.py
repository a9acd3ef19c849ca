"""How much memory a model takes, from what its file states. None means that it does not say enough."""

import math

from matrixrun.core.cell import Config

GIB = 2**30
# Measured: a rank of vLLM on a CPU, before weights and cache.
_CPU_RANK = 3 * GIB // 2
# An allowance for the CUDA context, activations and CUDA graphs.
_GPU_RANK = 2 * GIB
# The part of that which torch's allocator does not count.
_CUDA_CONTEXT = 3 * GIB // 4
# Embeddings, norms and vision towers are not split evenly between ranks.
_WEIGHT_MARGIN = 1.1
# More rows than this take turns in the cache, which costs time and nothing else.
_MOST_ROWS_AT_ONCE = 16
_WIDTHS = {"float64": 8, "float32": 4, "float": 4, "float16": 2, "half": 2, "bfloat16": 2}


def weight_bytes(config: Config) -> int | None:
    """One replica's weights as loaded: more than stored when `engine.dtype` is wider."""
    weights = config["model"]["weights"]
    if weights is None:
        return None
    stored, loaded = _width(config["model"]["dtype"]), _width(config["engine"].get("dtype"))
    return int(weights * loaded // stored if stored and loaded and loaded > stored else weights)


def least_card(config: Config, gpus: int) -> int:
    """The weights on each GPU, at the very least: 0 where the engine may shrink or offload them."""
    engine = config["engine"]
    if engine.get("quantization") or engine.get("cpu_offload_gb"):
        return 0
    weights = weight_bytes(config) or 0
    stored, loaded = _width(config["model"]["dtype"]), _width(engine.get("dtype"))
    # Left to itself, vLLM loads float32 weights as 16 bits.
    if stored and stored > (loaded or 2):
        weights = weights * (loaded or 2) // stored
    return weights // max(_ranks(config), gpus // replicas_of(config))


def kv_cache_bytes(config: Config) -> int | None:
    """The KV cache of one rank, for the workload's rows at full length."""
    model, engine, parallel = config["model"], config["engine"], config["parallel"]
    if stated := _count(engine.get("kv_cache_memory_bytes")):
        return stated
    heads, length = model["kv_heads"] or model["heads"], _count(engine.get("max_model_len"))
    if not (heads and length and model["layers"] and model["head_dim"]):
        return None
    rows = min(config["workload"]["rows"] or _MOST_ROWS_AT_ONCE, _MOST_ROWS_AT_ONCE)
    rows = min(rows, _count(engine.get("max_num_seqs")) or rows)
    width = _width(engine.get("dtype")) or _width(model["dtype"]) or 2
    if str(engine.get("kv_cache_dtype")).startswith("fp8"):
        width = 1
    layers, heads = math.ceil(model["layers"] / parallel["pp"]), math.ceil(heads / parallel["tp"])
    # The cache comes in blocks, and vLLM keeps one back: exactly `length` tokens would be refused.
    tokens = rows * length + 256
    return int(2 * layers * heads * model["head_dim"] * width * tokens)


def gpu_budget(config: Config) -> int | None:
    """What `gpu_memory=auto` comes to, per GPU, in whole quarters of a GiB."""
    weights, cache = weight_bytes(config), kv_cache_bytes(config)
    if weights is None or cache is None:
        return None
    total = (_beside_cache(config, weights) + cache) * _replicas_per_gpu(config)
    return math.ceil(total / (GIB // 4)) * (GIB // 4)


def rank_budget(config: Config) -> int | None:
    """What one rank may take of its GPU. `resources.gpu_memory` must be in bytes by now."""
    budget = config["resources"]["gpu_memory"]
    return budget // _replicas_per_gpu(config) if budget and config["device"] != "cpu" else None


def room_for_cache(config: Config, budget: int) -> int | None:
    """What a rank's budget leaves for the KV cache."""
    weights = weight_bytes(config)
    room = 0 if weights is None else budget - _beside_cache(config, weights)
    return room if room > 0 else None


def torch_fraction(budget: int, card: int) -> float:
    """The share of a card that torch may allocate, for its process to stay within the budget."""
    return min(max(budget - _CUDA_CONTEXT, budget // 2) / card, 1.0)


def cpu_replica_bytes(config: Config) -> int:
    """The host memory of one replica that runs on a CPU."""
    try:
        cache = max(int(float(config["env"].get("VLLM_CPU_KVCACHE_SPACE", 0)) * GIB), 0)
    except (ValueError, OverflowError):
        cache = 0
    return (weight_bytes(config) or 0) + _ranks(config) * (_CPU_RANK + cache)


def replicas_of(config: Config) -> int:
    """Of a range, the most."""
    replicas = config["parallel"]["replicas"]
    return replicas if isinstance(replicas, int) else int(replicas["max"])


def _beside_cache(config: Config, weights: int) -> int:
    return int(weights / _ranks(config) * _WEIGHT_MARGIN) + _GPU_RANK


def _replicas_per_gpu(config: Config) -> int:
    """More than one where `resources.gpus` is fewer than the ranks of all replicas."""
    gpus, replicas = config["resources"]["gpus"], replicas_of(config)
    return min(replicas, math.ceil(replicas * _ranks(config) / gpus)) if gpus else 1


def _ranks(config: Config) -> int:
    return int(config["parallel"]["tp"] * config["parallel"]["pp"])


def _width(dtype: object) -> int | None:
    return _WIDTHS.get(str(dtype).removeprefix("torch."))


def _count(value: object) -> int | None:
    """`engine.*` is open, so a value may be anything, such as "auto" or -1."""
    return value if isinstance(value, int) and value > 0 else None
