"""Estimates an engine's GPU memory, term by term. benchmarks/budgets.py measures the accuracy."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matrixrun.cell.driver import driver_traits
from matrixrun.cell.sizing import memory, ranks
from matrixrun.cell.sizing.memory import GIB
from matrixrun.cell.sizing.shape import Shape, model_shape, positive_int
from matrixrun.cell.workload.rows import POOLING
from matrixrun.core.config import CellConfig, ModelConfig
from matrixrun.core.machine import Gpu

_MIB = 2**20
_BUDGET_STEP = GIB // 4
# The CUDA context and loaded kernels, which torch's allocator does not count. Measured: up to 0.73 GiB.
_CUDA_CONTEXT = 768 * _MIB
# What the allocator holds beyond the large tensors: cuBLAS's workspace, input buffers and unused blocks.
_ALLOCATOR = 128 * _MIB
# NCCL's buffers and those of vLLM's own all-reduce, in an engine of several ranks.
_COMMUNICATION = GIB
# The allocator rounds each tensor up. Between ranks, embeddings, norms and encoders are also split unevenly.
_WEIGHT_MARGIN, _SPLIT_WEIGHT_MARGIN = 1.02, 1.1
# Plain torch has no batch limits to estimate its activations from.
_PLAIN_TORCH_ACTIVATIONS = 5 * GIB // 4
# A logit is held in 16 bits, and then in float32 copies for penalties, top-k, top-p and log-probabilities.
_BYTES_PER_LOGIT = 14
# A token that is proposed without a draft model has no probabilities, and is checked in one float32 copy.
_BYTES_PER_LOOKUP_LOGIT = 4
# The CUDA driver's memory for one layer in one captured graph. Measured: about 100 KiB.
_GRAPH_BYTES_PER_LAYER = 128 * 1024
_MAX_GRAPH_TOKENS = 512
# The largest image of any common family, Qwen-VL's, is this many tokens.
_MAX_IMAGE_TOKENS = 16384
# An encoder of a fixed size cuts an image into tiles. SmolVLM makes the most, 16 and a thumbnail.
_MAX_TILES = 17
_LOOKUP_METHODS = ("ngram", "[ngram]", "ngram_gpu", "suffix")


class BatchLimits(NamedTuple):
    """The limits of one vLLM step, named after its arguments."""

    max_num_batched_tokens: int
    max_num_seqs: int


def batch_limits(config: CellConfig, gpus: Sequence[Gpu] = ()) -> BatchLimits:
    """Return the configured limits, or else the highest of vLLM's defaults for these GPUs."""
    engine, memory_model = config.engine, driver_traits(config.driver).memory_model
    is_server = memory_model == "vllm_api_server"
    if memory_model == "vllm_engine":
        # An engine with no usage context, as Ray Data creates it, gets the same defaults on every card.
        tokens, sequences = 2048, 128
    elif gpus and all(map(_has_small_defaults, gpus)):
        tokens, sequences = (2048 if is_server else 8192), 256
    elif is_server and gpus and all(gpu.memory and gpu.memory < 160 * GIB for gpu in gpus):
        tokens, sequences = 8192, 1024
    else:
        tokens, sequences = 16384, 1024
    if engine.get("performance_mode") == "throughput":
        tokens, sequences = 2 * tokens, 2 * sequences
    sequences = positive_int(engine.get("max_num_seqs")) or sequences
    if length := memory.max_length(config):
        tokens = min(tokens if chunks_prefill(config) else max(tokens, length), sequences * length)
    tokens = positive_int(engine.get("max_num_batched_tokens")) or tokens
    return BatchLimits(tokens, min(sequences, tokens))


def chunks_prefill(config: CellConfig) -> bool:
    """Whether a prompt may be longer than a step. vLLM turns this off for most pooling models."""
    configured = config.engine.get("enable_chunked_prefill")
    return not _is_pooling(config) if configured is None else bool(configured)


def gpu_budget(config: CellConfig, gpus: Sequence[Gpu] = ()) -> int | None:
    """Return the value of `gpu_memory=auto` on each GPU, rounded up to a quarter of a GiB."""
    cache, model = memory.kv_cache_bytes(config), config.model
    if cache is None or model.weights is None or (draft_model(config) and not model_shape(model).draft):
        return None
    per_rank = cache + sum(memory_by_purpose(config, batch_limits(config, gpus)).values())
    return math.ceil(per_rank * _replicas_per_gpu(config) / _BUDGET_STEP) * _BUDGET_STEP


def unknowns(config: CellConfig) -> list[str]:
    """Return what is missing when `gpu_budget` returns None."""
    model, engine = config.model, config.engine
    shape = model_shape(model)
    missing = [] if model.weights is not None else ["model.weights"]
    if not positive_int(engine.get("kv_cache_memory_bytes")):
        if shape.recurrent:
            return [*missing, "the state of its recurrent layers (engine.kv_cache_memory_bytes)"]
        missing += [] if model.heads or model.kv_heads else ["model.heads"]
        missing += [f"model.{name}" for name in ("layers", "head_dim") if not getattr(model, name)]
        missing += [] if memory.max_length(config) else ["engine.max_model_len"]
    if draft_model(config) and not shape.draft:
        missing.append(f"the size of the draft model {draft_model(config)}")
    return missing


def draft_model(config: CellConfig) -> str | None:
    """Return the id or folder of the model that proposes tokens, if the cell has one."""
    speculative = _speculative_config(config)
    name = speculative.get("model")
    return name if isinstance(name, str) and name not in _LOOKUP_METHODS else None


def memory_by_purpose(config: CellConfig, limits: BatchLimits) -> dict[str, int]:
    """Return the bytes that one rank needs apart from its KV cache, by purpose."""
    shape = model_shape(config.model)
    weights = memory.replica_weights(config) / memory.ranks_per_replica(config)
    if memory.is_plain_torch(config):
        return {
            "weights": int(weights * _SPLIT_WEIGHT_MARGIN),
            "context": _CUDA_CONTEXT,
            "activations": _PLAIN_TORCH_ACTIVATIONS,
        }
    multi_rank = memory.ranks_per_replica(config) > 1
    activations = _activations(config, shape, limits.max_num_batched_tokens)
    return {
        "weights": int(weights * (_SPLIT_WEIGHT_MARGIN if multi_rank else _WEIGHT_MARGIN)),
        "context": _CUDA_CONTEXT + (_COMMUNICATION if multi_rank else 0),
        "allocator": _ALLOCATOR,
        "activations": activations,
        "logits": _logits(config, shape, limits),
        "graphs": _graphs(config, shape, limits),
        "compiler": _compiler(config, shape),
        "encoders": _encoders(config, shape, limits),
        "draft": _draft(config, shape, limits),
        "lora": _lora(config, shape),
    }


def skips_encoder_profiling(config: CellConfig, limits: BatchLimits) -> bool:
    """Whether the budget counts only the workload's images, and not those that vLLM profiles at start."""
    shape = model_shape(config.model)
    return bool(shape.encoders) and _encoded_tokens(config, shape, limits) < _profiled_tokens(config, limits)


def rank_budget(config: CellConfig) -> int | None:
    """Return the bytes that one rank may use of its GPU. `auto` must have been resolved by now."""
    budget = config.resources.gpu_memory
    return int(budget) // _replicas_per_gpu(config) if budget and config.device != "cpu" else None


def torch_fraction(budget: int, total_memory: int) -> float:
    """Return the fraction of a GPU that torch may allocate for its process to stay within the budget."""
    return min(max(budget - _CUDA_CONTEXT, budget // 2) / total_memory, 1.0)


def _activations(config: CellConfig, shape: Shape, tokens: int) -> int:
    """Estimate one step's activations. They peak in a feed-forward block: gate, up and their product."""
    tp = config.parallel.tp
    values = 3 * shape.intermediate / tp + 6 * shape.hidden
    if shape.experts:
        slices = 1 if config.engine.get("enable_expert_parallel") else ranks.expert_ranks(config)
        routed = shape.active_experts * (3 * shape.expert_intermediate / slices + 2 * shape.hidden)
        # The experts are given the tokens of all data parallel ranks at once.
        values = max(values, config.parallel.dp * routed + 6 * shape.hidden)
    total = tokens * values
    if shape.latent:
        # Latent attention expands up to 64k cached tokens into keys and values at once.
        model = config.model
        total += 65536 * 2 * (model.heads or 0) * (model.head_dim or 0) / tp
    return int(total * memory.activation_bytes(config))


def _logits(config: CellConfig, shape: Shape, limits: BatchLimits) -> int:
    if _is_pooling(config):
        return 0
    speculative = _speculative_config(config)
    uses_lookup = (speculative.get("method") or speculative.get("model")) in _LOOKUP_METHODS
    proposed = min(limits.max_num_seqs * _speculative_tokens(config), limits.max_num_batched_tokens)
    per_proposed = _BYTES_PER_LOOKUP_LOGIT if uses_lookup else _BYTES_PER_LOGIT
    return shape.vocabulary * (limits.max_num_seqs * _BYTES_PER_LOGIT + proposed * per_proposed)


def _compiler(config: CellConfig, shape: Shape) -> int:
    """Estimate Inductor's autotuning. Its largest random input is a copy of the embedding table."""
    if config.engine.get("enforce_eager"):
        return 0
    return int(shape.vocabulary * shape.hidden * memory.activation_bytes(config) / config.parallel.tp)


def _graphs(config: CellConfig, shape: Shape, limits: BatchLimits) -> int:
    """Estimate the captured CUDA graphs and their memory pool."""
    engine = config.engine
    compilation = _as_mapping(engine.get("compilation_config"))
    if engine.get("enforce_eager") or compilation.get("cudagraph_mode") in ("NONE", "none", 0):
        return 0
    sizes = compilation.get("cudagraph_capture_sizes") or engine.get("cudagraph_capture_sizes")
    if isinstance(sizes, list):
        count, largest = len(sizes), max(positive_int(size) or 1 for size in sizes)
    else:
        configured = compilation.get("max_cudagraph_capture_size") or engine.get("max_cudagraph_capture_size")
        default = min(2 * limits.max_num_seqs * (1 + _speculative_tokens(config)), _MAX_GRAPH_TOKENS)
        largest = min(positive_int(configured) or default, limits.max_num_batched_tokens)
        # vLLM captures 1, 2 and 4 tokens, every 8th size up to 256, and every 16th from there.
        count = 3 + min(largest, 256) // 8 + max(largest - 256, 0) // 16
    layers = (config.model.layers or 0) / config.parallel.pp
    layers += (ModelConfig(shape.draft).layers or 0) if shape.draft else 0
    # Each size is captured whole and piecewise, and with LoRA both with and without adapters.
    graphs = 2 * count * (2 if engine.get("enable_lora") else 1)
    return int(graphs * layers * _GRAPH_BYTES_PER_LAYER) + 2 * _activations(config, shape, largest)


def _profiled_tokens(config: CellConfig, limits: BatchLimits) -> int:
    """Return the image tokens that vLLM may encode at start: a full step, or one larger image."""
    largest = min(memory.max_length(config) or _MAX_IMAGE_TOKENS, _MAX_IMAGE_TOKENS)
    return max(limits.max_num_batched_tokens, largest)


def _encoded_tokens(config: CellConfig, shape: Shape, limits: BatchLimits) -> int:
    """Return the maximum image tokens in one step. A workload of few rows cannot fill a step."""
    workload, profiled = config.workload, _profiled_tokens(config, limits)
    if not workload.rows or workload.phases or config.engine.get("skip_mm_profiling") is False:
        return profiled
    per_row = memory.max_length(config) or profiled
    if "generator" in _as_mapping(workload.data):
        # A generated row has at most one image.
        per_row = min(
            per_row, max(encoder.get("tile", 0) * _MAX_TILES or per_row for encoder in shape.encoders)
        )
    return int(min(profiled, workload.rows * per_row))


def _encoders(config: CellConfig, shape: Shape, limits: BatchLimits) -> int:
    if not shape.encoders or config.engine.get("language_model_only"):
        return 0
    tokens = _encoded_tokens(config, shape, limits)
    values = max(
        encoder["merge"] * (2 * encoder["intermediate"] + 5 * encoder["hidden"] + 2 * encoder["patch"])
        for encoder in shape.encoders
    )
    return tokens * (values + 2 * shape.hidden) * memory.activation_bytes(config)


def _draft(config: CellConfig, shape: Shape, limits: BatchLimits) -> int:
    """Estimate the draft model or the extra layer of speculative decoding."""
    if shape.draft:
        model = ModelConfig(shape.draft)
        weights, draft = memory.loaded_weights(config, model) * _WEIGHT_MARGIN, model_shape(model)
        draft_tp = (
            positive_int(_speculative_config(config).get("draft_tensor_parallel_size")) or config.parallel.tp
        )
        return int(weights / draft_tp) + _activations(config, draft, limits.max_num_batched_tokens)
    if "mtp" in str(_speculative_config(config).get("method")):
        # Multi-token prediction loads one more layer of the model, with an embedding and a head of its own.
        layer = memory.loaded_weights(config, config.model) / (config.model.layers or 1)
        embeddings = 2 * shape.vocabulary * shape.hidden * memory.activation_bytes(config)
        return int((layer + embeddings) / config.parallel.tp)
    return 0


def _lora(config: CellConfig, shape: Shape) -> int:
    """Estimate the LoRA slots. vLLM allocates both matrices, at the highest rank, for each linear layer."""
    engine, model = config.engine, config.model
    if not engine.get("enable_lora"):
        return 0
    slots, rank = positive_int(engine.get("max_loras")) or 1, positive_int(engine.get("max_lora_rank")) or 16
    heads, kv_heads = model.heads or 0, model.kv_heads or model.heads or 0
    attention = 4 * shape.hidden + 2 * (heads + kv_heads) * (model.head_dim or 0)
    feed_forward = 3 * (shape.hidden + shape.intermediate)
    feed_forward += 3 * shape.experts * (shape.hidden + shape.expert_intermediate)
    layers = math.ceil((model.layers or 0) / config.parallel.pp)
    values = layers * (attention + feed_forward) + 2 * (shape.vocabulary + shape.hidden)
    return int(slots * rank * values * memory.activation_bytes(config))


def _has_small_defaults(gpu: Gpu) -> bool:
    """Whether vLLM uses its lower default batch limits on this GPU."""
    return (gpu.memory is not None and gpu.memory < 70 * GIB) or "a100" in (gpu.name or "").lower()


def _is_pooling(config: CellConfig) -> bool:
    return config.workload.task in POOLING


def _speculative_config(config: CellConfig) -> Mapping[str, Any]:
    return _as_mapping(config.engine.get("speculative_config"))


def _speculative_tokens(config: CellConfig) -> int:
    return positive_int(_speculative_config(config).get("num_speculative_tokens")) or 0


def _as_mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _replicas_per_gpu(config: CellConfig) -> int:
    """Return how many replicas share a GPU, as they do if `resources.gpus` is below the total ranks."""
    gpus, replicas = config.resources.gpus, config.parallel.max_replicas
    return min(replicas, math.ceil(replicas * memory.ranks_per_replica(config) / gpus)) if gpus else 1
