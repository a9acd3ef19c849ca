"""Turns Ray's entry for a node, and its actor's description of the hardware, into a `Node`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from matrixrun.cluster.local_machine import common_name, with_memory
from matrixrun.core.accelerators import ACCELERATORS, accelerator
from matrixrun.core.machine import Gpu, Node
from matrixrun.core.settings import Device, Settings

TYPE_RESOURCE_PREFIX = "accelerator_type:"

RayEntry = Mapping[str, Any]  # An item of `ray.nodes()`.
# For each device, the ids in its visibility variable, and the real GPUs, or None if the node has none.
Description = Mapping[Device, tuple[list[str] | None, list[Gpu] | None]]


class RayNode(NamedTuple):
    """What is known about one node of a Ray cluster."""

    name: str
    entry: RayEntry
    description: Description

    def gpu_count(self, device: Device) -> int:
        """Return how many GPUs of this device Ray has on the node."""
        resource = accelerator(device).ray_resource
        # Three vendors share the resource GPU, so only the hardware tells whose it is.
        sharing = [other for other, known in ACCELERATORS.items() if known.ray_resource == resource]
        found = [other for other in sharing if self.description[other][1] is not None]
        return 0 if found and device not in found else int(self.entry["Resources"].get(resource, 0))

    def to_node(self, settings: Settings, device: Device) -> Node:
        """Return the node with its GPUs of this device, and with the `cluster.*` settings applied."""
        resources, cluster = self.entry["Resources"], settings.cluster
        visible_ids, real_gpus = self.description[device]
        count = 0 if settings.device == "cpu" and cluster.gpus is None else self.gpu_count(device)
        gpus = gpus_by_id((visible_ids or [str(number) for number in range(count)])[:count], real_gpus or ())
        if cluster.gpu_memory:
            gpus = [with_memory(gpu, cluster.gpu_memory, to_run=True) for gpu in gpus]
        # Ray names a node's type after its first card, which says nothing about a node of mixed cards.
        is_uniform = len({gpu.name for gpu in gpus}) == 1
        return Node(
            name=self.name,
            cpus=cluster.cpus or resources["CPU"],
            memory=cluster.memory
            or int(resources.get("memory", 0) + resources.get("object_store_memory", 0)),
            gpus=tuple(gpus),
            device=device,
            gpu_types=(*ray_types(self.entry), *common_name(gpus)) if is_uniform else (),
        )


def cluster_device(settings: Settings, nodes: Iterable[RayNode]) -> Device:
    """Return the device whose GPUs the run uses: the one that is set, or else the first that a node has."""
    if settings.device:
        return "cuda" if settings.device == "cpu" else settings.device
    present = {device for node in nodes for device in ACCELERATORS if node.gpu_count(device)}
    return next((device for device in ACCELERATORS if device in present), "cuda")


def ray_types(entry: RayEntry) -> list[str]:
    """Return the accelerator types that Ray has detected on the node, or was told of."""
    names = (name for name in entry["Resources"] if name.startswith(TYPE_RESOURCE_PREFIX))
    # A placement group adds resources that are named after those which it holds.
    return sorted(name.removeprefix(TYPE_RESOURCE_PREFIX) for name in names if "_group_" not in name)


def gpus_by_id(ids: Sequence[str], known: Sequence[Gpu]) -> list[Gpu]:
    """Look up each id. An unknown one is a logical GPU, with no hardware behind it."""
    by_id = {gpu.id: gpu for gpu in known}
    return [by_id.get(id) or Gpu(id=id) for id in ids]
