"""Watches the memory of a node's GPUs: whose it is, and whether it came back."""

import dataclasses
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from matrixrun.cell import processes
from matrixrun.core.attempt import Leak
from matrixrun.core.units import format_size
from matrixrun.node.devices.nvidia import GpuDevice, MemoryReading
from matrixrun.node.messages import GpuUsage, Overrun, TaskRequest, TaskResult

# NVML's totals wander by about this much on their own.
_NOISE = 128 * 2**20
_FREED_WITHIN = 20.0


@dataclass
class _AttemptUsage:
    """An attempt that is running on GPUs.

    `own_peak` is `peak` without what other visible processes added. `overruns` are its neighbours', by id.
    """

    order: TaskRequest
    before: dict[str, int]
    alone: bool
    supervisor: int = 0
    held: dict[int, int] = field(default_factory=dict)
    peak: int = 0
    own_peak: int = 0
    foreign: float = 0.0
    overruns: dict[int, Overrun] = field(default_factory=dict)


class GpuMonitor:
    def __init__(self, cards: Mapping[str, GpuDevice], tell: Callable[[GpuUsage], None]) -> None:
        self._cards, self._tell = cards, tell
        self._lock = threading.Lock()
        self._tenants: dict[int, _AttemptUsage] = {}
        self._told: dict[str, int] = {}
        self._when_idle: dict[str, int] = {}
        self._our_pids_show = False

    def enter(self, order: TaskRequest) -> None:
        with self._lock:
            readings = {gpu: self._read(gpu) for gpu in order.gpus}
            if before := {gpu: reading.used for gpu, reading in readings.items() if reading}:
                neighbours = [each for gpu in before for each in self._on(gpu)]
                for each in neighbours:
                    each.alone = False
                self._tenants[order.id] = _AttemptUsage(order, before, alone=not neighbours)

    def follow(self, order: TaskRequest, supervisor: int) -> None:
        if tenant := self._tenants.get(order.id):
            tenant.supervisor = supervisor

    def leave(self, ended: TaskResult) -> TaskResult:
        """Call when its processes are gone. Returns once its memory is back, or clearly is not coming."""
        if not (tenant := self._tenants.get(ended.id)):
            return ended
        self.sample()  # A neighbour may have outgrown its budget since the last sample.
        processes.wait_until(lambda: not self._missing(tenant), _FREED_WITHIN)
        # Samples can miss a peak that the engine itself has counted.
        counted = int(ended.metrics.get("peak_gpu_memory", 0))
        overrun = _overrun(tenant.order, max(tenant.own_peak, counted))
        leaks = [_budget_leak(overrun)] if overrun else []
        leaks += [_with_memory(leak, tenant.held) for leak in ended.leaks]
        leaks += [
            Leak(kind="gpu_memory", detail=f"{format_size(missing)} of GPU {gpu} did not come back")
            for gpu, missing in self._missing(tenant).items()
        ]
        with self._lock:
            del self._tenants[ended.id]
        self.sample()
        shares = [self._told.get(gpu, 0) / (self._cards[gpu].gpu.memory or 1) for gpu in tenant.before]
        peak = max(tenant.peak, counted)
        metrics = {"peak_gpu_memory": peak} if peak else {}
        return dataclasses.replace(
            ended,
            leaks=tuple(leaks),
            # `shares` count the neighbours' overruns, which do not excuse a cell that has its own.
            foreign=tenant.foreign if overrun else max(tenant.foreign, *shares),
            overruns=() if overrun else tuple(tenant.overruns.values()),
            metrics={**ended.metrics, **metrics},
        )

    def sample(self) -> None:
        with self._lock:
            for gpu in self._cards:
                if reading := self._read(gpu):
                    self._account(gpu, reading)

    def _account(self, gpu: str, reading: MemoryReading) -> None:
        tenants = self._on(gpu)
        strangers = dict(reading.by_pid)
        excess = 0
        for tenant in tenants:
            own = {pid: strangers.pop(pid) for pid in list(strangers) if _is_of(tenant, pid)}
            self._our_pids_show |= bool(own)
            tenant.held.update(own)
            by_total = reading.used - tenant.before[gpu] if tenant.alone and not self._our_pids_show else 0
            tenant.peak = max(tenant.peak, sum(own.values()), by_total)
            held = sum(own.values()) or (by_total and _unexplained(reading, tenant.before[gpu]))
            tenant.own_peak = max(tenant.own_peak, held)
            if overrun := _overrun(tenant.order, held):
                excess += overrun.peak - overrun.budget
                for neighbour in (each for each in tenants if each is not tenant):
                    earlier = neighbour.overruns.get(tenant.order.id, overrun)
                    neighbour.overruns[tenant.order.id] = max(earlier, overrun, key=lambda each: each.peak)
        if not tenants:
            self._when_idle[gpu] = reading.used
        # Without pids, all that is known of strangers is what they held when no cell ran.
        known = (
            sum(strangers.values()) if self._our_pids_show else min(self._when_idle.get(gpu, 0), reading.used)
        )
        total = self._cards[gpu].gpu.memory or 1
        for tenant in tenants:
            tenant.foreign = max(tenant.foreign, known / total)
        foreign = max(known + excess, reading.used - sum(each.order.gpu_budget or total for each in tenants))
        if abs(foreign - self._told.get(gpu, 0)) > _NOISE:
            self._told[gpu] = foreign
            self._tell(GpuUsage(gpu, foreign, describe_holders(strangers)))

    def _missing(self, tenant: _AttemptUsage) -> dict[str, int]:
        """Bytes on each of its GPUs that are still its own. Beside neighbours, only pids can tell."""
        missing = {}
        for gpu, before in tenant.before.items():
            if reading := self._read(gpu):
                own = sum(used for pid, used in reading.by_pid.items() if pid in tenant.held)
                # Its own processes are dead, so one that lives and holds memory is a stranger.
                others = sum(used for pid, used in reading.by_pid.items() if processes.get_process(pid))
                by_total = reading.used - max(before, others) if tenant.alone else 0
                if (most := max(own, by_total)) > _NOISE * (2 if others else 1):
                    missing[gpu] = most
        return missing

    def _on(self, gpu: str) -> list[_AttemptUsage]:
        return [each for each in self._tenants.values() if gpu in each.before]

    def _read(self, gpu: str) -> MemoryReading | None:
        return self._cards[gpu].read() if gpu in self._cards else None


def describe_holders(by_pid: Mapping[int, int]) -> str:
    largest = sorted(by_pid.items(), key=lambda item: -item[1])[:3]
    found = ((pid, used, processes.get_process(pid)) for pid, used in largest)
    return ", ".join(
        f"pid {pid}{f' ({each.command})' if each else ''}: {format_size(used)}" for pid, used, each in found
    )


def _unexplained(reading: MemoryReading, before: int) -> int:
    """The bytes in use that were not so `before`, and that NVML gives to no process visible from here."""
    others = sum(used for pid, used in reading.by_pid.items() if processes.get_process(pid))
    return reading.used - max(before, others)


def _overrun(order: TaskRequest, held: int) -> Overrun | None:
    if order.gpu_budget is None or held <= order.gpu_budget + _NOISE:
        return None
    return Overrun(cell=order.cell, budget=order.gpu_budget, peak=held)


def _budget_leak(overrun: Overrun) -> Leak:
    detail = f"it held {format_size(overrun.peak)} of a GPU, and its budget is {format_size(overrun.budget)}"
    return Leak(kind="gpu_budget", detail=f"{detail} (resources.gpu_memory)")


def _is_of(tenant: _AttemptUsage, pid: int) -> bool:
    return pid in tenant.held or tenant.supervisor in processes.ancestors(pid)


def _with_memory(leak: Leak, held: Mapping[int, int]) -> Leak:
    for pid, used in held.items():
        if leak.detail.startswith(f"pid {pid}:"):
            return Leak(kind=leak.kind, detail=f"{leak.detail} (held {format_size(used)} of GPU memory)")
    return leak
