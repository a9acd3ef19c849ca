"""Who holds what on one node, and what that leaves."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace

from matrixrun.core.machine import Gpu, Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.job import QueuedJob, to_microcores

UNLIMITED = 1 << 80
CLOSED = -1
# vLLM's default `gpu_memory_utilization`.
_VLLM_SHARE = 0.92
_LARGEST_CONTEXT = 3 * 2**30 // 4


@dataclass(slots=True)
class Room:
    """What a job could get. Per GPU, the bytes on offer to a job that takes it `whole` or `shared`."""

    cores: int
    memory: int
    whole: list[int]
    shared: list[int]

    def fits(self, claim: QueuedJob) -> bool:
        if claim.cores > self.cores or claim.memory > self.memory:
            return False
        offers = self.shared if claim.shares else self.whole
        return not claim.gpus or (
            claim.gpus <= len(offers) and sorted(offers)[-claim.gpus] >= claim.gpu_bytes
        )

    def within(self, other: "Room") -> "Room":
        return Room(
            min(self.cores, other.cores),
            min(self.memory, other.memory),
            list(map(min, self.whole, other.whole)),
            list(map(min, self.shared, other.shared)),
        )


def shareable(card: int, cluster: ClusterSettings) -> int:
    """The bytes of a card that the cells on it may have between them."""
    return card - round(card * cluster.headroom)


def is_filled(card: float, foreign: float) -> bool:
    """Whether a card is of no use to a cell that takes it whole.

    vLLM makes its CUDA context, and then refuses to start unless its share of the card is still free.
    """
    return card - foreign - _context(card) < card * _VLLM_SHARE


def _context(card: float) -> int:
    """An allowance for one CUDA context, which is smaller on a smaller GPU."""
    return min(int(card / 50), _LARGEST_CONTEXT)


class Ledger:
    """GPUs go by their place in `ids`. One that the node loses keeps its place, and offers nothing."""

    def __init__(self, node: Node, cluster: ClusterSettings) -> None:
        self.name = node.name
        self.tags: set[str] = set()
        self.ids: list[str] = []
        self.held: dict[QueuedJob, list[int]] = {}
        self._cluster = cluster
        self._node = node
        self._cards: list[int] = []
        self._foreign: dict[str, int] = {}
        self._holders: list[int] = []
        self._booked: list[int] = []
        self.describe(node)

    def describe(self, node: Node) -> None:
        self._node = node
        cards = {gpu.id: _card(gpu) for gpu in node.gpus}
        known = set(self.ids)
        new = [gpu for gpu in cards if gpu not in known]
        self.ids += new
        self._holders += [0] * len(new)
        self._booked += [0] * len(new)
        self._cards = [cards.get(gpu, CLOSED) for gpu in self.ids]
        foreign = [self._foreign.get(gpu, 0) for gpu in self.ids]
        offers = [self._offers(card, taken) for card, taken in zip(self._cards, foreign, strict=True)]
        alone = [each for each, _ in offers]
        self._together = [each for _, each in offers]
        self._cards = [
            CLOSED if is_filled(*pair) else pair[0] for pair in zip(self._cards, foreign, strict=True)
        ]
        self._cleanest_first = sorted(range(len(self.ids)), key=foreign.__getitem__)
        self.empty = Room(to_microcores(node.cpus), node.memory, self._cards, alone)
        self.room = Room(
            self.empty.cores - sum(claim.cores for claim in self.held),
            node.memory - sum(claim.memory for claim in self.held),
            list(self._cards),
            list(alone),
        )
        self._count(range(len(self.ids)), 0, 0)

    def limit(self, gpu: str, foreign: int) -> bool:
        """Whether that changed anything."""
        if self._foreign.get(gpu, 0) == foreign:
            return False
        self._foreign[gpu] = foreign
        self.describe(self._node)
        return True

    def choose(self, claim: QueuedJob, room: Room) -> list[int]:
        """The GPUs with the least to spare, which keeps roomy and idle ones for those who need them."""
        if not claim.gpus:
            return []
        offers, least = room.shared if claim.shares else room.whole, claim.gpu_bytes
        fitting = [gpu for gpu in self._cleanest_first if offers[gpu] >= least]
        if len(fitting) > claim.gpus:
            fitting.sort(key=offers.__getitem__)
            del fitting[claim.gpus :]
        fitting.sort()
        return fitting

    def book(self, claim: QueuedJob, gpus: list[int]) -> None:
        self.held[claim] = gpus
        self.room.cores -= claim.cores
        self.room.memory -= claim.memory
        self._count(gpus, 1, claim.gpu_bytes if claim.shares else UNLIMITED)

    def release(self, claim: QueuedJob) -> None:
        self.room.cores += claim.cores
        self.room.memory += claim.memory
        self._count(self.held.pop(claim), -1, -claim.gpu_bytes if claim.shares else -UNLIMITED)

    def fork(self) -> "Ledger":
        """A copy to try bookings on."""
        other = copy.copy(self)
        other.held = dict(self.held)
        other._holders, other._booked = list(self._holders), list(self._booked)
        other.room = replace(self.room, whole=list(self.room.whole), shared=list(self.room.shared))
        return other

    def _offers(self, card: int, foreign: int) -> tuple[int, int]:
        """The bytes for one budget alone on the card, and for several together."""
        if card in (CLOSED, UNLIMITED):
            return card, CLOSED
        together = shareable(card, self._cluster)
        # A driver always holds a little, and that must not bar a whole card's budget.
        if foreign <= card - together and not is_filled(card, foreign):
            return card, together - foreign
        return card - foreign - _context(card), together - foreign

    def _count(self, gpus: Iterable[int], more_holders: int, more_bytes: int) -> None:
        holders, booked, whole, shared = self._holders, self._booked, self.room.whole, self.room.shared
        for gpu in gpus:
            holders[gpu] = count = holders[gpu] + more_holders
            booked[gpu] = taken = booked[gpu] + more_bytes
            if count:
                whole[gpu] = CLOSED
                is_open = taken < UNLIMITED and count < self._cluster.max_per_gpu
                shared[gpu] = self._together[gpu] - taken if is_open else CLOSED
            else:
                whole[gpu], shared[gpu] = self._cards[gpu], self.empty.shared[gpu]


def _card(gpu: Gpu) -> int:
    return UNLIMITED if gpu.memory is None else gpu.memory
