"""Computes the resources and the time that a cell needs, and explains why nodes have no room for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from matrixrun.cell.driver import driver_traits, loads_model
from matrixrun.cell.roles import cell_roles
from matrixrun.cell.sizing import memory
from matrixrun.cell.sizing.gpu_budget import gpu_budget
from matrixrun.core import gpu_types
from matrixrun.core.accelerators import accelerator
from matrixrun.core.config import CellConfig
from matrixrun.core.gates import is_timed
from matrixrun.core.machine import Node
from matrixrun.core.parts import MAIN_ROLE
from matrixrun.core.plural import plural
from matrixrun.core.roles import Role
from matrixrun.core.units import format_size

_SECONDS_PER_GIB = 4.0
_ENGINE_START_SHARE = 0.75  # Of a driver's default estimate.


@dataclass(frozen=True, slots=True)
class Demand:
    """The resources that each part of a cell's first role needs on its node, and the other roles' demands."""

    gpus: int
    gpu_memory: int | None  # The budget on each GPU. None takes the GPUs whole.
    cpus: float
    memory: int
    needs: frozenset[str] = frozenset()  # Tags that the node must have, such as a built environment.
    min_card: int = 0  # The minimum size of a GPU that is taken whole.
    gpu_type: str | None = None
    role: str = MAIN_ROLE
    nodes: int = 1  # The role has one part on each of this many nodes.
    other_roles: "tuple[Demand, ...]" = ()

    @staticmethod
    def of_roles(roles: "Sequence[Demand]") -> "Demand":
        return replace(roles[0], other_roles=tuple(roles[1:])) if len(roles) > 1 else roles[0]

    @property
    def roles(self) -> "tuple[Demand, ...]":
        """The demand of each role by itself."""
        return (replace(self, other_roles=()), *self.other_roles) if self.other_roles else (self,)

    @property
    def parts(self) -> "list[Demand]":
        """The demand of each part by itself."""
        if self.part_count == 1:
            return [self]
        return [replace(role, nodes=1) for role in self.roles for _ in range(role.nodes)]

    @property
    def part_count(self) -> int:
        return self.nodes + sum(role.nodes for role in self.other_roles)

    @property
    def total_gpus(self) -> int:
        return self.gpus * self.nodes + sum(role.total_gpus for role in self.other_roles)

    def with_whole_gpus(self) -> "Demand":
        """Return this demand with each budget replaced by whole GPUs that are at least as large."""
        whole = [replace(role, gpu_memory=None, min_card=role.gpu_bytes) for role in self.roles]
        return Demand.of_roles(whole)

    @property
    def tags(self) -> frozenset[str]:
        """All tags that the node must have: those that it gains in a run, and that of its type of GPU."""
        return self.needs | {gpu_types.type_tag(self.gpu_type)} if self.gpu_type else self.needs

    @property
    def gpu_bytes(self) -> int:
        """The size of the smallest GPU that the cell fits."""
        return self.min_card if self.gpu_memory is None else self.gpu_memory


def compute_demand(config: CellConfig, nodes: Sequence[Node] = ()) -> Demand:
    """Return the cell's demand on these nodes. Without nodes, assume the largest cards and hosts."""
    roles = cell_roles(config)
    if len(roles) == 1:
        return _role_demand(roles[0], nodes, 1)
    # The defaults that take all of a host must leave room for the other roles.
    nodes = [replace(node, cpus=node.cpus / len(roles), memory=node.memory // len(roles)) for node in nodes]
    return Demand.of_roles([_role_demand(role, nodes, len(roles)) for role in roles])


def _role_demand(role: Role, nodes: Sequence[Node], role_count: int) -> Demand:
    config = role.config
    resources, is_model, node_count = config.resources, loads_model(config), config.parallel.nodes
    # Roles that load no model share the one core that a cell has by default.
    gpus, cpus, host_memory = 0, 1 if role_count == 1 else 1 / role_count, 0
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
        if node_count > 1:
            cpus, host_memory = cpus / node_count, host_memory // node_count
    if resources.gpus is not None:
        gpus = resources.gpus
    gpus = math.ceil(gpus / node_count)
    if isinstance(resources.gpu_memory, str):  # "auto"
        budget = auto_budget(config, gpus, nodes) if gpus else None
    else:
        budget = resources.gpu_memory
    min_card = 0
    if needs_whole_gpus(config):
        budget, min_card = None, budget if budget and gpus and not is_model else 0
    if is_model and gpus and budget is None:
        min_card = memory.min_gpu_memory(config, gpus * node_count)
    demand = Demand(
        gpus=gpus,
        gpu_memory=budget if gpus else None,
        cpus=cpus if resources.cpus is None else resources.cpus,
        memory=host_memory if resources.memory is None else resources.memory,
        min_card=min_card,
        gpu_type=resources.gpu_type if gpus else None,
        role=role.name,
        nodes=node_count,
    )
    if not gpus and resources.cpus is None and is_timed(config):
        # Without a GPU, the time depends on the cores, so the cell takes all of a node's.
        cores = (node.cpus for node in nodes if fits_node(node, demand))
        return replace(demand, cpus=max(cores, default=demand.cpus))
    return _clamp_to_host(config, demand, nodes) if on_gpus else demand


def needs_whole_gpus(config: CellConfig) -> bool:
    """Whether no budget can be checked on its device, or a neighbour would distort a check of its speed."""
    if not accelerator(config.device).is_monitored:
        return True
    return bool(config.workload.checks.get("min_tokens_per_second")) or is_timed(config)


def auto_budget(config: CellConfig, gpus: int, nodes: Sequence[Node]) -> int | None:
    """Return the estimated budget, or None if no card is large enough.

    The cell then takes whole GPUs, on which the engine sizes its KV cache itself.
    """
    nodes = [node for node in nodes if gpu_types.matches(config.resources.gpu_type, node.gpu_types)]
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
    if any(fits_node(node, demand) for node in nodes):
        return demand
    resources = config.resources
    for node in sorted(nodes, key=lambda node: (node.cpus, node.memory), reverse=True):
        lowered = replace(
            demand,
            cpus=min(demand.cpus, node.cpus) if resources.cpus is None else demand.cpus,
            memory=min(demand.memory, node.memory) if resources.memory is None else demand.memory,
        )
        if fits_node(node, lowered):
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


def estimate_load_seconds(config: CellConfig) -> float:
    """Guess how much of a model cell's duration goes to starting its engine."""
    start = driver_traits(config.driver).default_estimate * _ENGINE_START_SHARE
    return float(round(start + _SECONDS_PER_GIB * (config.model.weights or 0) / memory.GIB))


def why_no_room(demand: Demand, nodes: Sequence[Node]) -> str | None:
    """Return why the nodes cannot meet the demand of one of these roles even when idle, or else None."""
    for role in demand.roles:
        if reason := _why_too_few_nodes(role, nodes) if role.nodes > 1 else _why_no_node(role, nodes):
            return f"its role {role.role} {reason}" if demand.other_roles and nodes else reason
    return None


def _why_too_few_nodes(demand: Demand, nodes: Sequence[Node]) -> str | None:
    if len(nodes) < demand.nodes:
        return f"needs {demand.nodes} nodes (parallel.nodes), and the cluster has {len(nodes)}"
    unfit = [node for node in nodes if not fits_node(node, demand)]
    if (fitting := len(nodes) - len(unfit)) >= demand.nodes:
        return None
    if not fitting:
        return f"spans {demand.nodes} nodes, on each of which it {_why_no_node(demand, nodes)}"
    lacking = _why_no_node(demand, unfit[:1])
    return f"spans {demand.nodes} nodes, and fits only {fitting}: on {unfit[0].name} it {lacking}"


def _why_no_node(demand: Demand, nodes: Sequence[Node]) -> str | None:
    if any(fits_node(node, demand) for node in nodes):
        return None
    if not nodes:
        return "there is no node to run on"
    typed = [node for node in nodes if gpu_types.matches(demand.gpu_type, node.gpu_types)]
    if not typed:
        names = ", ".join(sorted({node.gpu_types[0] for node in nodes if node.gpu_types}))
        offer = f"the types on offer are {names}" if names else "no node has GPUs of one known type"
        return f"needs GPUs of the type {demand.gpu_type} (resources.gpu_type), and {offer}"
    # Each resource is checked only on the nodes that have the earlier ones, so that the limit is real.
    candidates = [node for node in typed if len(node.gpus) >= demand.gpus]
    if not candidates:
        max_gpus = max(len(node.gpus) for node in typed)
        gpus = plural(demand.gpus, "GPU") + (" on one node" if len(nodes) > 1 else "")
        return f"needs {gpus}, and {_node_label(typed, nodes)} has {max_gpus}"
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


def fits_node(node: Node, demand: Demand) -> bool:
    """Whether the idle node can hold the first part."""
    if node.cpus < demand.cpus or node.memory < demand.memory or len(node.gpus) < demand.gpus:
        return False
    if demand.gpu_type and not gpu_types.matches(demand.gpu_type, node.gpu_types):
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
