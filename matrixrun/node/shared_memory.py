"""Removes the shared memory that an attempt leaves behind, if it provably belonged to that attempt."""

import contextlib
import os
import time
from collections.abc import Collection
from pathlib import Path

from matrixrun.cell import processes
from matrixrun.cell.processes import SHM_FOLDER
from matrixrun.core.units import format_size

_CLONE_NEWNS = 0x20000
_MS_NOSUID, _MS_NODEV, _MS_BIND, _MS_REC, _MS_SLAVE = 2, 4, 4096, 16384, 1 << 19
_IPC_RMID = 0
_SYSTEM_V_TABLE = Path("/proc/sysvipc/shm")
_MAX_BIND_MOUNTS = 500


class SharedMemory:
    """Gives this process and its children a private /dev/shm, where mounting is permitted.

    Elsewhere a segment belongs to the attempt if it was created during the attempt, was seen in its process
    tree, and is unused once that tree is gone.
    """

    def __init__(self) -> None:
        self._started_at = int(time.time())
        self._existing = set(processes.shared_memory_files())
        self._is_private = _make_private(self._existing)
        self._inodes_seen: set[int] = set()
        self._pids_seen: set[int] = set()

    def observe(self, pids: Collection[int]) -> None:
        """Record the attempt's current processes, and the segments that they use."""
        self._pids_seen.update(pids)
        if not self._is_private and set(processes.shared_memory_files()) - self._existing:
            self._inodes_seen |= _inodes_in_use(pids)

    def clean_up(self) -> tuple[list[str], list[str]]:
        """Return descriptions of the removed segments, and of the doubtful ones that were kept.

        Call this once the process tree is gone.
        """
        removed, doubtful = self._remove_system_v_segments(), []
        new = {
            name: inode
            for name, inode in processes.shared_memory_files().items()
            if name not in self._existing
        }
        in_use = _inodes_in_use(processes.all_pids()) if new and not self._is_private else set()
        for name, inode in sorted(new.items()):
            path = SHM_FOLDER / name
            with contextlib.suppress(OSError):
                status = path.lstat()
                detail = f"{path} ({format_size(status.st_size)})"
                if self._is_private:
                    removed.append(detail)  # The mount disappears when the supervisor exits.
                elif inode in self._inodes_seen and inode not in in_use:
                    path.unlink()
                    removed.append(detail)
                elif status.st_uid == os.geteuid() and (inode in self._inodes_seen or inode not in in_use):
                    doubtful.append(detail)
        return removed, doubtful

    def _remove_system_v_segments(self) -> list[str]:
        removed = []
        with contextlib.suppress(OSError):
            for row in _SYSTEM_V_TABLE.read_bytes().splitlines()[1:]:
                fields = row.split()
                segment, length, creator, attached, changed_at = (int(fields[i]) for i in (1, 3, 4, 6, 13))
                is_leaked = creator in self._pids_seen and changed_at >= self._started_at - 1 and not attached
                if is_leaked and processes.libc.shmctl(segment, _IPC_RMID, None) == 0:
                    removed.append(f"System V segment {segment} ({format_size(length)})")
        return removed


def _make_private(existing: Collection[str]) -> bool:
    """Mount a new /dev/shm in a new mount namespace. Return False if that is not possible."""
    mount = processes.libc.mount
    if len(existing) > _MAX_BIND_MOUNTS or not SHM_FOLDER.is_dir() or processes.libc.unshare(_CLONE_NEWNS):
        return False
    if mount(None, b"/", None, _MS_REC | _MS_SLAVE, None):
        return False
    shared = os.open(SHM_FOLDER, os.O_RDONLY | os.O_DIRECTORY)
    try:
        capacity = os.statvfs(SHM_FOLDER)
        options = f"mode=1777,size={capacity.f_blocks * capacity.f_frsize}".encode()
        if mount(b"shm", bytes(SHM_FOLDER), b"tmpfs", _MS_NOSUID | _MS_NODEV, options):
            return False
        # People keep models and working folders in /dev/shm, so the existing entries must stay visible.
        for name in existing:
            source, target = Path(f"/proc/self/fd/{shared}", name), SHM_FOLDER / name
            with contextlib.suppress(OSError):
                if source.is_dir():
                    target.mkdir()
                else:
                    target.touch()
                mount(bytes(source), bytes(target), None, _MS_BIND | _MS_REC, None)
        return True
    finally:
        os.close(shared)


def _inodes_in_use(pids: Collection[int]) -> set[int]:
    """Return the inodes of the files in /dev/shm that the processes have mapped or open."""
    inodes = {inode for _, inode in processes.mapped_shared_memory(pids)}
    for pid in pids:
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if link.readlink().parent == SHM_FOLDER:
                        inodes.add(link.stat().st_ino)
    return inodes
