"""Computes the resources and the time that a cell needs, and explains why it does not fit a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from matrixrun.cell.driver import driver_traits, loads_model
from matrixrun.cell.sizing import memory
from matrixrun.cell.sizing.gpu_budget import gpu_budget
from matrixrun.core.config import CellConfig
from matrixrun.core.gates import is_timed
from matrixrun.core.machine import Node
from matrixrun.core.plural import plural
from matrixrun.core.settings import ClusterSettings
from matrixrun.core.units import format_size

_SECONDS_PER_GIB = 4.0


@dataclass(frozen=True, slots=True)
class Demand:
    """The resources that a cell needs on one node."""

    gpus: int
    gpu_memory: int | None  # The budget on each GPU. None takes the GPUs whole.
    cpus: float
    memory: int
    needs: frozenset[str] = frozenset()  # Tags that the node must have, such as a built environment.
    min_card: int = 0  # The minimum size of a GPU that is taken whole.

    @property
    def gpu_bytes(self) -> int:
        """The size of the smallest GPU that the cell fits."""
        return self.min_card if self.gpu_memory is None else self.gpu_memory


def compute_demand(config: CellConfig, nodes: Sequence[Node] = ()) -> Demand:
    """Return the cell's demand on these nodes. Without nodes, assume the largest cards and hosts."""
    resources, is_model = config.resources, loads_model(config)
    gpus, cpus, host_memory = 0, 1, 0
    on_gpus = is_model and (config.device != "cpu" or config.model.needs_gpu)
    if is_model:
        replicas, ranks = config.parallel.max_replicas, memory.ranks_per_replica(config)
        if on_gpus:
            # Each rank keeps a core busy. A scheduler of several ranks is a busy process of its own.
            schedulers = config.parallel.dp if ranks > config.parallel.dp else 0
            gpus, cpus = replicas * ranks, replicas * (ranks + schedulers)
            host_memory = replicas * memory.gpu_replica_host_bytes(config)
        else:
            cpus, host_memory = replicas * ranks, replicas * memory.cpu_replica_bytes(config)
    if resources.gpus is not None:
        gpus = resources.gpus
    if isinstance(resources.gpu_memory, str):  # "auto"
        budget = _auto_budget(config, gpus, nodes) if gpus else None
    else:
        budget = resources.gpu_memory
    min_card = 0
    if needs_whole_gpus(config):
        budget, min_card = None, budget if budget and gpus and not is_model else 0
    if is_model and gpus and budget is None:
        min_card = memory.min_gpu_memory(config, gpus)
    demand = Demand(
        gpus=gpus,
        gpu_memory=budget if gpus else None,
        cpus=cpus if resources.cpus is None else resources.cpus,
        memory=host_memory if resources.memory is None else resources.memory,
        min_card=min_card,
    )
    if not gpus and resources.cpus is None and is_timed(config):
        # Without a GPU, the time depends on the cores, so the cell takes all of a node's.
        cores = (node.cpus for node in nodes if _fits_node(node, demand))
        return replace(demand, cpus=max(cores, default=demand.cpus))
    return _clamp_to_host(config, demand, nodes) if on_gpus else demand


def needs_whole_gpus(config: CellConfig) -> bool:
    """Whether the cell checks its speed, which another cell on the same GPU would distort."""
    return bool(config.workload.checks.get("min_tokens_per_second")) or is_timed(config)


def _auto_budget(config: CellConfig, gpus: int, nodes: Sequence[Node]) -> int | None:
    """Return the estimated budget, or None if no card is large enough.

    The cell then takes whole GPUs, on which the engine sizes its KV cache itself.
    """
    budget = gpu_budget(config, [gpu for node in nodes for gpu in node.gpus[:1]])
    candidates = [node for node in nodes if len(node.gpus) >= gpus]
    return (
        None
        if budget and candidates and all(_smallest_card(node, gpus) < budget for node in candidates)
        else budget
    )


def _clamp_to_host(config: CellConfig, demand: Demand, nodes: Sequence[Node]) -> Demand:
    """Lower the default cores and host memory to those of a node that has the GPUs.

    A GPU cell only runs slower on a small host, so it takes all of that host and is not skipped.
    """
    if any(_fits_node(node, demand) for node in nodes):
        return demand
    resources = config.resources
    for node in sorted(nodes, key=lambda node: (node.cpus, node.memory), reverse=True):
        lowered = replace(
            demand,
            cpus=min(demand.cpus, node.cpus) if resources.cpus is None else demand.cpus,
            memory=min(demand.memory, node.memory) if resources.memory is None else demand.memory,
        )
        if _fits_node(node, lowered):
            return lowered
    return demand


def estimate_seconds(config: CellConfig) -> float:
    """Return the key `estimate`, or else a rough guess that is enough to put large models first."""
    if config.estimate is not None:
        return float(config.estimate)
    traits = driver_traits(config.driver)
    if not loads_model(config):
        return traits.default_estimate
    return float(round(traits.default_estimate + _SECONDS_PER_GIB * (config.model.weights or 0) / memory.GIB))


def why_unfit(
    config: CellConfig, demand: Demand, nodes: Sequence[Node], cluster: ClusterSettings
) -> str | None:
    """Return why the cell can never run on these nodes, with the numbers, or None if it can."""
    if not loads_model(config):
        return why_no_room(demand, nodes)
    reason = _why_indivisible(config) or driver_traits(config.driver).why_refused(config)
    reason = reason or why_no_room(demand, nodes)
    if reason is None and demand.gpu_memory is not None:
        # The budget may fit the card while the weights do not, so the weights are checked separately.
        return why_no_room(
            replace(demand, gpu_memory=None, min_card=memory.min_gpu_memory(config, demand.gpus)), nodes
        )
    return reason


def why_no_room(demand: Demand, nodes: Sequence[Node]) -> str | None:
    """Return why no node can meet this demand even when idle, or None if one can."""
    if any(_fits_node(node, demand) for node in nodes):
        return None
    if not nodes:
        return "there is no node to run on"
    # Each resource is checked only on the nodes that have the earlier ones, so that the limit is real.
    candidates = [node for node in nodes if len(node.gpus) >= demand.gpus]
    if not candidates:
        max_gpus = max(len(node.gpus) for node in nodes)
        gpus = plural(demand.gpus, "GPU") + (" on one node" if len(nodes) > 1 else "")
        return f"needs {gpus}, and {_node_label(nodes, nodes)} has {max_gpus}"
    cards = max(_smallest_card(node, demand.gpus) for node in candidates)
    if cards < demand.gpu_bytes:
        what = "for its weights alone" if demand.gpu_memory is None else "(resources.gpu_memory)"
        where = "its GPU" if demand.gpus == 1 else f"each of {demand.gpus} GPUs"
        need, have = _format_sizes(demand.gpu_bytes, int(cards))
        return f"needs {need} of GPU memory on {where} {what}, and the most on offer is {have}"
    candidates = [node for node in candidates if _smallest_card(node, demand.gpus) >= demand.gpu_bytes]
    cpus = max(node.cpus for node in candidates)
    if cpus < demand.cpus:
        return f"needs {plural(demand.cpus, 'core')}, and {_node_label(candidates, nodes)} has {cpus:g}"
    candidates = [node for node in candidates if node.cpus >= demand.cpus]
    need, have = _format_sizes(demand.memory, max(node.memory for node in candidates))
    return f"needs {need} of host memory, and {_node_label(candidates, nodes)} has {have}"


def _why_indivisible(config: CellConfig) -> str | None:
    model, tp, pp = config.model, config.parallel.tp, config.parallel.pp
    heads, kv_heads, layers = model.heads, model.kv_heads, model.layers
    if driver_traits(config.driver).single_device and config.parallel.world_size * config.parallel.dp > 1:
        return f"the driver {config.driver} runs a model on one device, so it has no tp, pp or dp"
    if heads and heads % tp:
        return f"the model's {heads} attention heads are not divisible by tp={tp}"
    # vLLM splits KV heads between the ranks, or copies them when there are fewer than ranks.
    if kv_heads and kv_heads % tp and tp % kv_heads:
        return f"the model's {kv_heads} KV heads are not divisible by tp={tp}, nor is tp by them"
    if layers and pp > layers:
        return f"pp={pp} is more than the model's {plural(layers, 'layer')}"
    return None


def _fits_node(node: Node, demand: Demand) -> bool:
    if node.cpus < demand.cpus or node.memory < demand.memory or len(node.gpus) < demand.gpus:
        return False
    return not demand.gpu_bytes or _smallest_card(node, demand.gpus) >= demand.gpu_bytes


def _smallest_card(node: Node, gpus: int) -> float:
    """Return the size of the smallest of the node's `gpus` largest cards."""
    cards = sorted(float("inf") if gpu.memory is None else gpu.memory for gpu in node.gpus)
    return cards[-gpus] if gpus else float("inf")


def _node_label(candidates: Sequence[Node], nodes: Sequence[Node]) -> str:
    if len(nodes) == 1:
        return "the node"
    return (
        "the largest node" if len(candidates) == len(nodes) else "the largest node that meets its other needs"
    )


def _format_sizes(need: int, have: int) -> tuple[str, str]:
    """Format two different sizes, in bytes if rounding would make them look equal."""
    if format_size(need) == format_size(have):
        return f"{need:,} bytes", f"{have:,} bytes"
    return format_size(need), format_size(have)
