"""NVML for a machine without GPUs. Memory is files in $FAKE_GPUS, named GPU-PID-BYTES-LINGER.

As on a real card, memory counts while its process lives, and for LINGER seconds more.
With FAKE_PIDS=none it names no processes, as NVML in some containers.
A file named error.GPU holds the code of the error that this GPU answers with.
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
    def __init__(self, value):
        super().__init__({3: "Not Supported", 15: "GPU is lost"}.get(value, "Unknown Error"))
        self.value = value


def fail(gpu, code=15):
    (_folder() / f"error.{gpu}").write_text(str(code))


def _raise_error(gpu, but=None):
    with contextlib.suppress(FileNotFoundError):
        if (code := int((_folder() / f"error.{gpu}").read_text() or 15)) != but:
            raise NVMLError(code)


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
    _raise_error("driver")


def nvmlDeviceGetCount():
    return int(os.environ.get("FAKE_COUNT", 1))


def nvmlDeviceGetHandleByIndex(index):
    _raise_error(index, but=3)
    return index


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(handle, slot):
    if str(slot) not in os.environ.get("FAKE_MIG_SLOTS", ""):
        raise NVMLError(6)
    return f"MIG-{handle}-{slot}"


def nvmlDeviceGetHandleByUUID(uuid):
    if not uuid.startswith("MIG-"):
        raise NVMLError(6)
    return uuid


def nvmlDeviceGetUUID(handle):
    if isinstance(handle, str):
        return handle
    return f"GPU-{_folder().stat().st_ino}-{handle}"


def nvmlDeviceGetName(handle):
    return os.environ.get("FAKE_NAME", "Fake H100")


def nvmlDeviceGetCudaComputeCapability(handle):
    return 9, 0


def nvmlDeviceGetMemoryInfo(handle, version=None):
    _raise_error(handle)
    total = 10 * GIB if isinstance(handle, str) else TOTAL
    return SimpleNamespace(total=total, used=sum(size for _, size in _held(handle)))


def nvmlDeviceGetComputeRunningProcesses(handle):
    if os.environ.get("FAKE_PIDS") == "none":
        return []
    return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in _held(handle) if _lives(pid)]
