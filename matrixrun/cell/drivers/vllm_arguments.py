"""The arguments of a vLLM engine, for every driver that starts one."""

from pathlib import Path
from typing import Any

from matrixrun.cell import hub
from matrixrun.cell.driver import Config
from matrixrun.cell.rows import POOLING
from matrixrun.core import memory
from matrixrun.core.cell import assign


def engine_arguments(config: Config) -> dict[str, Any]:
    """Keyword arguments of `vllm.LLM` for one replica, as JSON. CUDA is left untouched."""
    arguments = {
        "revision": config["model"]["revision"],
        "tensor_parallel_size": config["parallel"]["tp"],
        "pipeline_parallel_size": config["parallel"]["pp"],
        **({"runner": "pooling"} if config["workload"]["task"] in POOLING else {}),
        **config["engine"],
        **hub.places_of(config),
    }
    if memory.rank_budget(config):
        arguments |= memory_limits(config, _card_bytes(), hub.weights_in(Path(arguments["model"])))
    return arguments


def memory_limits(config: Config, card: int, stored: int | None) -> dict[str, Any]:
    """What holds an engine to its budget on a card of this size. `stored` stands in for `model.weights`."""
    engine = config["engine"]
    # vLLM refuses to start unless this share is free, so a larger one would fail beside any neighbour.
    share = min((memory.rank_budget(config) or card) / card, engine.get("gpu_memory_utilization") or 1.0)
    limits = {"gpu_memory_utilization": share}
    # Without a size, vLLM measures free memory twice, and counts what neighbours did in between as its own.
    weighed = assign(config, "model.weights", config["model"]["weights"] or stored)
    room = memory.room_for_cache(weighed, round(share * card))
    if room and not (engine.get("kv_cache_memory_bytes") or engine.get("num_gpu_blocks_override")):
        limits["kv_cache_memory_bytes"] = room
    return limits


def _card_bytes() -> int:
    from vllm.platforms import current_platform

    # This asks NVML. Asking torch would initialise CUDA, after which vLLM cannot fork.
    return int(current_platform.get_device_total_memory(0))
