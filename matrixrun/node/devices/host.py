"""The host's CPU and memory, within the limits of its container."""

import functools
import os
import re
from pathlib import Path


@functools.cache
def processor() -> str:
    """Return the CPU's architecture and instruction sets, for which C++ kernels are compiled."""
    features = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{os.uname().machine}{features[1] if features else ''}"


def cores() -> float:
    quota = _control_group("cpu.max") or [*_control_group("cpu/cpu.cfs_quota_us"), 100_000]
    allowed = len(os.sched_getaffinity(0))
    # With less than one core, cells of the default size still have to run.
    return max(1.0, min(allowed, quota[0] / quota[1])) if len(quota) == 2 else allowed


def memory() -> int:
    limits = _control_group("memory.max") + _control_group("memory/memory.limit_in_bytes")
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def _control_group(name: str) -> list[int]:
    """A container's limit, or nothing where there is none."""
    try:
        words = Path("/sys/fs/cgroup", name).read_text().split()
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
