"""What a cell takes, for how long, and why it may never fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from matrixrun.cell.driver import driver_traits
from matrixrun.cell.sizing import memory
from matrixrun.cell.sizing.gpu_budget import gpu_budget
from matrixrun.core.config import CellConfig
from matrixrun.core.machine import Node
from matrixrun.core.plural import plural
from matrixrun.core.settings import ClusterSettings
from matrixrun.core.units import format_size

_SECONDS_PER_GIB = 4.0


@dataclass(frozen=True, slots=True)
class Demand:
    """`gpu_memory` is a budget on each GPU; None takes them whole, on cards of at least `min_card` bytes.

    `needs` are tags that a node must provide first, such as a built environment.
    """

    gpus: int
    gpu_memory: int | None
    cpus: float
    memory: int
    needs: frozenset[str] = frozenset()
    min_card: int = 0

    @property
    def gpu_bytes(self) -> int:
        """The smallest card that holds it."""
        return self.min_card if self.gpu_memory is None else self.gpu_memory


def compute_demand(config: CellConfig, nodes: Sequence[Node] = ()) -> Demand:
    """`nodes` are where the cell may run. Without them, it is sized for the largest cards and hosts."""
    resources, is_model = config.resources, driver_traits(config.driver).needs_model
    gpus, cpus, host = 0, 1, 0
    on_gpus = is_model and (config.device != "cpu" or config.model.needs_gpu)
    if is_model:
        replicas, ranks = config.parallel.max_replicas, memory.ranks_per_replica(config)
        if on_gpus:
            # Each rank keeps a core busy. With several ranks, the scheduler is a busy process of its own.
            gpus, cpus = replicas * ranks, replicas * (ranks + (ranks > 1))
            host = replicas * memory.gpu_replica_host_bytes(config)
        else:
            cpus, host = replicas * ranks, replicas * memory.cpu_replica_bytes(config)
    if resources.gpus is not None:
        gpus = resources.gpus
    if isinstance(resources.gpu_memory, str):  # "auto"
        budget = _auto_budget(config, gpus, nodes) if gpus else None
    else:
        budget = resources.gpu_memory
    if is_model and needs_whole_gpus(config):
        budget = None
    demand = Demand(
        gpus=gpus,
        gpu_memory=budget if gpus else None,
        cpus=cpus if resources.cpus is None else resources.cpus,
        memory=host if resources.memory is None else resources.memory,
        min_card=memory.min_gpu_memory(config, gpus) if is_model and gpus and budget is None else 0,
    )
    return _within_host(config, demand, nodes) if on_gpus else demand


def needs_whole_gpus(config: CellConfig) -> bool:
    """Whether the cell checks its throughput, which beside a neighbour would measure the schedule."""
    return bool(config.workload.checks.get("min_tokens_per_second"))


def _auto_budget(config: CellConfig, gpus: int, nodes: Sequence[Node]) -> int | None:
    """An estimate that no card holds gives way to whole GPUs, on which the engine sizes its own cache."""
    budget = gpu_budget(config, [gpu for node in nodes for gpu in node.gpus[:1]])
    able = [node for node in nodes if len(node.gpus) >= gpus]
    return None if budget and able and all(_card(node, gpus) < budget for node in able) else budget


def _within_host(config: CellConfig, demand: Demand, nodes: Sequence[Node]) -> Demand:
    """Lowers the cores and host memory that were not stated to what a node with the GPUs has.

    A GPU cell only runs slower on a small host, so it takes all of that host and is not skipped.
    """
    if any(_holds(node, demand) for node in nodes):
        return demand
    resources = config.resources
    for node in sorted(nodes, key=lambda node: (node.cpus, node.memory), reverse=True):
        lowered = replace(
            demand,
            cpus=min(demand.cpus, node.cpus) if resources.cpus is None else demand.cpus,
            memory=min(demand.memory, node.memory) if resources.memory is None else demand.memory,
        )
        if _holds(node, lowered):
            return lowered
    return demand


def estimate_seconds(config: CellConfig) -> float:
    """Seconds. Without `estimate` it is a rough guess, which serves to put large models first."""
    if config.estimate is not None:
        return float(config.estimate)
    traits = driver_traits(config.driver)
    if not traits.needs_model:
        return traits.default_estimate
    return float(round(traits.default_estimate + _SECONDS_PER_GIB * (config.model.weights or 0) / memory.GIB))


def why_unfit(
    config: CellConfig, demand: Demand, nodes: Sequence[Node], cluster: ClusterSettings
) -> str | None:
    """Why the cell can never run on these nodes, with the numbers, or None if it can."""
    if not driver_traits(config.driver).needs_model:
        return why_no_room(demand, nodes)
    reason = _why_indivisible(config) or why_no_room(demand, nodes)
    if reason is None and demand.gpu_memory is not None:
        # A budget that fits the card does not make weights fit that are larger than both.
        return why_no_room(
            replace(demand, gpu_memory=None, min_card=memory.min_gpu_memory(config, demand.gpus)), nodes
        )
    return reason


def why_no_room(demand: Demand, nodes: Sequence[Node]) -> str | None:
    if any(_holds(node, demand) for node in nodes):
        return None
    if not nodes:
        return "there is no node to run on"
    # Each need is held against the nodes that meet those before it, so the numbers name a real obstacle.
    able = [node for node in nodes if len(node.gpus) >= demand.gpus]
    if not able:
        most = max(len(node.gpus) for node in nodes)
        one_node = " on one node" if len(nodes) > 1 else ""
        return f"needs {plural(demand.gpus, 'GPU')}{one_node}, and {_largest(nodes, nodes)} has {most}"
    cards = max(_card(node, demand.gpus) for node in able)
    if cards < demand.gpu_bytes:
        what = "for its weights alone" if demand.gpu_memory is None else "(resources.gpu_memory)"
        where = "its GPU" if demand.gpus == 1 else f"each of {demand.gpus} GPUs"
        need, have = _sizes(demand.gpu_bytes, int(cards))
        return f"needs {need} of GPU memory on {where} {what}, and the most on offer is {have}"
    able = [node for node in able if _card(node, demand.gpus) >= demand.gpu_bytes]
    cpus = max(node.cpus for node in able)
    if cpus < demand.cpus:
        return f"needs {plural(demand.cpus, 'core')}, and {_largest(able, nodes)} has {cpus:g}"
    able = [node for node in able if node.cpus >= demand.cpus]
    need, have = _sizes(demand.memory, max(node.memory for node in able))
    return f"needs {need} of host memory, and {_largest(able, nodes)} has {have}"


def _why_indivisible(config: CellConfig) -> str | None:
    model, tp, pp = config.model, config.parallel.tp, config.parallel.pp
    heads, kv_heads, layers = model.heads, model.kv_heads, model.layers
    if driver_traits(config.driver).single_device and config.parallel.world_size > 1:
        return f"the driver {config.driver} runs a model on one device, so it has no tp or pp"
    if heads and heads % tp:
        return f"the model's {heads} attention heads are not divisible by tp={tp}"
    # vLLM splits KV heads between the ranks, or copies them when there are fewer than ranks.
    if kv_heads and kv_heads % tp and tp % kv_heads:
        return f"the model's {kv_heads} KV heads are not divisible by tp={tp}, nor is tp by them"
    if layers and pp > layers:
        return f"pp={pp} is more than the model's {plural(layers, 'layer')}"
    return None


def _holds(node: Node, demand: Demand) -> bool:
    if node.cpus < demand.cpus or node.memory < demand.memory or len(node.gpus) < demand.gpus:
        return False
    return not demand.gpu_bytes or _card(node, demand.gpus) >= demand.gpu_bytes


def _card(node: Node, gpus: int) -> float:
    """The smallest of the node's `gpus` largest cards."""
    cards = sorted(float("inf") if gpu.memory is None else gpu.memory for gpu in node.gpus)
    return cards[-gpus] if gpus else float("inf")


def _largest(able: Sequence[Node], nodes: Sequence[Node]) -> str:
    if len(nodes) == 1:
        return "the node"
    return "the largest node" if len(able) == len(nodes) else "the largest node that meets its other needs"


def _sizes(need: int, have: int) -> tuple[str, str]:
    """Never two equal texts for sizes that differ."""
    return (
        (format_size(need), format_size(have))
        if format_size(need) != format_size(have)
        else (f"{need:,} bytes", f"{have:,} bytes")
    )
