"""NVML for a machine without GPUs. Memory is files in $FAKE_GPUS, named GPU-PID-BYTES-LINGER.

As on a real card, memory counts while its process lives, and for LINGER seconds more.
With FAKE_PIDS=none it names no processes, as NVML in some containers.
"""

import contextlib
import os
import time
from pathlib import Path
from types import SimpleNamespace

GIB = 2**30
TOTAL = 80 * GIB
nvmlMemory_v2 = 2


class NVMLError(Exception):
    pass


def allocate(gib, linger=0, gpu=None, pid=None):
    gpu = os.environ["CUDA_VISIBLE_DEVICES"] if gpu is None else gpu
    if sum(size for _, size in _held(gpu)) + gib * GIB > TOTAL:
        raise RuntimeError(f"CUDA out of memory. Tried to allocate {gib}.00 GiB")
    path = _folder() / f"{gpu}-{pid or os.getpid()}-{gib * GIB}-{linger}"
    path.touch()
    return path


def _folder():
    return Path(os.environ["FAKE_GPUS"])


def _lives(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"


def _held(gpu):
    for path in _folder().glob(f"{gpu}-*"):
        _, pid, size, linger = map(int, path.name.split("-"))
        with contextlib.suppress(FileNotFoundError):
            if _lives(pid):
                os.utime(path)
            if _lives(pid) or time.time() < path.stat().st_mtime + linger:
                yield pid, size


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return int(os.environ.get("FAKE_COUNT", 1))


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetUUID(handle):
    return f"GPU-{_folder().stat().st_ino}-{handle}"


def nvmlDeviceGetName(handle):
    return os.environ.get("FAKE_NAME", "Fake H100")


def nvmlDeviceGetCudaComputeCapability(handle):
    return 9, 0


def nvmlDeviceGetMemoryInfo(handle, version=None):
    return SimpleNamespace(total=TOTAL, used=sum(size for _, size in _held(handle)))


def nvmlDeviceGetComputeRunningProcesses(handle):
    if os.environ.get("FAKE_PIDS") == "none":
        return []
    return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in _held(handle) if _lives(pid)]
