"""What each vendor's module provides: `scan(environ)`, which returns the GPUs that these variables show."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from matrixrun.core.machine import Gpu

ALL_GPUS = "all"


class GpuLost(Exception):
    """Raised if a GPU no longer answers. The message is the vendor's."""


@dataclass(frozen=True)
class MemoryReading:
    """The bytes of a GPU that are in use."""

    used: int
    by_pid: Mapping[int, int]  # In a container, the pids may be the host's, or missing.


class GpuDevice:
    """A real GPU. A vendor whose memory use can be read overrides `read`."""

    def __init__(self, gpu: Gpu, uuid: str) -> None:
        self.gpu = gpu
        self.uuid = uuid  # All runs on the machine agree on it, whatever their visibility variables.

    def read(self) -> MemoryReading | None:
        """Return the memory in use, or None if there is never a figure for this GPU. Raises `GpuLost`."""
        return None

    def size_unknown_to_engines(self) -> int | None:
        """Return the GPU's bytes, if an engine that asks the vendor's library would not get them."""
        return None


@dataclass(frozen=True)
class GpuScan:
    """A machine's visible GPUs of one vendor, by id."""

    devices: dict[str, GpuDevice] | None = None  # The GPUs that work. None on a machine without any.
    faults: dict[str, str] = field(default_factory=dict)  # The error for the others, or for `ALL_GPUS`.
    visible_ids: list[str] | None = None  # From the visibility variable. None if that is unset.


def select_visible(devices: list[GpuDevice], ids: list[str] | None) -> GpuScan:
    """Return the scan of a machine that has these devices, and shows those with these ids."""
    by_id = {device.gpu.id: device for device in devices}
    visible = by_id if ids is None else {id: by_id[id] for id in ids if id in by_id}
    return GpuScan(visible if devices else None, visible_ids=ids)
