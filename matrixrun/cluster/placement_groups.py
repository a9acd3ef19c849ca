"""Leases GPUs from a Ray cluster as placement groups, which the autoscaler and other Ray jobs can see."""

from collections.abc import Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from matrixrun.cluster import actor
from matrixrun.cluster.leases import Bundle
from matrixrun.cluster.ray_nodes import TYPE_RESOURCE_PREFIX, RayEntry, gpus_by_id, ray_types
from matrixrun.core import gpu_types
from matrixrun.core.machine import Gpu, Node

# A node has one unit of its type, and Ray's own `accelerator_type` option takes this much of it.
_TYPE_SHARE = 0.001
_NODE_ID_LABEL = "ray.io/node-id"


def bundle_options(
    bundle: Bundle, resource: str, entries: Mapping[str, RayEntry], nodes: Mapping[str, Node | None]
) -> tuple[dict[str, float], dict[str, str]]:
    """Return the resources and the label selector that keep a bundle on the nodes that suit it.

    `entries` has every live node. `nodes` has those that are known, with None for one that gets no cells.
    The selector lists the nodes to avoid, so that a node that the autoscaler adds still meets it.
    """
    wide_enough = {
        name: entry for name, entry in entries.items() if entry["Resources"].get(resource, 0) >= bundle.width
    }
    suitable, avoided = list[RayEntry](), list[RayEntry]()
    for name in wide_enough.keys() & nodes.keys():
        node = nodes[name]
        is_suitable = node and len(node.gpus) >= bundle.width and name not in bundle.unfit_nodes
        (suitable if is_suitable else avoided).append(entries[name])
    resources: dict[str, float] = {resource: bundle.width}
    if ray_type := _ray_type(bundle, suitable, avoided):
        resources[TYPE_RESOURCE_PREFIX + ray_type] = _TYPE_SHARE
    # Older Ray has no such label, and there only the type steers a lease.
    ids = sorted(entry["NodeID"] for entry in avoided if _NODE_ID_LABEL in entry.get("Labels", ()))
    return resources, {_NODE_ID_LABEL: f"!in({','.join(ids)})"} if ids else {}


def _ray_type(bundle: Bundle, suitable: list[RayEntry], avoided: list[RayEntry]) -> str | None:
    """Return the accelerator type to ask Ray for, which tells the autoscaler what kind of node to add."""
    if not suitable:
        return bundle.gpu_type
    if not (bundle.gpu_type or avoided):
        return None
    common = set.intersection(*(set(ray_types(entry)) for entry in suitable))
    return max(sorted(common), key=lambda name: gpu_types.matches(bundle.gpu_type, (name,)), default=None)


class PlacementGroupLease:
    """Implements `LeaseRequest`. It is granted once its node is among `nodes`, the ones that have joined."""

    def __init__(
        self, resource: str, bundle: dict[str, float], selector: dict[str, str], nodes: Mapping[str, Node]
    ) -> None:
        self._resource, self._width, self._nodes = resource, int(bundle[resource]), nodes
        self._group = ray.util.placement_group(
            [bundle], bundle_label_selector=[selector] if selector else None
        )
        self._ids_ref: Any = None

    def poll(self) -> tuple[str, tuple[Gpu, ...]] | None:
        state = ray.util.placement_group_table(self._group)
        if state.get("state") != "CREATED":
            return None
        if self._ids_ref is None:
            self._ids_ref = self._ask_for_ids()
        if not ray.wait([self._ids_ref], timeout=0.01)[0]:
            return None
        try:
            ids = ray.get(self._ids_ref)
        except ray.exceptions.RayError:
            self._ids_ref = None
            return None
        suffix = f"-{state['bundles_to_node_id'][0][:6]}"
        if not (node := next((node for name, node in self._nodes.items() if name.endswith(suffix)), None)):
            return None
        return node.name, tuple(gpus_by_id(ids, node.gpus))

    def release(self) -> None:
        ray.util.remove_placement_group(self._group)

    def _ask_for_ids(self) -> Any:
        resource, width = self._resource, self._width
        amount = {"num_gpus": width} if resource == "GPU" else {"resources": {resource: width}}
        strategy = PlacementGroupSchedulingStrategy(self._group)
        # Without max_calls=0, Ray ends the worker after each task that had a GPU.
        task = ray.remote(num_cpus=0, max_calls=0, scheduling_strategy=strategy, **amount)
        return task(actor.gpu_ids).remote(resource)
