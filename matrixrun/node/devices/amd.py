"""Finds AMD GPUs and reads their memory use. No other module uses AMD SMI."""

import contextlib
import io
from collections.abc import Mapping
from typing import Any

from matrixrun.core.accelerators import ACCELERATORS, parse_ids
from matrixrun.core.machine import Gpu
from matrixrun.node.devices.interface import GpuDevice, GpuLost, GpuScan, MemoryReading


class AmdGpu(GpuDevice):
    """A GPU or one partition of it, with its AMD SMI handle."""

    def __init__(self, smi: Any, handle: Any, id: str) -> None:
        self._smi, self._handle = smi, handle
        asic = smi.amdsmi_get_gpu_asic_info(handle)
        memory = smi.amdsmi_get_gpu_memory_total(handle, smi.AmdSmiMemoryType.VRAM)
        gpu = Gpu(
            id=id, memory=memory, name=asic["market_name"], capability=asic.get("target_graphics_version")
        )
        # The partitions of one GPU may share a UUID, but each has its own PCI function.
        super().__init__(gpu, f"rocm-{smi.amdsmi_get_gpu_device_bdf(handle)}")

    def read(self) -> MemoryReading:
        smi = self._smi
        try:
            used = smi.amdsmi_get_gpu_memory_usage(self._handle, smi.AmdSmiMemoryType.VRAM)
        except smi.AmdSmiException as error:
            raise GpuLost(_one_line(error)) from error
        try:
            holders = smi.amdsmi_get_gpu_process_list(self._handle)
        except smi.AmdSmiException:
            holders = []
        # AMD SMI also lists processes that have opened the driver and hold nothing on this GPU.
        by_pid = {holder["pid"]: size for holder in holders if (size := holder["memory_usage"]["vram_mem"])}
        return MemoryReading(used, by_pid)


def scan(environ: Mapping[str, str]) -> GpuScan:
    """Open the visible GPUs. A GPU that fails does not affect the others."""
    runtime_ids = parse_ids(environ.get("ROCR_VISIBLE_DEVICES"))
    # HIP also obeys CUDA's variable. SLURM sets that one and ROCR's alike, which would filter twice.
    cuda_ids = environ.get("CUDA_VISIBLE_DEVICES") if runtime_ids is None else None
    ids = parse_ids(environ.get(ACCELERATORS["rocm"].variable, cuda_ids))
    try:
        # Without ROCm's library the import prints to standard output, where a command's JSON goes.
        with contextlib.redirect_stdout(io.StringIO()):
            import amdsmi as smi

        smi.amdsmi_init()
        handles = smi.amdsmi_get_processor_handles()
    except Exception:  # A missing module, library or driver means no GPUs.
        handles = []
    if not handles:
        return GpuScan(visible_ids=ids)
    by_id = _by_hip_id(smi, handles, runtime_ids)
    devices: dict[str, GpuDevice] = {}
    faults = {}
    for id in filter(by_id.__contains__, by_id if ids is None else ids):
        try:
            devices[id] = AmdGpu(smi, by_id[id], id)
        except smi.AmdSmiException as error:
            faults[id] = _one_line(error)
    return GpuScan(devices, faults, ids)


def _by_hip_id(smi: Any, handles: list[Any], runtime_ids: list[str] | None) -> dict[str, Any]:
    """Number the GPUs as HIP does: in an order of its own, and within those that ROCR's variable leaves."""
    by_number, by_uuid = {}, {}
    for index, handle in enumerate(handles):
        info = {"hip_id": index, "hip_uuid": None}
        # Before ROCm 6.4 there is no such function, and only AMD SMI's own order is known.
        with contextlib.suppress(AttributeError, smi.AmdSmiException):
            info = smi.amdsmi_get_gpu_enumeration_info(handle)
        by_number[str(info["hip_id"])] = by_uuid[str(info["hip_uuid"])] = handle
    if runtime_ids is None:
        return {id: by_number[id] for id in sorted(by_number, key=lambda id: (len(id), id))}
    known = by_number | by_uuid
    return {str(number): known[id] for number, id in enumerate(runtime_ids) if id in known}


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
