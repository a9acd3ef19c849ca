"""Finds NVIDIA GPUs and reads their memory use. No other module uses NVML."""

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from matrixrun.core.machine import Gpu


@dataclass(frozen=True)
class MemoryReading:
    """The bytes of a GPU that are in use."""

    used: int
    by_pid: Mapping[int, int]  # In a container, the pids may be the host's, or missing.


class GpuDevice:
    """A physical GPU or a MIG instance, with its NVML handle."""

    def __init__(self, nvml: Any, handle: Any, id: str) -> None:
        self._nvml, self._handle = nvml, handle
        self.uuid = str(nvml.nvmlDeviceGetUUID(handle))
        try:
            capability = "{}.{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(handle))
        except nvml.NVMLError:
            capability = None
        memory = self._memory_info()
        name = str(nvml.nvmlDeviceGetName(handle))
        self.gpu = Gpu(id=id, memory=memory.total if memory else None, name=name, capability=capability)

    def read(self) -> MemoryReading | None:
        """Return the memory in use, or None if NVML has no figure, as for a GPU without its own memory."""
        if not (memory := self._memory_info()):
            return None
        try:
            holders = self._nvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
        except self._nvml.NVMLError:
            holders = []
        return MemoryReading(memory.used, {holder.pid: holder.usedGpuMemory or 0 for holder in holders})

    def _memory_info(self) -> Any:
        # Only the second version leaves the driver's own reserve out of `used`.
        for options in ({"version": self._nvml.nvmlMemory_v2}, {}):
            with contextlib.suppress(self._nvml.NVMLError):
                return self._nvml.nvmlDeviceGetMemoryInfo(self._handle, **options)
        return None


def visible_ids(environ: Mapping[str, str]) -> list[str] | None:
    """Return the entries of CUDA_VISIBLE_DEVICES, or None if it is unset."""
    if "CUDA_VISIBLE_DEVICES" not in environ:
        return None
    entries = (entry.strip() for entry in environ["CUDA_VISIBLE_DEVICES"].split(","))
    # CUDA stops reading at an empty or negative entry.
    return list(dict.fromkeys(itertools.takewhile(lambda entry: entry[:1] not in ("", "-"), entries)))


def find_gpus(ids: list[str] | None) -> dict[str, GpuDevice] | None:
    """Return the GPUs with these ids, or all if `ids` is None. Return None on a machine without GPUs."""
    try:
        import pynvml as nvml

        nvml.nvmlInit()
        handles = {str(i): nvml.nvmlDeviceGetHandleByIndex(i) for i in range(nvml.nvmlDeviceGetCount())}
    except Exception:  # A missing module, a missing driver and missing permissions all mean no GPUs.
        return None
    if not handles:
        return None
    devices = {}
    for id in handles if ids is None else ids:
        with contextlib.suppress(nvml.NVMLError):
            # CUDA accepts any unique prefix of a UUID. A MIG instance is found only by its full UUID.
            by_uuid = (
                handle for handle in handles.values() if str(nvml.nvmlDeviceGetUUID(handle)).startswith(id)
            )
            handle = handles[id] if id in handles else next(by_uuid, None)
            devices[id] = GpuDevice(
                nvml, nvml.nvmlDeviceGetHandleByUUID(id) if handle is None else handle, id
            )
    return devices
