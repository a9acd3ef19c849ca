"""The nodes and GPUs that cells run on, and what is known about a cell's placement."""

from collections.abc import Mapping
from dataclasses import dataclass

from matrixrun.core.settings import Device


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """One GPU. A logical GPU, which stands for no real device, has no name and may have no memory."""

    id: str  # An opaque entry of the vendor's visibility variable, such as CUDA_VISIBLE_DEVICES.
    memory: int | None = None
    name: str | None = None
    capability: str | None = None


@dataclass(frozen=True, kw_only=True)
class Node:
    """One machine, with its host memory in bytes."""

    name: str
    cpus: float
    memory: int
    gpus: tuple[Gpu, ...] = ()
    device: Device = "cuda"  # The device of its GPUs.
    gpu_types: tuple[str, ...] = ()  # The names that hold for all of its GPUs: Ray's, and the vendor's.


@dataclass(frozen=True, kw_only=True)
class Facts:
    """The package versions and the hardware that rules are evaluated against."""

    versions: Mapping[str, str] | None = None  # None until they are known.
    placed: bool = False  # Whether the cell has a node yet. Until then, its GPU is unknown.
    gpu: Gpu | None = None
