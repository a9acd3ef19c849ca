"""The arguments of a vLLM engine, for every driver that starts one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matrixrun.cell import hub
from matrixrun.cell.sizing import gpu_budget, memory
from matrixrun.cell.sizing.gpu_budget import BatchLimits
from matrixrun.cell.workload.rows import POOLING
from matrixrun.core.config import CellConfig
from matrixrun.core.machine import Gpu
from matrixrun.core.units import format_size

# vLLM's own default. It checks its share after making its CUDA context, so a whole card is never free.
_MAX_SHARE = 0.92
# The driver reserves part of every card, so a budget of the whole card cannot all be used.
_MAX_USED = 0.97
_MIN_LIMITS = BatchLimits(max_num_batched_tokens=2048, max_num_seqs=32)


def engine_arguments(config: CellConfig) -> dict[str, Any]:
    """Keyword arguments of `vllm.LLM` for one replica, as JSON. CUDA is left untouched."""
    arguments = {
        "revision": config.model.revision,
        "tensor_parallel_size": config.parallel.tp,
        "pipeline_parallel_size": config.parallel.pp,
        **({"runner": "pooling"} if config.workload.task in POOLING else {}),
        **config.engine,
        **hub.local_paths(config),
    }
    if gpu_budget.rank_budget(config):
        arguments |= memory_limits(config, _card(), hub.stored_weight_bytes(Path(arguments["model"])))
        if "skip_mm_profiling" in arguments.keys() - config.engine.keys() and not _can_skip_profiling():
            print("This vLLM cannot skip profiling its encoder, so it may exceed its budget at its start.")
            del arguments["skip_mm_profiling"]
    return arguments


def memory_limits(config: CellConfig, card: Gpu, stored: int | None) -> dict[str, Any]:
    """The arguments that hold an engine to its budget. `stored` stands in for `model.weights`."""
    engine, total = config.engine, card.memory or 1
    # vLLM refuses to start unless this share is free, so a larger one would fail beside any neighbour.
    booked = (gpu_budget.rank_budget(config) or total) / total
    share = min(booked, engine.get("gpu_memory_utilization") or _MAX_SHARE)
    arguments: dict[str, Any] = {"gpu_memory_utilization": share}
    config = config.with_value("model.weights", config.model.weights or stored)
    if config.model.weights is None:
        return arguments
    budget = round(min(booked, engine.get("gpu_memory_utilization") or _MAX_USED) * total)
    defaults = gpu_budget.batch_limits(config, [card])
    least_cache = memory.kv_cache_bytes(config, rows=1) or 1
    for limits in _falling_limits(config, defaults):
        room = budget - sum(gpu_budget.terms(config, limits).values())
        if room >= least_cache:
            break
    else:
        needed = format_size(budget - room + least_cache)
        print(
            f"The budget of {format_size(budget)} is less than "
            f"the {needed} that this engine is estimated to need."
        )
        return arguments
    if lowered := {name: n for name, n in limits._asdict().items() if n != getattr(defaults, name)}:
        settings = " and ".join(f"{name}={value}" for name, value in lowered.items())
        print(
            "vLLM's default batch limits do not fit the budget "
            f"of {format_size(budget)}, so it gets {settings}."
        )
    # Without a size, vLLM measures free memory twice, and counts what neighbours did in between as its own.
    if not (engine.get("kv_cache_memory_bytes") or engine.get("num_gpu_blocks_override")):
        arguments["kv_cache_memory_bytes"] = room
    if gpu_budget.skips_encoder_profiling(config, limits):
        arguments["skip_mm_profiling"] = True
    return arguments | lowered


def _falling_limits(config: CellConfig, limits: BatchLimits) -> Iterator[BatchLimits]:
    """Yields these limits, and then halves those that the cell does not state, as far as vLLM allows."""
    engine = config.engine
    least_tokens, least_sequences = _MIN_LIMITS
    if engine.get("max_num_seqs"):
        least_sequences = limits.max_num_seqs
    if engine.get("max_num_batched_tokens") or not gpu_budget.chunks_prefill(config):
        least_tokens = limits.max_num_batched_tokens
    while True:
        yield limits
        tokens, sequences = limits
        lower = BatchLimits(
            min(tokens, max(tokens // 2, least_tokens, least_sequences)),
            min(sequences, max(sequences // 2, least_sequences)),
        )
        if lower == limits:
            return
        limits = lower


def _can_skip_profiling() -> bool:
    from vllm.engine.arg_utils import EngineArgs

    return hasattr(EngineArgs, "skip_mm_profiling")


def _card() -> Gpu:
    from vllm.platforms import current_platform

    # This asks NVML. Asking torch would initialise CUDA, after which vLLM cannot fork.
    total, name = current_platform.get_device_total_memory(0), current_platform.get_device_name(0)
    return Gpu(id="0", memory=int(total), name=name)
