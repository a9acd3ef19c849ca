"""Tracks the cluster's nodes, leases and quarantined GPUs, and keeps the packer up to date."""

import dataclasses
from collections.abc import Callable

from matrixrun.core.machine import Gpu, Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.core.units import format_size
from matrixrun.node.messages import GpuUsage
from matrixrun.scheduler.allocations import is_filled
from matrixrun.scheduler.demand import Demand
from matrixrun.scheduler.packer import Packer
from matrixrun.scheduler.parts import why_unplaceable


class ClusterState:
    """The current nodes, with all of their GPUs. The packer is given only the leased GPUs that work."""

    def __init__(self, packer: Packer, cluster: ClusterSettings, warn: Callable[[str], None]) -> None:
        self._packer, self._cluster, self._warn = packer, cluster, warn
        self.nodes: dict[str, Node] = {}
        self._gpus: dict[str, dict[str, Gpu]] = {}
        self._quarantined_gpus: dict[str, dict[str, str]] = {}  # The reasons, by node and GPU.
        self._lost_gpus: dict[str, set[str]] = {}  # Lost GPUs are quarantined too, but fit no budget.
        self._leased: dict[str, Node] = {}

    def add_node(self, node: Node) -> None:
        self.nodes[node.name] = node
        self._gpus[node.name] = {gpu.id: gpu for gpu in node.gpus}
        self._quarantined_gpus[node.name] = {}
        self._lost_gpus[node.name] = set()
        self.set_leased_gpus(dataclasses.replace(node, gpus=()))

    def set_leased_gpus(self, node: Node) -> None:
        if node.name in self.nodes:
            self._gpus[node.name].update({gpu.id: gpu for gpu in node.gpus})
            self._leased[node.name] = node
            working = tuple(gpu for gpu in node.gpus if gpu.id not in self._lost_gpus[node.name])
            self._packer.set_node(dataclasses.replace(node, gpus=working))

    def remove_node(self, name: str) -> None:
        for table in (self.nodes, self._gpus, self._quarantined_gpus, self._lost_gpus, self._leased):
            table.pop(name, None)
        self._packer.drop_node(name)

    def on_gpu_usage(self, node: str, usage: GpuUsage) -> None:
        """Quarantine a GPU while it is lost or other processes fill its memory, and release it afterwards."""
        gpu, quarantined = self._gpus[node].get(usage.gpu), self._quarantined_gpus[node]
        if gpu is None:
            return
        if bool(usage.fault) != (gpu.id in self._lost_gpus[node]):
            self._lost_gpus[node] ^= {gpu.id}
            self.set_leased_gpus(self._leased[node])
        if gpu.memory is not None:
            self._packer.set_foreign_memory(node, gpu.id, usage.foreign_bytes)
        name = f"GPU {gpu.id} of {node}"
        if usage.fault:
            quarantined[gpu.id] = f"{name} does not answer ({usage.fault})"
            self._warn(f"{quarantined[gpu.id]}, so it gets no more cells.")
        elif gpu.memory is not None and is_filled(gpu.memory, usage.foreign_bytes):
            holders = f" ({usage.holders})" if usage.holders else ""
            text = (
                f"{format_size(usage.foreign_bytes)} of {name} are in "
                f"use beyond what this run's cells may take{holders}"
            )
            if gpu.id not in quarantined:
                self._warn(f"{name} is set aside, but for cells whose budget still fits: {text}.")
            quarantined[gpu.id] = text
        elif quarantined.pop(gpu.id, None):
            self._warn(f"{name} is free again.")

    def gpu(self, node: str, gpu_id: str) -> Gpu:
        return self._gpus[node][gpu_id]

    def unavailable_gpus(self, node: str) -> set[str]:
        return self._packer.busy_gpus(node) | self._quarantined_gpus.get(node, {}).keys()

    def has_room(self, demand: Demand) -> bool:
        return self._why_no_room(demand) is None

    def why_waiting(self, demand: Demand) -> str:
        """Return the likely reason that a queued cell has not been placed."""
        filled = [text for gpus in self._quarantined_gpus.values() for text in gpus.values()]
        return self._why_no_room(demand) or "; ".join(filled[:3]) or "others hold the GPUs"

    def _why_no_room(self, demand: Demand) -> str | None:
        return why_unplaceable(demand, list(self.nodes.values()), self._cluster)
