"""The nodes as they are now, kept in step with the packer."""

from collections.abc import Callable

from matrixrun.core.machine import Gpu, Node
from matrixrun.core.units import format_size
from matrixrun.node.messages import GpuUsage
from matrixrun.scheduler.allocations import is_filled
from matrixrun.scheduler.demand import Demand, why_no_room
from matrixrun.scheduler.packer import Packer


class ClusterState:
    """`nodes` have all that their machines have. The packer sees only the GPUs that are leased."""

    def __init__(self, packer: Packer, notice: Callable[[str], None]) -> None:
        self._packer, self._notice = packer, notice
        self.nodes: dict[str, Node] = {}
        self._gpus: dict[str, dict[str, Gpu]] = {}
        self._quarantined_gpus: dict[str, dict[str, str]] = {}

    def join(self, node: Node) -> None:
        self.nodes[node.name] = node
        self._gpus[node.name] = {gpu.id: gpu for gpu in node.gpus}
        self._quarantined_gpus[node.name] = {}
        self._packer.set_node(Node(name=node.name, cpus=node.cpus, memory=node.memory))

    def lease(self, node: Node) -> None:
        if node.name in self.nodes:
            self._gpus[node.name].update({gpu.id: gpu for gpu in node.gpus})
            self._packer.set_node(node)

    def remove_node(self, name: str) -> None:
        for table in (self.nodes, self._gpus, self._quarantined_gpus):
            table.pop(name, None)
        self._packer.drop_node(name)

    def on_gpu_usage(self, node: str, use: GpuUsage) -> None:
        gpu, set_aside = self._gpus[node].get(use.gpu), self._quarantined_gpus[node]
        if gpu is None or gpu.memory is None:
            return
        self._packer.set_foreign_memory(node, gpu.id, use.foreign)
        name = f"GPU {gpu.id} of {node}"
        if is_filled(gpu.memory, use.foreign):
            holders = f" ({use.holders})" if use.holders else ""
            text = (
                f"{format_size(use.foreign)} of {name} are in "
                f"use beyond what this run's cells may take{holders}"
            )
            if gpu.id not in set_aside:
                self._notice(f"{name} is set aside, but for cells whose budget still fits: {text}.")
            set_aside[gpu.id] = text
        elif set_aside.pop(gpu.id, None):
            self._notice(f"{name} is free again.")

    def gpu(self, node: str, id: str) -> Gpu:
        return self._gpus[node][id]

    def taken(self, node: str) -> set[str]:
        return self._packer.busy_gpus(node) | self._quarantined_gpus.get(node, {}).keys()

    def holds(self, demand: Demand, node: str) -> bool:
        return why_no_room(demand, [self.nodes[node]]) is None

    def why_waiting(self, demand: Demand) -> str:
        """Why a cell that waits may not be getting a place."""
        filled = [text for gpus in self._quarantined_gpus.values() for text in gpus.values()]
        return (
            why_no_room(demand, list(self.nodes.values())) or "; ".join(filled[:3]) or "others hold the GPUs"
        )
