"""Monitors GPU memory: attributes it to attempts or to other programs, and finds leaks and overruns."""

import dataclasses
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from matrixrun.cell import processes
from matrixrun.core.attempt import Leak
from matrixrun.core.units import format_size
from matrixrun.node.devices.interface import GpuLost, GpuScan, MemoryReading
from matrixrun.node.messages import GpuUsage, Overrun, TaskRequest, TaskResult

# A GPU's totals fluctuate by about this much without any allocation.
_NOISE = 128 * 2**20
_RELEASE_TIMEOUT = 20.0


@dataclass
class _AttemptUsage:
    """The GPU memory use of one running attempt."""

    request: TaskRequest
    used_before: dict[str, int]  # The bytes in use on each of its GPUs when it started.
    alone: bool  # Whether no other attempt has shared its GPUs so far.
    supervisor: int = 0  # The pid.
    by_pid: dict[int, int] = field(default_factory=dict)  # The last reading for each of its processes.
    peak: int = 0
    foreign_fraction: float = 0.0  # See `TaskResult`.
    overruns: dict[int, Overrun] = field(default_factory=dict)  # Neighbours' overruns, by task id.


class GpuMonitor:
    """Tracks the attempts on a node's GPUs.

    It sends a `GpuUsage` when other programs' use of a GPU changes, and when a GPU is lost or comes back.
    """

    def __init__(self, scan: GpuScan, send: Callable[[GpuUsage], None]) -> None:
        self._devices, self._send = scan.devices or {}, send
        self._faults = dict(scan.faults)  # The error for each GPU that does not answer.
        self._task_gpus: dict[int, tuple[str, ...]] = {}
        self._lock = threading.Lock()
        self._usages: dict[int, _AttemptUsage] = {}
        self._reported: dict[str, int] = {}  # The last `GpuUsage.foreign_bytes` of each GPU.
        self._used_when_idle: dict[str, int] = {}
        self._pids_are_visible = False  # Whether a reading has ever listed a process of an attempt.
        for gpu, fault in self._faults.items():
            send(GpuUsage(gpu, 0, "", fault))

    def start_task(self, request: TaskRequest) -> None:
        with self._lock:
            self._task_gpus[request.id] = request.gpus
            readings = {gpu: self._read(gpu) for gpu in request.gpus}
            if before := {gpu: reading.used for gpu, reading in readings.items() if reading}:
                neighbours = [usage for gpu in before for usage in self._usages_on(gpu)]
                for neighbour in neighbours:
                    neighbour.alone = False
                self._usages[request.id] = _AttemptUsage(request, before, alone=not neighbours)

    def set_supervisor(self, task_id: int, pid: int) -> None:
        if usage := self._usages.get(task_id):
            usage.supervisor = pid

    def with_peak_and_overrun(self, result: TaskResult) -> TaskResult:
        """Add an attempt's use of its GPUs so far to its result."""
        if not (usage := self._usages.get(result.id)):
            return result
        # Samples can miss a peak that the engine itself has measured.
        peak = max(usage.peak, int(result.metrics.get("peak_gpu_memory", 0)))
        overrun = _find_overrun(usage.request, peak)
        return dataclasses.replace(
            result,
            leaks=(*([_budget_leak(overrun)] if overrun else []), *result.leaks),
            metrics={**result.metrics, **({"peak_gpu_memory": peak} if peak else {})},
        )

    def hand_over(self, task_id: int, request: TaskRequest) -> None:
        """Count a shared engine's memory for the next attempt. It must be freed when the last one ends."""
        with self._lock:
            self._task_gpus[request.id] = self._task_gpus.pop(task_id)
            if usage := self._usages.pop(task_id, None):
                self._usages[request.id] = dataclasses.replace(
                    usage, request=request, peak=0, foreign_fraction=0.0, overruns={}
                )

    def finish_task(self, result: TaskResult) -> TaskResult:
        """Wait for the memory of a task whose processes are gone, and add its GPU use to the result."""
        if gpus := self._task_gpus.pop(result.id, ()):
            self.sample()  # Since the last sample, a GPU may have been lost or a neighbour may have grown.
            faults = {gpu: fault for gpu in gpus if (fault := self._faults.get(gpu))}
            result = dataclasses.replace(result, lost_gpus=faults)
        if not (usage := self._usages.get(result.id)):
            return result
        processes.wait_until(lambda: not self._unreleased(usage), _RELEASE_TIMEOUT)
        result = self.with_peak_and_overrun(result)
        overrun = any(leak.kind == "gpu_budget" for leak in result.leaks)
        leaks = [_with_memory(leak, usage.by_pid) for leak in result.leaks]
        leaks += [
            Leak(kind="gpu_memory", detail=f"{format_size(unreleased)} of GPU {gpu} did not come back")
            for gpu, unreleased in self._unreleased(usage).items()
        ]
        with self._lock:
            del self._usages[result.id]
        self.sample()
        fractions = [
            self._reported.get(gpu, 0) / (self._devices[gpu].gpu.memory or 1) for gpu in usage.used_before
        ]
        return dataclasses.replace(
            result,
            leaks=tuple(leaks),
            # `fractions` include overruns, so they are left out for an attempt that exceeded its budget.
            foreign_fraction=usage.foreign_fraction if overrun else max(usage.foreign_fraction, *fractions),
            overruns=() if overrun else tuple(usage.overruns.values()),
        )

    def sample(self) -> None:
        with self._lock:
            for gpu, device in self._devices.items():
                try:
                    reading = device.read()
                except GpuLost as error:
                    if gpu not in self._faults:
                        self._faults[gpu] = str(error) or "no answer"
                        self._send(GpuUsage(gpu, 0, "", self._faults[gpu]))
                    continue
                if self._faults.pop(gpu, None):
                    self._send(GpuUsage(gpu, self._reported.get(gpu, 0), ""))
                if reading:
                    self._account(gpu, reading)

    def _account(self, gpu: str, reading: MemoryReading) -> None:
        """Divide a reading between the attempts and other programs, and report a change in the latter."""
        usages = self._usages_on(gpu)
        foreign_processes = dict(reading.by_pid)
        excess = 0
        for usage in usages:
            pids = [pid for pid in foreign_processes if _belongs_to(usage, pid)]
            by_pid = {pid: foreign_processes.pop(pid) for pid in pids}
            used = self._record_usage(usage, gpu, reading, by_pid)
            if overrun := _find_overrun(usage.request, used):
                excess += overrun.peak - overrun.budget
                for neighbour in usages:
                    earlier = neighbour.overruns.get(usage.request.id)
                    if neighbour is not usage and (earlier is None or overrun.peak > earlier.peak):
                        neighbour.overruns[usage.request.id] = overrun
        if not usages:
            self._used_when_idle[gpu] = reading.used
        if self._pids_are_visible:
            by_others = sum(foreign_processes.values())
        else:
            # Without pids, the only figure for other programs is what they used when no cell ran.
            by_others = min(self._used_when_idle.get(gpu, 0), reading.used)
        total = self._devices[gpu].gpu.memory or 1
        for usage in usages:
            usage.foreign_fraction = max(usage.foreign_fraction, by_others / total)
        # The packer must keep clear of other programs and of overruns. Where pids are hidden, those
        # show only as a total above the budgets.
        budgets = sum(usage.request.gpu_budget or total for usage in usages)
        foreign_bytes = max(by_others + excess, reading.used - budgets)
        if abs(foreign_bytes - self._reported.get(gpu, 0)) > _NOISE:
            self._reported[gpu] = foreign_bytes
            self._send(GpuUsage(gpu, foreign_bytes, describe_holders(foreign_processes)))

    def _record_usage(
        self, usage: _AttemptUsage, gpu: str, reading: MemoryReading, by_pid: Mapping[int, int]
    ) -> int:
        """Update an attempt's peak, and return the bytes that count against its budget now."""
        self._pids_are_visible |= bool(by_pid)
        usage.by_pid.update(by_pid)
        used, before = sum(by_pid.values()), usage.used_before[gpu]
        # Without pids, the growth of the total is attributed to an attempt that has the GPU to itself.
        if usage.alone and not self._pids_are_visible:
            used = reading.used - max(before, _used_by_visible_processes(reading))
        usage.peak = max(usage.peak, used)
        return used

    def _unreleased(self, usage: _AttemptUsage) -> dict[str, int]:
        """Return the bytes that an ended attempt still holds, by GPU. On a shared GPU, only pids count."""
        unreleased = {}
        for gpu, before in usage.used_before.items():
            if reading := self._read(gpu):
                by_pid = sum(used for pid, used in reading.by_pid.items() if pid in usage.by_pid)
                # The attempt's processes are dead, so any live one belongs to someone else.
                others = _used_by_visible_processes(reading)
                by_total = reading.used - max(before, others) if usage.alone else 0
                if (held := max(by_pid, by_total)) > _NOISE * (2 if others else 1):
                    unreleased[gpu] = held
        return unreleased

    def _usages_on(self, gpu: str) -> list[_AttemptUsage]:
        return [usage for usage in self._usages.values() if gpu in usage.used_before]

    def _read(self, gpu: str) -> MemoryReading | None:
        try:
            return self._devices[gpu].read() if gpu in self._devices else None
        except GpuLost:
            return None  # `sample` reports it.


def describe_holders(by_pid: Mapping[int, int]) -> str:
    """Describe the three processes that use the most memory."""
    parts = []
    for pid, used in sorted(by_pid.items(), key=lambda item: -item[1])[:3]:
        command = f" ({process.command})" if (process := processes.get_process(pid)) else ""
        parts.append(f"pid {pid}{command}: {format_size(used)}")
    return ", ".join(parts)


def _used_by_visible_processes(reading: MemoryReading) -> int:
    return sum(used for pid, used in reading.by_pid.items() if processes.get_process(pid))


def _find_overrun(request: TaskRequest, held: int) -> Overrun | None:
    if request.gpu_budget is None or held <= request.gpu_budget + _NOISE:
        return None
    return Overrun(cell=request.cell, budget=request.gpu_budget, peak=held)


def _budget_leak(overrun: Overrun) -> Leak:
    detail = f"it held {format_size(overrun.peak)} of a GPU, and its budget is {format_size(overrun.budget)}"
    return Leak(kind="gpu_budget", detail=f"{detail} (resources.gpu_memory)")


def _belongs_to(usage: _AttemptUsage, pid: int) -> bool:
    return pid in usage.by_pid or usage.supervisor in processes.ancestors(pid)


def _with_memory(leak: Leak, by_pid: Mapping[int, int]) -> Leak:
    """Add to a leaked process's description how much GPU memory it held."""
    for pid, used in by_pid.items():
        if leak.detail.startswith(f"pid {pid}:"):
            return Leak(kind=leak.kind, detail=f"{leak.detail} (held {format_size(used)} of GPU memory)")
    return leak
