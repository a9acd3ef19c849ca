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
    """Return the number of cores that this process may use."""
    quota = _read_cgroup_limit("cpu.max") or [*_read_cgroup_limit("cpu/cpu.cfs_quota_us"), 100_000]
    allowed = len(os.sched_getaffinity(0))
    # With less than one core, cells of the default size still have to run.
    return max(1.0, min(allowed, quota[0] / quota[1])) if len(quota) == 2 else allowed


def memory() -> int:
    """Return the bytes of memory that this process may use."""
    limits = _read_cgroup_limit("memory.max") + _read_cgroup_limit("memory/memory.limit_in_bytes")
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def _read_cgroup_limit(name: str) -> list[int]:
    """Return the numbers in a cgroup file, or an empty list if it sets no limit."""
    try:
        words = Path("/sys/fs/cgroup", name).read_text().split()
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
