"""Counts an engine's ranks, and how many of them share its experts and its KV cache."""

from matrixrun.cell.sizing.shape import positive_int
from matrixrun.core.config import CellConfig


def prefill_context_size(config: CellConfig) -> int:
    """Return the ranks that split a prompt. Each has a device of its own."""
    return positive_int(config.engine.get("prefill_context_parallel_size")) or 1


def decode_context_size(config: CellConfig) -> int:
    """Return the ranks that split a sequence's KV cache. They are ranks that the engine already has."""
    return positive_int(config.engine.get("decode_context_parallel_size")) or 1


def weight_copies(config: CellConfig) -> int:
    """Return how many copies of the weights one replica holds, apart from those of the experts."""
    return prefill_context_size(config) * config.parallel.dp


def expert_ranks(config: CellConfig) -> int:
    """Return the ranks that share one layer's experts.

    With expert parallelism each has some experts whole. Without it, each has a slice of every expert.
    """
    return config.parallel.tp * weight_copies(config)


def depend_on_model(config: CellConfig) -> bool:
    """Whether the layout's memory or validity depends on the model's experts or its kind of attention."""
    is_expert_parallel = bool(config.engine.get("enable_expert_parallel"))
    return is_expert_parallel or weight_copies(config) > 1 or decode_context_size(config) > 1
