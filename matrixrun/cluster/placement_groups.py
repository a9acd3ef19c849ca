"""Leases GPUs from a Ray cluster as placement groups, which the autoscaler and other Ray jobs can see."""

from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from matrixrun.cluster import actor
from matrixrun.cluster.leases import Bundle, GpusByNode
from matrixrun.cluster.ray_nodes import TYPE_RESOURCE_PREFIX, RayEntry, gpus_by_id, ray_types
from matrixrun.core import gpu_types
from matrixrun.core.machine import Node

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
    """Implements `LeaseRequest`. It is granted once its nodes are among `nodes`, the ones that have joined.

    `options` has the resources and the label selector of each bundle.
    """

    def __init__(
        self,
        resource: str,
        options: Sequence[tuple[dict[str, float], dict[str, str]]],
        nodes: Mapping[str, Node],
    ) -> None:
        bundles, selectors = [bundle for bundle, _ in options], [selector for _, selector in options]
        self._resource, self._nodes = resource, nodes
        self._widths = [int(bundle[resource]) for bundle in bundles]
        self._group = ray.util.placement_group(
            bundles,
            strategy="STRICT_SPREAD" if len(bundles) > 1 else "PACK",
            bundle_label_selector=selectors if any(selectors) else None,
        )
        self._node_ids: list[str] = []  # Where the bundles were when their GPUs' ids were asked for.
        self._id_refs: list[Any] = []

    def poll(self) -> GpusByNode | None:
        state = ray.util.placement_group_table(self._group)
        if state.get("state") != "CREATED":
            return None
        node_ids = [state["bundles_to_node_id"][index] for index in range(len(self._widths))]
        # Ray moves the bundle of a node that has died to another node.
        if node_ids != self._node_ids:
            self._node_ids = node_ids
            self._id_refs = [self._ask_for_ids(index) for index in range(len(node_ids))]
        if ray.wait(self._id_refs, num_returns=len(self._id_refs), timeout=0.01)[1]:
            return None
        try:
            gpu_ids = ray.get(self._id_refs)
        except ray.exceptions.RayError:
            self._node_ids = []
            return None
        by_id = {name.rpartition("-")[2]: node for name, node in self._nodes.items()}
        if any(node_id[:6] not in by_id for node_id in node_ids):
            return None
        nodes = [by_id[node_id[:6]] for node_id in node_ids]
        return {
            node.name: tuple(gpus_by_id(ids, node.gpus)) for node, ids in zip(nodes, gpu_ids, strict=True)
        }

    def release(self) -> None:
        ray.util.remove_placement_group(self._group)

    def _ask_for_ids(self, index: int) -> Any:
        resource, width = self._resource, self._widths[index]
        amount = {"num_gpus": width} if resource == "GPU" else {"resources": {resource: width}}
        strategy = PlacementGroupSchedulingStrategy(self._group, placement_group_bundle_index=index)
        # Without max_calls=0, Ray ends the worker after each task that had a GPU.
        task = ray.remote(num_cpus=0, max_calls=0, scheduling_strategy=strategy, **amount)
        return task(actor.gpu_ids).remote(resource)
