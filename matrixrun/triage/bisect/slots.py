"""Counts how many tries of a cell can run at the same time."""

from collections.abc import Sequence
from dataclasses import replace

from matrixrun.cluster.local_machine import LocalMachine
from matrixrun.core.cell import Cell
from matrixrun.core.machine import Node
from matrixrun.core.settings import Settings
from matrixrun.matrix.expand import Matrix
from matrixrun.node.devices.interface import GpuLost
from matrixrun.runner.planning import make_plan
from matrixrun.scheduler.allocations import is_filled
from matrixrun.triage.bisect.trial import copies_of

# Each trial has its own Ray instance, and each doubling of the points saves less.
# 7 points split a range into 8 parts, and 3 points into 4.
_MAX_WITH_GPUS, _MAX_WITHOUT_GPUS = 7, 3


def count_slots(matrix: Matrix, cell: Cell, settings: Settings, nodes: Sequence[Node]) -> int:
    """Return how many copies of the cell the scheduler would start at once on the GPUs that are free."""
    busy = set() if settings.cluster.address else _busy_gpus(settings)
    free = tuple(replace(node, gpus=tuple(gpu for gpu in node.gpus if gpu.id not in busy)) for node in nodes)
    alone = replace(cell, baseline=None, gate_baseline=None)
    copies = replace(matrix, cells=tuple(copies_of([alone], _MAX_WITH_GPUS)))
    # A run leases whole GPUs, so the trials cannot share one.
    unshared = replace(settings, repeat=1, cluster=replace(settings.cluster, max_per_gpu=1))
    first = [slot for slot in make_plan(copies, unshared, free).schedule.slots.values() if not slot.start]
    return max(len(first) if any(slot.gpus for slot in first) else min(len(first), _MAX_WITHOUT_GPUS), 1)


def _busy_gpus(settings: Settings) -> set[str]:
    busy = set()
    for id, device in (LocalMachine.detect(settings.device).devices or {}).items():
        try:
            reading = device.read()
            if reading and device.gpu.memory and is_filled(device.gpu.memory, reading.used):
                busy.add(id)
        except GpuLost:
            busy.add(id)
    return busy
