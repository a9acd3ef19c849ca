"""Finds NVIDIA GPUs and reads their memory use. No other module uses NVML."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from matrixrun.core.accelerators import ACCELERATORS, parse_ids
from matrixrun.core.machine import Gpu
from matrixrun.node.devices.interface import ALL_GPUS, GpuDevice, GpuLost, GpuScan, MemoryReading

# NVML's error codes.
_NOT_SUPPORTED = 3
_LOST = (15, 16)  # The GPU has fallen off the bus, or needs a reset.
_BROKEN_DRIVER = (*_LOST, 18, 999)  # Also a library that does not match the driver, and an unknown error.


class NvidiaGpu(GpuDevice):
    """A physical GPU or a MIG instance, with its NVML handle."""

    def __init__(self, nvml: Any, handle: Any, id: str) -> None:
        self._nvml, self._handle = nvml, handle
        uuid = str(nvml.nvmlDeviceGetUUID(handle))
        try:
            capability = "{}.{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(handle))
        except nvml.NVMLError:
            capability = None
        self._has_own_memory, self._is_unified = False, False
        memory = self._memory_info()
        self._has_own_memory = memory is not None
        name = str(nvml.nvmlDeviceGetName(handle))
        super().__init__(
            Gpu(id=id, memory=memory.total if memory else None, name=name, capability=capability), uuid
        )

    def size_unknown_to_engines(self) -> int | None:
        """Return the bytes that CUDA sees, if an engine that asks NVML about the card would not get them."""
        if self._is_unified:
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return self.gpu.memory if self.uuid.startswith("MIG-") else None

    def read(self) -> MemoryReading | None:
        """Return the memory in use, or None if NVML never has a figure for this GPU. Raises `GpuLost`."""
        if not (memory := self._memory_info()):
            return None
        try:
            holders = self._nvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
        except self._nvml.NVMLError:
            holders = []
        return MemoryReading(memory.used, {holder.pid: holder.usedGpuMemory or 0 for holder in holders})

    def _memory_info(self) -> Any:
        nvml = self._nvml
        # Only the second version leaves the driver's own reserve out of `used`.
        with contextlib.suppress(nvml.NVMLError):
            return nvml.nvmlDeviceGetMemoryInfo(self._handle, version=nvml.nvmlMemory_v2)
        try:
            return nvml.nvmlDeviceGetMemoryInfo(self._handle)
        except nvml.NVMLError as error:
            if self._has_own_memory or _code(error) in _LOST:
                raise GpuLost(str(error)) from error
            self._is_unified = _code(error) == _NOT_SUPPORTED
            return None


def scan(environ: Mapping[str, str]) -> GpuScan:
    return scan_gpus(parse_ids(environ.get(ACCELERATORS["cuda"].variable)))


def find_gpus(ids: list[str] | None) -> dict[str, GpuDevice] | None:
    """Return the working GPUs with these ids, or all if `ids` is None. Return None if there is no GPU."""
    return scan_gpus(ids).devices


def scan_gpus(ids: list[str] | None) -> GpuScan:
    """Open the GPUs with these ids, or all if `ids` is None. A GPU that fails does not affect the others."""
    try:
        import pynvml as nvml

        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except Exception as error:  # A missing module, a missing driver and missing permissions mean no GPUs.
        is_broken = _code(error) in _BROKEN_DRIVER and ids != []
        return GpuScan({}, {ALL_GPUS: str(error)}, ids) if is_broken else GpuScan(visible_ids=ids)
    if not count:
        return GpuScan(visible_ids=ids)
    devices: dict[str, GpuDevice] = {}
    faults = {}
    for id in _all_ids(nvml, count) if ids is None else ids:
        try:
            if (handle := _find_handle(nvml, count, id)) is not None:
                devices[id] = NvidiaGpu(nvml, handle, id)
        except (nvml.NVMLError, GpuLost) as error:
            faults[id] = str(error)
    return GpuScan(devices, faults, ids)


def _all_ids(nvml: Any, count: int) -> list[str]:
    """Return the index of each card, or in its place the UUIDs of its MIG instances."""
    ids = []
    for index in range(count):
        instances = []
        with contextlib.suppress(nvml.NVMLError):
            handles = _mig_instances(nvml, nvml.nvmlDeviceGetHandleByIndex(index))
            instances = [str(nvml.nvmlDeviceGetUUID(handle)) for handle in handles]
        ids += instances or [str(index)]
    # Older releases of vLLM accept only numbers, and CUDA gives a lone instance the number 0.
    return ["0"] if len(ids) == 1 else ids


def _find_handle(nvml: Any, count: int, id: str) -> Any:
    """Return the handle of the device that CUDA opens for this id, or None if there is no such device."""
    if id in map(str, range(count)):
        card = nvml.nvmlDeviceGetHandleByIndex(int(id))
        return next(iter(_mig_instances(nvml, card)), card)
    # CUDA accepts any unique prefix of a UUID. A MIG instance is found only by its full UUID.
    for index in range(count):
        with contextlib.suppress(nvml.NVMLError):
            card = nvml.nvmlDeviceGetHandleByIndex(index)
            if str(nvml.nvmlDeviceGetUUID(card)).startswith(id):
                return card
    try:
        return nvml.nvmlDeviceGetHandleByUUID(id)
    except nvml.NVMLError as error:
        if _code(error) in _BROKEN_DRIVER:
            raise
        return None


def _mig_instances(nvml: Any, card: Any) -> list[Any]:
    """Return the handles of a card's MIG instances that this process can see."""
    instances = []
    # Bindings from before MIG lack these functions, and a card without MIG refuses them.
    with contextlib.suppress(AttributeError, nvml.NVMLError):
        for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with contextlib.suppress(nvml.NVMLError):
                instances.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot))
    return instances


def _code(error: Exception) -> int | None:
    return getattr(error, "value", None)
