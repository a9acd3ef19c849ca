"""AMD SMI for a machine without GPUs, with the functions and results of amdsmi 7.0.

Memory is that of the fake NVML beside this folder, by HIP id. As on real machines, AMD SMI's order of the
GPUs is not HIP's: here it is the reverse.
"""

import enum
import importlib.util
from pathlib import Path

_spec = importlib.util.spec_from_file_location("cards", Path(__file__).parents[1] / "fake_gpus/pynvml.py")
cards = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(cards)

AmdSmiMemoryType = enum.IntEnum("AmdSmiMemoryType", "VRAM VIS_VRAM GTT", start=0)


class AmdSmiException(Exception):
    pass


def _memory(handle, mem_type):
    assert mem_type is AmdSmiMemoryType.VRAM
    try:
        return cards.nvmlDeviceGetMemoryInfo(handle)
    except cards.NVMLError:
        raise AmdSmiException("Error code:\n\t12 | AMDSMI_STATUS_IO - I/O Error") from None


def amdsmi_init():
    pass


def amdsmi_get_processor_handles():
    return list(reversed(range(cards.nvmlDeviceGetCount())))


def amdsmi_get_gpu_enumeration_info(handle):
    return {
        "drm_render": 128,
        "drm_card": 1,
        "hsa_id": handle + 2,
        "hip_id": handle,
        "hip_uuid": f"GPU-a{handle}",
    }


def amdsmi_get_gpu_device_bdf(handle):
    return f"{cards._folder().stat().st_ino}:{handle:02}:00.0"


def amdsmi_get_gpu_asic_info(handle):
    return {"market_name": "AMD Instinct MI300X", "device_id": "0x74a1", "target_graphics_version": "gfx942"}


def amdsmi_get_gpu_memory_total(handle, mem_type):
    return _memory(handle, mem_type).total


def amdsmi_get_gpu_memory_usage(handle, mem_type):
    return _memory(handle, mem_type).used


def amdsmi_get_gpu_process_list(handle):
    sizes = [(held.pid, held.usedGpuMemory) for held in cards.nvmlDeviceGetComputeRunningProcesses(handle)]
    return [
        {
            "name": "N/A",
            "pid": pid,
            "mem": size,
            "memory_usage": {"gtt_mem": 0, "cpu_mem": 0, "vram_mem": size},
        }
        for pid, size in sizes
    ]
