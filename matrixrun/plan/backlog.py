"""The waiting jobs, kept so that the first one that fits is found without looking at them all."""

import math
from collections.abc import Iterator, Set
from itertools import chain
from operator import attrgetter

from matrixrun.plan.job import Claim
from matrixrun.plan.ledger import Room

# GPU bytes, cores, memory and seconds: what a job needs, or the most that it may.
_Size = tuple[float, float, float, float]
_Shape = tuple[int, bool, frozenset[str], int]

_GONE: _Size = (math.inf, math.inf, math.inf, math.inf)
_BY_PRIORITY = attrgetter("priority")
# Where jobs that need much of one thing alternate with jobs that need much of another, the minima rule
# nothing out. A search for a gap's filler then gives up, or planning would be quadratic.
_MOST_STEPS = 128


class Backlog:
    def __init__(self) -> None:
        self._new: dict[str, Claim] = {}
        self._places: dict[str, tuple[_Shelf, int]] = {}
        self._shelves: list[_Shelf] = []

    def __contains__(self, key: str) -> bool:
        return key in self._places or key in self._new

    def __bool__(self) -> bool:
        return bool(self._shelves or self._new)

    def __iter__(self) -> Iterator[Claim]:
        return chain(self._new.values(), *self._shelves)

    def add(self, claim: Claim) -> None:
        self._new[claim.job.key] = claim

    def remove(self, key: str) -> Claim:
        if key in self._new:
            return self._new.pop(key)
        shelf, index = self._places.pop(key)
        was_first = index == shelf.first
        claim = shelf.remove(index)
        if not shelf.count:
            self._shelves.remove(shelf)
        elif was_first:
            self._shelves.sort(key=_BY_PRIORITY)
        return claim

    def settle(self) -> bool:
        """Make the jobs added since the last call findable. Whether there were any."""
        if not self._new:
            return False
        batches: dict[_Shape, list[Claim]] = {}
        for claim in self._new.values():
            shape = (claim.gpus, claim.shares, claim.job.demand.needs, claim.cores.bit_length())
            batches.setdefault(shape, []).append(claim)
        self._new = {}
        kept = []
        # A batch swallows only shelves near its own size, so a retry does not sort 100,000 jobs again.
        for shelf in sorted(self._shelves, key=attrgetter("count")):
            batch = batches.get(shelf.shape)
            if batch and shelf.count <= 2 * len(batch):
                batch.extend(shelf)
            else:
                kept.append(shelf)
        for shape, batch in batches.items():
            batch.sort(key=_BY_PRIORITY)
            shelf = _Shelf(shape, batch)
            kept.append(shelf)
            self._places.update({claim.job.key: (shelf, index) for index, claim in enumerate(batch)})
        self._shelves = sorted(kept, key=_BY_PRIORITY)
        return True

    def leads(self, claim: Claim) -> bool:
        return self._shelves[0].priority is claim.priority

    def find(
        self, room: Room, tags: Set[str], seconds: float = math.inf, thorough: bool = False
    ) -> Claim | None:
        """The job of the highest priority that fits the room and takes at most `seconds`."""
        cores, memory, gpus = room.cores, room.memory, len(room.whole)
        whole, shared = sorted(room.whole), sorted(room.shared)
        best = None
        for shelf in self._shelves:
            if best and best.priority < shelf.priority:
                break
            width = shelf.width
            if width > gpus:
                continue
            offer = (shared if shelf.shares else whole)[-width] if width else math.inf
            if offer < shelf.least_bytes or cores < shelf.least_cores or not shelf.needs <= tags:
                continue
            found = shelf.find(offer, cores, memory, seconds, thorough)
            if found and (best is None or found.priority < best.priority):
                best = found
        return best


class _Shelf:
    """Jobs of one shape in order of priority, under a tree of minima that is built when first needed."""

    def __init__(self, shape: _Shape, claims: list[Claim]) -> None:
        self.shape = shape
        self.width, self.shares, self.needs, _ = shape
        self.count = len(claims)
        self.first = 0
        self.priority = claims[0].priority
        self.least_bytes = min(map(attrgetter("gpu_bytes"), claims))
        self.least_cores = min(map(attrgetter("cores"), claims))
        self._least_memory = min(map(attrgetter("memory"), claims))
        self._claims = claims
        self._waits = bytearray(b"\1") * len(claims)
        self._leaves = 1 << (len(claims) - 1).bit_length()
        self._tree: list[_Size] = []

    def __iter__(self) -> Iterator[Claim]:
        return (claim for claim, waits in zip(self._claims, self._waits, strict=True) if waits)

    def remove(self, index: int) -> Claim:
        self._waits[index] = 0
        self.count -= 1
        if index == self.first and self.count:
            self.first = self._waits.index(1, index)
            self.priority = self._claims[self.first].priority
        if tree := self._tree:
            at, size = self._leaves + index, _GONE
            while at and tree[at] != size:
                tree[at] = size
                size = _least(size, tree[at ^ 1])
                at >>= 1
        return self._claims[index]

    def find(self, gpu_bytes: float, cores: int, memory: int, seconds: float, thorough: bool) -> Claim | None:
        claim = self._claims[self.first]
        if (
            claim.gpu_bytes <= gpu_bytes
            and claim.cores <= cores
            and claim.memory <= memory
            and claim.estimate <= seconds
        ):
            return claim
        if memory < self._least_memory:
            return None
        tree, leaves, at = self._tree or self._build(), self._leaves, 1
        for _ in range(2 * leaves if thorough else _MOST_STEPS):
            least_bytes, least_cores, least_memory, shortest = tree[at]
            if (
                least_bytes <= gpu_bytes
                and least_cores <= cores
                and least_memory <= memory
                and shortest <= seconds
            ):
                if at >= leaves:
                    return self._claims[at - leaves]
                at *= 2
                continue
            while at & 1:
                at >>= 1
            if not at:
                break
            at += 1
        return None

    def _build(self) -> list[_Size]:
        level: list[_Size] = [
            (claim.gpu_bytes, claim.cores, claim.memory, claim.estimate) if waits else _GONE
            for claim, waits in zip(self._claims, self._waits, strict=True)
        ]
        level += [_GONE] * (self._leaves - len(level))
        tree = level
        while len(level) > 1:
            level = list(map(_least, level[::2], level[1::2]))
            tree = level + tree
        self._tree = [_GONE, *tree]
        return self._tree


def _least(one: _Size, other: _Size) -> _Size:
    a, b, c, d = one
    e, f, g, h = other
    return (a if a < e else e, b if b < f else f, c if c < g else g, d if d < h else h)
