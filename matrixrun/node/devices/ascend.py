"""Finds Ascend NPUs by their device files."""

from collections.abc import Mapping
from pathlib import Path

from matrixrun.core.accelerators import ACCELERATORS, parse_ids
from matrixrun.core.machine import Gpu
from matrixrun.node.devices.interface import GpuDevice, GpuScan, select_visible

_DEVICE_FILES = Path("/dev")


def scan(environ: Mapping[str, str]) -> GpuScan:
    files = sorted(
        (file.name for file in _DEVICE_FILES.glob("davinci[0-9]*")), key=lambda name: (len(name), name)
    )
    name = _chip_name() if files else None
    # CANN counts from 0, even in a container that was given only davinci4 and davinci5.
    devices = [GpuDevice(Gpu(id=str(number), name=name), file) for number, file in enumerate(files)]
    return select_visible(devices, parse_ids(environ.get(ACCELERATORS["npu"].variable)))


def _chip_name() -> str:
    try:
        import acl
    except ImportError:  # The module comes with CANN, which may be only in the cells' environment.
        return ACCELERATORS["npu"].name
    return acl.get_soc_name() or ACCELERATORS["npu"].name
