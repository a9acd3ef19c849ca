"""This machine as nodes: what it has, or what `cluster.*` says that it has."""

import os
import socket
from dataclasses import dataclass

from matrixrun.core.machine import Gpu, Node
from matrixrun.core.settings import Device, Settings
from matrixrun.node.devices import host, nvidia


@dataclass(frozen=True)
class LocalMachine:
    """`cards` are its real GPUs, less those that CUDA_VISIBLE_DEVICES hides; None if it has none at all."""

    ids: list[str] | None
    cards: dict[str, nvidia.GpuDevice] | None

    @classmethod
    def detect(cls) -> "LocalMachine":
        ids = nvidia.visible_ids(os.environ)
        return cls(ids, nvidia.find_gpus(ids))

    def nodes(self, settings: Settings, *, to_run: bool) -> tuple[Node, ...]:
        """A plan may be for any hardware. A run uses real GPUs where there are any, and only visible ones."""
        cluster = settings.cluster
        real = [card.gpu for card in (self.cards or {}).values()]
        # Without hardware, the inherited ids are logical slots, if anything says that GPUs are meant.
        slots = [Gpu(id=id) for id in self.ids or ()] if self.cards is None else []
        count = cluster.gpus
        if count is None:
            count = {"cpu": 0, "cuda": len(real or slots), None: len(real)}[settings.device]
        gpus = (real or slots)[:count]
        if not (to_run and (self.cards is not None or slots)) and len(gpus) < count:
            gpus = [Gpu(id=str(number), memory=real[0].memory if real else None) for number in range(count)]
        if cluster.gpu_memory:
            gpus = [with_memory(gpu, cluster.gpu_memory, to_run) for gpu in gpus]
        count = 1 if to_run and real and gpus else cluster.nodes or 1
        names = [socket.gethostname()] if count == 1 else [f"node-{number}" for number in range(count)]
        cpus, memory = cluster.cpus or host.cores(), cluster.memory or host.memory()
        return tuple(Node(name=name, cpus=cpus, memory=memory, gpus=tuple(gpus)) for name in names)


def with_memory(gpu: Gpu, memory: int, to_run: bool) -> Gpu:
    most = min(memory, gpu.memory) if to_run and gpu.memory else memory
    return Gpu(id=gpu.id, memory=most, name=gpu.name, capability=gpu.capability)


def choose_device(settings: Settings, nodes: tuple[Node, ...]) -> Device:
    return settings.device or ("cuda" if any(node.gpus for node in nodes) else "cpu")
