"""Finds Intel GPUs through dpctl, as Ray does."""

from collections.abc import Mapping

from matrixrun.core.accelerators import ACCELERATORS, parse_ids
from matrixrun.core.machine import Gpu
from matrixrun.node.devices.interface import GpuDevice, GpuScan, select_visible


def scan(environ: Mapping[str, str]) -> GpuScan:
    # Level Zero reads an empty mask as no mask.
    ids = parse_ids(environ.get(ACCELERATORS["xpu"].variable) or None)
    try:
        import dpctl

        found = dpctl.get_devices(backend="level_zero", device_type="gpu")
    except Exception:  # A missing module or runtime means no GPUs.
        found = []
    # dpctl lists only the GPUs that the mask leaves, and does not give their numbers.
    numbers = ids or [str(number) for number in range(len(found))]
    devices = [
        GpuDevice(Gpu(id=id, memory=device.global_mem_size, name=device.name), f"xpu-{id}")
        for id, device in zip(numbers, found, strict=False)
    ]
    return select_visible(devices, ids)
