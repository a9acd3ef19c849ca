"""The host's CPU and memory, within the limits of its container or job."""

import functools
import os
import re
from pathlib import Path

from matrixrun.core.plural import plural

_CGROUP_MOUNT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


@functools.cache
def processor() -> str:
    """Return the CPU's architecture and instruction sets, for which C++ kernels are compiled."""
    features = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{os.uname().machine}{features[1] if features else ''}"


@functools.cache
def description() -> str:
    """Describe the processor, on which the timings of a cell without a GPU depend."""
    model = re.search(r"^model name\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{plural(cores(), 'core')} of {' '.join(model[1].split()) if model else os.uname().machine}"


def cores() -> float:
    """Return the number of cores that this process may use."""
    limits: list[float] = [len(os.sched_getaffinity(0))]
    for group in _cgroups("cpu"):
        quota = _read_limit(group / "cpu.max") or [
            *_read_limit(group / "cpu.cfs_quota_us"),
            *_read_limit(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:
            limits.append(quota[0] / quota[1])
    # With less than one core, cells of the default size still have to run.
    return max(min(limits), 1.0)


def memory() -> int:
    """Return the bytes of memory that this process may use."""
    files = (group / name for group in _cgroups("memory") for name in ("memory.max", "memory.limit_in_bytes"))
    limits = [limit for file in files for limit in _read_limit(file)]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def _cgroups(controller: str) -> list[Path]:
    """Return the folders of this process's cgroups and of their ancestors, whose limits all apply."""
    # Version 2 has one tree and names no controller. Version 1 has a tree for each controller.
    mounts = {"": _CGROUP_MOUNT, controller: _CGROUP_MOUNT / controller}
    groups = list(mounts.values())
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for name in mounts.keys() & controllers.split(","):
            groups += [mounts[name] / group for group in (own, *own.parents)]
    return groups


def _read_limit(file: Path) -> list[int]:
    """Return the numbers in a cgroup file, or an empty list if it sets no limit."""
    words = _read(file).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
