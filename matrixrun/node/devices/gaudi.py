"""Finds Gaudi HPUs through the files of their kernel driver."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from matrixrun.core.accelerators import ACCELERATORS, parse_ids
from matrixrun.core.machine import Gpu
from matrixrun.node.devices.interface import GpuDevice, GpuScan, select_visible

_DEVICE_FILES = Path("/dev/accel")
_SYSFS = Path("/sys/class/accel")


def scan(environ: Mapping[str, str]) -> GpuScan:
    """Return the HPUs by module id, which differs from the number of the device file."""
    devices = []
    # A container sees every HPU in sysfs, and has device files only for its own.
    for file in _DEVICE_FILES.glob("accel[0-9]*"):
        attributes = _SYSFS / file.name / "device"
        with contextlib.suppress(OSError):  # Other vendors' accelerators lack these attributes.
            module, name = ((attributes / key).read_text().strip() for key in ("module_id", "device_type"))
            devices.append(GpuDevice(Gpu(id=module, name=name), f"hpu-{module}"))
    devices.sort(key=lambda device: (len(device.gpu.id), device.gpu.id))
    return select_visible(devices, parse_ids(environ.get(ACCELERATORS["hpu"].variable)))
