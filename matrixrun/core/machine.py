"""The machines that cells run on, and what is known about where one runs."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """`id` is opaque: an entry of CUDA_VISIBLE_DEVICES. A logical slot has no name, and maybe no memory."""

    id: str
    memory: int | None = None
    name: str | None = None
    capability: str | None = None


@dataclass(frozen=True, kw_only=True)
class Node:
    name: str
    cpus: float
    memory: int
    gpus: tuple[Gpu, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What rules are judged against. `versions` is None, and `placed` false, while that is not known yet."""

    versions: Mapping[str, str] | None = None
    placed: bool = False
    gpu: Gpu | None = None
