"""The queue of waiting jobs, indexed so that the first job that fits is found without a full scan."""

import math
from collections.abc import Callable, Iterator, Set
from itertools import chain
from operator import attrgetter

from matrixrun.scheduler.allocations import FreeResources
from matrixrun.scheduler.demand import Demand
from matrixrun.scheduler.job import QueuedJob

# GPU bytes, cores, memory and seconds: what one job needs, or the minimum of each over several jobs.
_Size = tuple[float, float, float, float]
# The number of GPUs, whether they are shared, the required node tags, and the magnitude of the cores.
# Jobs of several parts also have their whole demand in common, so that one stands for the others.
_Shape = tuple[int, bool, frozenset[str], int, Demand | None]

_REMOVED: _Size = (math.inf, math.inf, math.inf, math.inf)
_BY_PRIORITY = attrgetter("priority")
# When jobs that need much of one resource alternate with jobs that need much of another, the minima prune
# nothing. A search for a job to backfill stops after this many steps, or planning would be quadratic.
_MAX_SEARCH_STEPS = 128


class Backlog:
    """The waiting jobs, in buckets of similar jobs. Buckets are sorted by the priority of their first job."""

    def __init__(self) -> None:
        self._unindexed: dict[str, QueuedJob] = {}
        self._positions: dict[str, tuple[_Bucket, int]] = {}
        self._buckets: list[_Bucket] = []

    def __contains__(self, key: str) -> bool:
        return key in self._positions or key in self._unindexed

    def __bool__(self) -> bool:
        return bool(self._buckets or self._unindexed)

    def __iter__(self) -> Iterator[QueuedJob]:
        return chain(self._unindexed.values(), *self._buckets)

    def add(self, queued: QueuedJob) -> None:
        self._unindexed[queued.job.key] = queued

    def remove(self, key: str) -> QueuedJob:
        if key in self._unindexed:
            return self._unindexed.pop(key)
        bucket, index = self._positions.pop(key)
        was_first = index == bucket.first
        queued = bucket.remove(index)
        if not bucket.count:
            self._buckets.remove(bucket)
        elif was_first:
            self._buckets.sort(key=_BY_PRIORITY)
        return queued

    def index_new_jobs(self) -> bool:
        """Move the jobs added since the last call into buckets. Return whether there were any."""
        if not self._unindexed:
            return False
        batches: dict[_Shape, list[QueuedJob]] = {}
        for queued in self._unindexed.values():
            demand = queued.job.demand
            whole_demand = demand if queued.others else None
            shape = (queued.gpus, queued.shares, demand.tags, queued.cores.bit_length(), whole_demand)
            batches.setdefault(shape, []).append(queued)
        self._unindexed = {}
        kept = []
        # A batch is merged only with buckets near its size, so one retry does not re-sort 100,000 jobs.
        for bucket in sorted(self._buckets, key=attrgetter("count")):
            batch = batches.get(bucket.shape)
            if batch and bucket.count <= 2 * len(batch):
                batch.extend(bucket)
            else:
                kept.append(bucket)
        for shape, batch in batches.items():
            batch.sort(key=_BY_PRIORITY)
            bucket = _Bucket(shape, batch)
            kept.append(bucket)
            self._positions.update({queued.job.key: (bucket, index) for index, queued in enumerate(batch)})
        self._buckets = sorted(kept, key=_BY_PRIORITY)
        return True

    def is_first(self, queued: QueuedJob) -> bool:
        return self._buckets[0].priority is queued.priority

    def find(
        self,
        free: FreeResources,
        tags: Set[str],
        fits_cluster: Callable[[QueuedJob], bool],
        seconds: float = math.inf,
        exhaustive: bool = False,
    ) -> QueuedJob | None:
        """Return the job of highest priority that fits a node's free resources and takes at most `seconds`.

        One node cannot tell whether a job of several parts fits, so `fits_cluster` decides that.
        """
        cores, memory, gpu_count = free.cores, free.memory, len(free.whole)
        whole, shared = sorted(free.whole), sorted(free.shared)
        best = None
        for bucket in self._buckets:
            if best and best.priority < bucket.priority:
                break
            if bucket.whole_demand:
                found = bucket.find(math.inf, math.inf, math.inf, seconds, exhaustive)
                if found and (best is None or found.priority < best.priority) and fits_cluster(found):
                    best = found
                continue
            if bucket.gpus > gpu_count:
                continue
            # A job on n GPUs must fit the n-th largest amount of free GPU memory.
            gpu_bytes = (shared if bucket.shares else whole)[-bucket.gpus] if bucket.gpus else math.inf
            if gpu_bytes < bucket.min_gpu_bytes or cores < bucket.min_cores or not bucket.needs <= tags:
                continue
            found = bucket.find(gpu_bytes, cores, memory, seconds, exhaustive)
            if found and (best is None or found.priority < best.priority):
                best = found
        return best


class _Bucket:
    """Jobs of one shape, sorted by priority, with a segment tree of their minimum sizes."""

    def __init__(self, shape: _Shape, jobs: list[QueuedJob]) -> None:
        self.shape = shape
        self.gpus, self.shares, self.needs, _, self.whole_demand = shape
        self.count = len(jobs)
        self.first = 0  # The index of the first job that is still waiting.
        self.priority = jobs[0].priority
        self.min_gpu_bytes = min(map(attrgetter("gpu_bytes"), jobs))
        self.min_cores = min(map(attrgetter("cores"), jobs))
        self._min_memory = min(map(attrgetter("memory"), jobs))
        self._jobs = jobs
        self._is_waiting = bytearray(b"\1") * len(jobs)
        self._leaf_count = 1 << (len(jobs) - 1).bit_length()
        self._tree: list[_Size] = []  # Built on first use. The children of position n are at 2n and 2n + 1.

    def __iter__(self) -> Iterator[QueuedJob]:
        return (queued for queued, is_waiting in zip(self._jobs, self._is_waiting, strict=True) if is_waiting)

    def remove(self, index: int) -> QueuedJob:
        self._is_waiting[index] = 0
        self.count -= 1
        if index == self.first and self.count:
            self.first = self._is_waiting.index(1, index)
            self.priority = self._jobs[self.first].priority
        if tree := self._tree:
            position, size = self._leaf_count + index, _REMOVED
            while position and tree[position] != size:
                tree[position] = size
                size = _elementwise_min(size, tree[position ^ 1])
                position >>= 1
        return self._jobs[index]

    def find(
        self, gpu_bytes: float, cores: float, memory: float, seconds: float, exhaustive: bool
    ) -> QueuedJob | None:
        """Return the first job within these limits, by a depth-first search of the tree."""
        queued = self._jobs[self.first]
        if (
            queued.gpu_bytes <= gpu_bytes
            and queued.cores <= cores
            and queued.memory <= memory
            and queued.estimate <= seconds
        ):
            return queued
        if memory < self._min_memory:
            return None
        tree, leaf_count, position = self._tree or self._build_tree(), self._leaf_count, 1
        for _ in range(2 * leaf_count if exhaustive else _MAX_SEARCH_STEPS):
            min_gpu_bytes, min_cores, min_memory, min_seconds = tree[position]
            if (
                min_gpu_bytes <= gpu_bytes
                and min_cores <= cores
                and min_memory <= memory
                and min_seconds <= seconds
            ):
                if position >= leaf_count:
                    return self._jobs[position - leaf_count]
                position *= 2
                continue
            while position & 1:  # Climb out of right children, then go on to the next sibling.
                position >>= 1
            if not position:
                break
            position += 1
        return None

    def _build_tree(self) -> list[_Size]:
        level: list[_Size] = [
            (queued.gpu_bytes, queued.cores, queued.memory, queued.estimate) if is_waiting else _REMOVED
            for queued, is_waiting in zip(self._jobs, self._is_waiting, strict=True)
        ]
        level += [_REMOVED] * (self._leaf_count - len(level))
        tree = level
        while len(level) > 1:
            level = list(map(_elementwise_min, level[::2], level[1::2]))
            tree = level + tree
        self._tree = [_REMOVED, *tree]
        return self._tree


def _elementwise_min(one: _Size, other: _Size) -> _Size:
    # This is unrolled because it is the planner's innermost loop.
    a, b, c, d = one
    e, f, g, h = other
    return (a if a < e else e, b if b < f else f, c if c < g else g, d if d < h else h)
