"""Finds a machine's GPUs through the module of their vendor."""

from collections.abc import Callable, Mapping

from matrixrun.core.accelerators import ACCELERATORS
from matrixrun.core.machine import Gpu
from matrixrun.core.settings import Device
from matrixrun.node.devices import amd, ascend, gaudi, intel, nvidia, tpu
from matrixrun.node.devices.interface import GpuScan

_SCANS: Mapping[Device, Callable[[Mapping[str, str]], GpuScan]] = {
    "cuda": nvidia.scan,
    "rocm": amd.scan,
    "xpu": intel.scan,
    "npu": ascend.scan,
    "hpu": gaudi.scan,
    "tpu": tpu.scan,
}


def scan_machine(environ: Mapping[str, str], device: Device | None) -> tuple[Device, GpuScan]:
    """Return the GPUs of this device. Without a device, return the first device that the machine has."""
    if device is None:
        for candidate in ACCELERATORS:
            if (scan := _SCANS[candidate](environ)).devices is not None:
                return candidate, scan
    device = device if device and device != "cpu" else "cuda"
    return device, _SCANS[device](environ)


def describe_machine(environ: Mapping[str, str]) -> dict[Device, tuple[list[str] | None, list[Gpu] | None]]:
    """Return each device's visible ids and its GPUs, in a form that can be sent to the runner."""
    scans = {device: scan(environ) for device, scan in _SCANS.items()}
    return {
        device: (
            scan.visible_ids,
            None if scan.devices is None else [card.gpu for card in scan.devices.values()],
        )
        for device, scan in scans.items()
    }
