"""Tracks the resources that jobs hold on one node, and those that are still free."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace

from matrixrun.core.gpu_types import node_tags
from matrixrun.core.machine import Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.job import QueuedJob, to_microcores

UNLIMITED = 1 << 80  # The size of a logical GPU, and the bytes allocated to a job that takes a GPU whole.
UNAVAILABLE = -1  # The free bytes of a GPU that cannot take a job, even one that needs 0 bytes.
_VLLM_MEMORY_UTILIZATION = 0.92  # vLLM's default `gpu_memory_utilization`.
_MAX_CONTEXT_BYTES = 3 * 2**30 // 4


@dataclass(slots=True)
class FreeResources:
    """The resources of one node that a further job could get."""

    cores: int  # In millionths of a core.
    memory: int
    whole: list[int]  # For each GPU, the bytes available to a job that takes it whole.
    shared: list[int]  # For each GPU, the bytes available to a job with a budget.

    def fits(self, queued: QueuedJob) -> bool:
        if queued.cores > self.cores or queued.memory > self.memory:
            return False
        free_bytes = self.shared if queued.shares else self.whole
        return not queued.gpus or (
            queued.gpus <= len(free_bytes) and sorted(free_bytes)[-queued.gpus] >= queued.gpu_bytes
        )

    def intersection(self, other: "FreeResources") -> "FreeResources":
        return FreeResources(
            min(self.cores, other.cores),
            min(self.memory, other.memory),
            list(map(min, self.whole, other.whole)),
            list(map(min, self.shared, other.shared)),
        )


def shareable(gpu_size: int, cluster: ClusterSettings) -> int:
    """Return how many bytes the budgets on a card of this size may add up to."""
    return gpu_size - round(gpu_size * cluster.headroom)


def is_filled(gpu_size: float, foreign: float) -> bool:
    """Whether other processes use so many bytes (`foreign`) of a card that no cell can take it whole.

    vLLM creates its CUDA context, and then refuses to start unless its share of the card is still free.
    """
    return gpu_size - foreign - _context_bytes(gpu_size) < gpu_size * _VLLM_MEMORY_UTILIZATION


def _context_bytes(gpu_size: float) -> int:
    """Return an allowance for one CUDA context, which is smaller on a smaller GPU."""
    return min(int(gpu_size / 50), _MAX_CONTEXT_BYTES)


class NodeAllocations:
    """The jobs that run on one node, and the resources that they leave free.

    A GPU is identified by its index in `ids`. A GPU that the node loses keeps its index, and is unavailable.
    """

    def __init__(self, node: Node, cluster: ClusterSettings) -> None:
        self.name = node.name
        self.tags = set(node_tags(node.gpu_types))
        self.ids: list[str] = []
        self.held: dict[QueuedJob, list[int]] = {}  # The GPUs of each running job.
        self._cluster = cluster
        self._node = node
        self._foreign: dict[str, int] = {}  # The bytes that other processes use, by GPU id.
        self._job_counts: list[int] = []
        self._allocated_bytes: list[int] = []
        self.set_node(node)

    def set_node(self, node: Node) -> None:
        """Recompute the free resources for this state of the node, keeping the running jobs."""
        self._node = node
        gpu_sizes = {gpu.id: UNLIMITED if gpu.memory is None else gpu.memory for gpu in node.gpus}
        known = set(self.ids)
        new = [gpu for gpu in gpu_sizes if gpu not in known]
        self.ids += new
        self._job_counts += [0] * len(new)
        self._allocated_bytes += [0] * len(new)
        foreign = [self._foreign.get(gpu, 0) for gpu in self.ids]
        sizes = [(gpu_sizes.get(gpu, UNAVAILABLE), used) for gpu, used in zip(self.ids, foreign, strict=True)]
        limits = [self._budget_limits(gpu_size, used) for gpu_size, used in sizes]
        alone = [limit for limit, _ in limits]
        self._combined_limits = [limit for _, limit in limits]
        whole = [UNAVAILABLE if is_filled(gpu_size, used) else gpu_size for gpu_size, used in sizes]
        self._least_used_first = sorted(range(len(self.ids)), key=foreign.__getitem__)
        self.empty = FreeResources(to_microcores(node.cpus), node.memory, whole, alone)
        self.free = FreeResources(
            self.empty.cores - sum(queued.cores for queued in self.held),
            node.memory - sum(queued.memory for queued in self.held),
            list(whole),
            list(alone),
        )
        self._update_gpus(range(len(self.ids)), 0, 0)

    def set_foreign_memory(self, gpu: str, foreign: int) -> bool:
        """Record the bytes that other processes use on a GPU, and return whether that is a change."""
        if self._foreign.get(gpu, 0) == foreign:
            return False
        self._foreign[gpu] = foreign
        self.set_node(self._node)
        return True

    def choose(self, queued: QueuedJob, free: FreeResources) -> list[int]:
        """Choose the job's GPUs by best fit, which keeps large and idle GPUs for the jobs that need them."""
        if not queued.gpus:
            return []
        free_bytes, needed = free.shared if queued.shares else free.whole, queued.gpu_bytes
        fitting = [gpu for gpu in self._least_used_first if free_bytes[gpu] >= needed]
        if len(fitting) > queued.gpus:
            fitting.sort(key=free_bytes.__getitem__)
            del fitting[queued.gpus :]
        fitting.sort()
        return fitting

    def allocate(self, queued: QueuedJob, gpus: list[int]) -> None:
        self.held[queued] = gpus
        self.free.cores -= queued.cores
        self.free.memory -= queued.memory
        self._update_gpus(gpus, 1, queued.gpu_bytes if queued.shares else UNLIMITED)

    def release(self, queued: QueuedJob) -> None:
        self.free.cores += queued.cores
        self.free.memory += queued.memory
        self._update_gpus(self.held.pop(queued), -1, -queued.gpu_bytes if queued.shares else -UNLIMITED)

    def copy(self) -> "NodeAllocations":
        """Return a copy on which allocations can be tried."""
        other = copy.copy(self)
        other.held = dict(self.held)
        other._job_counts, other._allocated_bytes = list(self._job_counts), list(self._allocated_bytes)
        other.free = replace(self.free, whole=list(self.free.whole), shared=list(self.free.shared))
        return other

    def _budget_limits(self, gpu_size: int, foreign: int) -> tuple[int, int]:
        """Return the limit for a budget that is alone on the card, and for the sum of several budgets."""
        if gpu_size in (UNAVAILABLE, UNLIMITED):
            return gpu_size, UNAVAILABLE
        together = shareable(gpu_size, self._cluster)
        # The GPU driver always holds a little memory, which must not rule out a budget of the whole card.
        if foreign <= gpu_size - together and not is_filled(gpu_size, foreign):
            return gpu_size, together - foreign
        return gpu_size - foreign - _context_bytes(gpu_size), together - foreign

    def _update_gpus(self, gpus: Iterable[int], more_jobs: int, more_bytes: int) -> None:
        """Add to the job count and the allocated bytes of these GPUs, and update their free bytes."""
        job_counts, allocated = self._job_counts, self._allocated_bytes
        whole, shared = self.free.whole, self.free.shared
        for gpu in gpus:
            job_counts[gpu] = count = job_counts[gpu] + more_jobs
            allocated[gpu] = taken = allocated[gpu] + more_bytes
            if count:
                whole[gpu] = UNAVAILABLE
                can_share = taken < UNLIMITED and count < self._cluster.max_per_gpu
                shared[gpu] = self._combined_limits[gpu] - taken if can_share else UNAVAILABLE
            else:
                whole[gpu], shared[gpu] = self.empty.whole[gpu], self.empty.shared[gpu]
