"""Describes this machine as nodes, from its hardware and the `cluster.*` settings."""

import os
import socket
from dataclasses import dataclass, field, replace

from matrixrun.core.errors import RunError
from matrixrun.core.machine import Gpu, Node
from matrixrun.core.settings import Device, Settings
from matrixrun.node.devices import host, nvidia


@dataclass(frozen=True)
class LocalMachine:
    """The GPUs of the machine that the runner is on."""

    visible_ids: list[str] | None  # From CUDA_VISIBLE_DEVICES. None if that is unset.
    devices: dict[str, nvidia.GpuDevice] | None  # The visible GPUs by id. None if the machine has no GPU.
    faults: dict[str, str] = field(default_factory=dict)  # NVML's error for each visible GPU that is lost.

    @classmethod
    def detect(cls) -> "LocalMachine":
        ids = nvidia.visible_ids(os.environ)
        scan = nvidia.scan_gpus(ids)
        return cls(ids, scan.devices, scan.faults)

    def describe_faults(self) -> list[str]:
        return [
            f"{'The NVIDIA driver' if id == nvidia.ALL_GPUS else f'GPU {id}'} does not answer ({fault})"
            for id, fault in self.faults.items()
        ]

    def nodes(self, settings: Settings, *, to_run: bool) -> tuple[Node, ...]:
        """Return the nodes to plan for. With `to_run`, the settings cannot add to the real GPUs."""
        cluster = settings.cluster
        real = [device.gpu for device in (self.devices or {}).values()]
        needs_real_gpus = settings.device != "cpu" and (cluster.gpus is None or (to_run and cluster.gpus))
        if self.faults and not real and needs_real_gpus:
            faults = "; ".join(self.describe_faults())
            raise RunError(f"no GPU of this machine works: {faults}. To run on the CPU, set device=cpu.")
        # With no hardware, the visible ids are logical GPUs, which `device=cuda` or `cluster.gpus` uses.
        logical = [Gpu(id=id) for id in self.visible_ids or ()] if self.devices is None else []
        count = cluster.gpus
        if count is None:
            count = {"cpu": 0, "cuda": len(real or logical), None: len(real)}[settings.device]
        gpus = (real or logical)[:count]
        can_simulate = not to_run or (self.devices is None and not logical)
        if can_simulate and len(gpus) < count:
            gpus = [Gpu(id=str(number), memory=real[0].memory if real else None) for number in range(count)]
        if cluster.gpu_memory:
            gpus = [with_memory(gpu, cluster.gpu_memory, to_run) for gpu in gpus]
        node_count = 1 if to_run and real and gpus else cluster.nodes or 1
        names = [socket.gethostname()] if node_count == 1 else [f"node-{n}" for n in range(node_count)]
        cpus, memory = cluster.cpus or host.cores(), cluster.memory or host.memory()
        return tuple(Node(name=name, cpus=cpus, memory=memory, gpus=tuple(gpus)) for name in names)


def with_memory(gpu: Gpu, memory: int, to_run: bool) -> Gpu:
    """Apply `cluster.gpu_memory`. In a run, it cannot exceed the GPU's real memory."""
    return replace(gpu, memory=min(memory, gpu.memory) if to_run and gpu.memory else memory)


def choose_device(settings: Settings, nodes: tuple[Node, ...]) -> Device:
    return settings.device or ("cuda" if any(node.gpus for node in nodes) else "cpu")
