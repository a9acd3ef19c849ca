"""Describes this machine as nodes, from its hardware and the `cluster.*` settings."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from matrixrun.core.accelerators import accelerator
from matrixrun.core.errors import RunError
from matrixrun.core.machine import Gpu, Node
from matrixrun.core.settings import Device, Settings
from matrixrun.node.devices import host
from matrixrun.node.devices.interface import ALL_GPUS, GpuDevice
from matrixrun.node.devices.vendors import scan_machine


@dataclass(frozen=True)
class LocalMachine:
    """The GPUs of the machine that the runner is on."""

    visible_ids: list[str] | None  # From the device's visibility variable. None if that is unset.
    devices: dict[str, GpuDevice] | None  # The visible GPUs by id. None if the machine has no GPU.
    faults: dict[str, str] = field(default_factory=dict)  # The error for each visible GPU that is lost.
    device: Device = "cuda"

    @classmethod
    def detect(cls, device: Device | None = None) -> "LocalMachine":
        device, scan = scan_machine(os.environ, device)
        return cls(scan.visible_ids, scan.devices, scan.faults, device)

    def describe_faults(self) -> list[str]:
        driver = f"The {accelerator(self.device).name} driver"
        return [
            f"{driver if id == ALL_GPUS else f'GPU {id}'} does not answer ({fault})"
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
        # With no hardware, the visible ids are logical GPUs, which `device` or `cluster.gpus` uses.
        logical = [Gpu(id=id) for id in self.visible_ids or ()] if self.devices is None else []
        count = cluster.gpus
        if count is None:
            count = {"cpu": 0, None: len(real)}.get(settings.device, len(real or logical))
        gpus = (real or logical)[:count]
        can_simulate = not to_run or (self.devices is None and not logical)
        if can_simulate and len(gpus) < count:
            gpus = [Gpu(id=str(number), memory=real[0].memory if real else None) for number in range(count)]
        uses_real_gpus = to_run and real and gpus
        declared_types = () if uses_real_gpus else cluster.gpu_types or ()
        types: list[tuple[str, ...]] = [(name,) for name in declared_types] or [common_name(gpus or real)]
        gpus_by_node = [gpus] * (cluster.nodes or len(types))
        if uses_real_gpus:
            gpus_by_node = _divide(real, cluster.nodes or 1, cluster.gpus)
        if cluster.gpu_memory:
            size = cluster.gpu_memory
            gpus_by_node = [[with_memory(gpu, size, to_run) for gpu in own] for own in gpus_by_node]
        node_count = len(gpus_by_node)
        names = [socket.gethostname()] if node_count == 1 else [f"node-{n}" for n in range(node_count)]
        cpus, memory = cluster.cpus or host.cores(), cluster.memory or host.memory()
        return tuple(
            Node(
                name=name,
                cpus=cpus,
                memory=memory,
                gpus=tuple(gpus_by_node[number]),
                device=self.device,
                gpu_types=types[number % len(types)] if gpus else (),
            )
            for number, name in enumerate(names)
        )


def _divide(gpus: list[Gpu], nodes: int, per_node: int | None) -> list[list[Gpu]]:
    """Give each logical node GPUs of its own. There are fewer nodes if the machine has too few GPUs."""
    size = min(per_node or max(len(gpus) // nodes, 1), len(gpus))
    return [gpus[number * size : (number + 1) * size] for number in range(min(nodes, len(gpus) // size))]


def common_name(gpus: Sequence[Gpu]) -> tuple[str, ...]:
    """Return the name of the GPUs as a tuple of one, or an empty tuple unless they all have that name."""
    names = {gpu.name for gpu in gpus}
    return tuple(filter(None, names)) if len(names) == 1 else ()


def with_memory(gpu: Gpu, memory: int, to_run: bool) -> Gpu:
    """Apply `cluster.gpu_memory`. In a run, it cannot exceed the GPU's real memory."""
    return replace(gpu, memory=min(memory, gpu.memory) if to_run and gpu.memory else memory)


def choose_device(settings: Settings, nodes: tuple[Node, ...]) -> Device:
    return settings.device or next((node.device for node in nodes if node.gpus), "cpu")
