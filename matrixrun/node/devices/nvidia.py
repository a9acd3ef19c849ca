"""What this machine has: cores, memory and GPUs. The one home of NVML."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from matrixrun.core.machine import Gpu


@dataclass(frozen=True)
class MemoryReading:
    """Bytes in use, in all and by process. In a container the pids may be the host's, or missing."""

    used: int
    by_pid: Mapping[int, int]


class GpuDevice:
    """A real GPU."""

    def __init__(self, nvml: Any, handle: Any, id: str) -> None:
        self._nvml, self._handle = nvml, handle
        self.uuid = str(nvml.nvmlDeviceGetUUID(handle))
        try:
            capability = "{}.{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(handle))
        except nvml.NVMLError:
            capability = None
        memory = self._memory()
        name = str(nvml.nvmlDeviceGetName(handle))
        self.gpu = Gpu(id=id, memory=memory.total if memory else None, name=name, capability=capability)

    def read(self) -> MemoryReading | None:
        """None where NVML does not tell, as for a GPU that shares the host's memory."""
        if not (memory := self._memory()):
            return None
        try:
            holders = self._nvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
        except self._nvml.NVMLError:
            holders = []
        return MemoryReading(memory.used, {each.pid: each.usedGpuMemory or 0 for each in holders})

    def _memory(self) -> Any:
        # Only the second version leaves the driver's own reserve out of `used`.
        for options in ({"version": self._nvml.nvmlMemory_v2}, {}):
            with contextlib.suppress(self._nvml.NVMLError):
                return self._nvml.nvmlDeviceGetMemoryInfo(self._handle, **options)
        return None


def visible_ids(environ: Mapping[str, str]) -> list[str] | None:
    """The entries of CUDA_VISIBLE_DEVICES, or None where it is unset. CUDA stops reading at -1."""
    if "CUDA_VISIBLE_DEVICES" not in environ:
        return None
    ids = [entry.strip() for entry in environ["CUDA_VISIBLE_DEVICES"].split(",")] + [""]
    return list(dict.fromkeys(ids[: next(i for i, entry in enumerate(ids) if entry[:1] in ("", "-"))]))


def find_gpus(ids: list[str] | None) -> dict[str, GpuDevice] | None:
    """The GPUs with these ids, or all of them. None on a machine that has none."""
    try:
        import pynvml as nvml

        nvml.nvmlInit()
        handles = {str(i): nvml.nvmlDeviceGetHandleByIndex(i) for i in range(nvml.nvmlDeviceGetCount())}
    except Exception:  # No module, no driver and no rights all mean the same here.
        return None
    if not handles:
        return None
    cards = {}
    for id in handles if ids is None else ids:
        with contextlib.suppress(nvml.NVMLError):
            # CUDA takes any unique start of a UUID. A MIG instance is found only by its whole one.
            by_uuid = (each for each in handles.values() if str(nvml.nvmlDeviceGetUUID(each)).startswith(id))
            handle = handles[id] if id in handles else next(by_uuid, None)
            cards[id] = GpuDevice(nvml, nvml.nvmlDeviceGetHandleByUUID(id) if handle is None else handle, id)
    return cards
