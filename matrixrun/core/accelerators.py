"""What differs between the values of `device`, and how a process is limited to some of a node's GPUs."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matrixrun.core.settings import Device

DEVICE_VARIABLE = "MATRIXRUN_DEVICE"
# libtpu needs the shape of a part of a host, by its number of chips.
_TPU_CHIP_BOUNDS = {1: "1,1,1", 2: "1,2,1"}


@dataclass(frozen=True)
class Accelerator:
    """One vendor's devices. The rest of matrixrun calls each of them a GPU."""

    name: str
    variable: str  # It lists the devices that a process may use.
    ray_resource: str
    tool: str  # The vendor's command that lists the devices.
    is_monitored: bool = False  # Whether matrixrun reads their memory use, without which none is shared.
    uses_torch_cuda: bool = False
    counts: tuple[int, ...] = ()  # The numbers of devices that a process can take. Empty means any.


# A run with no `device` uses the first of these that it finds.
ACCELERATORS: Mapping[Device, Accelerator] = {
    "cuda": Accelerator(
        "NVIDIA GPU", "CUDA_VISIBLE_DEVICES", "GPU", "nvidia-smi", is_monitored=True, uses_torch_cuda=True
    ),
    "rocm": Accelerator(
        "AMD GPU", "HIP_VISIBLE_DEVICES", "GPU", "amd-smi", is_monitored=True, uses_torch_cuda=True
    ),
    "xpu": Accelerator("Intel GPU", "ZE_AFFINITY_MASK", "GPU", "xpu-smi"),
    "npu": Accelerator("Ascend NPU", "ASCEND_RT_VISIBLE_DEVICES", "NPU", "npu-smi"),
    "hpu": Accelerator("Gaudi HPU", "HABANA_VISIBLE_MODULES", "HPU", "hl-smi"),
    "tpu": Accelerator("TPU", "TPU_VISIBLE_CHIPS", "TPU", "tpu-info", counts=(1, 2, 4, 8)),
}


def accelerator(device: Device | None) -> Accelerator:
    """Return the device's accelerator. With `device=cpu`, a cell that asks for GPUs gets NVIDIA's."""
    return ACCELERATORS[device if device and device != "cpu" else "cuda"]


def device_of(environ: Mapping[str, str]) -> Device:
    """Return the device of the attempt that has these variables."""
    return next((device for device in ACCELERATORS if device == environ.get(DEVICE_VARIABLE)), "cuda")


def parse_ids(text: str | None) -> list[str] | None:
    """Return the entries of a visibility variable, or None if it is unset."""
    if text is None:
        return None
    entries = (entry.strip() for entry in text.split(","))
    # CUDA and HIP stop reading at an empty or negative entry.
    return list(dict.fromkeys(itertools.takewhile(lambda entry: entry[:1] not in ("", "-"), entries)))


def attempt_gpus(environ: Mapping[str, str]) -> list[str]:
    """Return the ids of the GPUs of the attempt that has these variables."""
    return parse_ids(environ.get(accelerator(device_of(environ)).variable)) or []


def visibility_variables(device: Device | None, ids: Sequence[str]) -> dict[str, str]:
    """Return the variables that limit a process to these GPUs."""
    if device == "npu":
        ids = sorted(ids, key=lambda id: (len(id), id))  # CANN accepts ids only in ascending order.
    listed = ",".join(ids)
    # vLLM on ROCm refuses to start if the variables of CUDA and HIP differ.
    variables = {"CUDA_VISIBLE_DEVICES": listed if device == "rocm" else ""}
    variables[accelerator(device).variable] = listed
    if device == "tpu":
        variables["TPU_VISIBLE_DEVICES"] = listed
        if bounds := _TPU_CHIP_BOUNDS.get(len(ids)):
            variables |= {"TPU_CHIPS_PER_HOST_BOUNDS": bounds, "TPU_HOST_BOUNDS": "1,1,1"}
    return {**variables, DEVICE_VARIABLE: device or "cuda"}
