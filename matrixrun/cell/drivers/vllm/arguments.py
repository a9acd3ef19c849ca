"""Builds the arguments of a vLLM engine, for every driver that starts one."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matrixrun.cell import hub
from matrixrun.cell.drivers.vllm import releases
from matrixrun.cell.sizing import gpu_budget, memory
from matrixrun.cell.sizing.gpu_budget import BatchLimits
from matrixrun.cell.workload.rows import POOLING
from matrixrun.core.config import CellConfig
from matrixrun.core.machine import Gpu
from matrixrun.core.units import format_size

# This is vLLM's default. vLLM checks free memory after creating its CUDA context, so 1.0 never passes.
_MAX_UTILIZATION = 0.92
# The CUDA driver reserves part of every GPU, so a budget of the whole GPU cannot all be used.
_MAX_USABLE_FRACTION = 0.97
_MIN_LIMITS = BatchLimits(max_num_batched_tokens=2048, max_num_seqs=32)


def engine_arguments(config: CellConfig) -> dict[str, Any]:
    """Return the keyword arguments of `vllm.LLM` for one replica, as JSON, without initialising CUDA."""
    arguments = {
        "revision": config.model.revision,
        "tensor_parallel_size": config.parallel.tp,
        "pipeline_parallel_size": config.parallel.pp,
        **({"data_parallel_size": config.parallel.dp} if config.parallel.dp > 1 else {}),
        **({"runner": "pooling"} if config.workload.task in POOLING else {}),
        **config.engine,
        **hub.vllm_paths(config),
    }
    if gpu_budget.rank_budget(config):
        stored_weights = hub.stored_weight_bytes(Path(hub.local_paths(config)["model"]))
        arguments |= memory_limits(config, _first_gpu(), stored_weights)
    return releases.adapt_engine(arguments, config)


def release_first_port(config: CellConfig) -> None:
    """Let the kernel choose vLLM's ports if the cell has data parallel ranks or several parts.

    The ranks would all take VLLM_PORT at once, and the parts use the ports from there on to find each other.
    """
    if config.parallel.dp > 1 or config.parallel.nodes > 1 or config.roles:
        os.environ.pop("VLLM_PORT", None)


def memory_limits(config: CellConfig, gpu: Gpu, stored_weights: int | None) -> dict[str, Any]:
    """Return the arguments that keep an engine within its budget.

    `stored_weights` is the size of the model's files, which is used if `model.weights` is not set.
    """
    engine, total = config.engine, gpu.memory or 1
    # vLLM refuses to start unless this fraction is free, so a larger one would fail on a shared GPU.
    fraction = (gpu_budget.rank_budget(config) or total) / total
    utilization = min(fraction, engine.get("gpu_memory_utilization") or _MAX_UTILIZATION)
    arguments: dict[str, Any] = {"gpu_memory_utilization": utilization}
    config = config.with_value("model.weights", config.model.weights or stored_weights)
    if config.model.weights is None:
        return arguments
    budget = round(min(fraction, engine.get("gpu_memory_utilization") or _MAX_USABLE_FRACTION) * total)
    defaults = gpu_budget.batch_limits(config, [gpu])
    min_cache = memory.kv_cache_bytes(config, rows=1) or 1
    for limits in _decreasing_limits(config, defaults):
        cache_room = budget - sum(gpu_budget.memory_by_purpose(config, limits).values())
        if cache_room >= min_cache:
            break
    else:
        needed = format_size(budget - cache_room + min_cache)
        print(
            f"The budget of {format_size(budget)} is less than "
            f"the {needed} that this engine is estimated to need."
        )
        return arguments
    lowered = {name: limit for name, limit in limits._asdict().items() if limit != getattr(defaults, name)}
    if lowered:
        settings = " and ".join(f"{name}={value}" for name, value in lowered.items())
        print(
            "vLLM's default batch limits do not fit the budget "
            f"of {format_size(budget)}, so it gets {settings}."
        )
    # Without a size, vLLM measures free memory twice, and counts other cells' allocations as its own.
    if not (engine.get("kv_cache_memory_bytes") or engine.get("num_gpu_blocks_override")):
        arguments["kv_cache_memory_bytes"] = cache_room
    if gpu_budget.skips_encoder_profiling(config, limits):
        arguments["skip_mm_profiling"] = True
    return arguments | lowered


def _decreasing_limits(config: CellConfig, limits: BatchLimits) -> Iterator[BatchLimits]:
    """Yield these limits, and then halve those that the cell does not state, as far as vLLM allows."""
    engine = config.engine
    min_tokens, min_sequences = _MIN_LIMITS
    if engine.get("max_num_seqs"):
        min_sequences = limits.max_num_seqs
    if engine.get("max_num_batched_tokens") or not gpu_budget.chunks_prefill(config):
        min_tokens = limits.max_num_batched_tokens
    while True:
        yield limits
        tokens, sequences = limits
        lower = BatchLimits(
            min(tokens, max(tokens // 2, min_tokens, min_sequences)),
            min(sequences, max(sequences // 2, min_sequences)),
        )
        if lower == limits:
            return
        limits = lower


def _first_gpu() -> Gpu:
    from vllm.platforms import current_platform

    # NVML has no size for a card with unified memory, and a MIG instance is not its card. The node knows.
    sizes = json.loads(os.environ.get("MATRIXRUN_GPU_SIZES", "{}"))
    size = sizes.get(os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0])
    # These calls use NVML. Using torch would initialise CUDA, after which vLLM cannot fork.
    total, name = size or current_platform.get_device_total_memory(0), current_platform.get_device_name(0)
    return Gpu(id="0", memory=int(total), name=name)
