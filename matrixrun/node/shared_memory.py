"""Shared memory that an attempt leaves behind. Only what it provably owned is removed."""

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
_MAX_BOUND = 500


class SharedMemory:
    """Gives this process and its children a /dev/shm of their own where that is permitted.

    Elsewhere a segment is the attempt's if it was made meanwhile, was seen in its tree, and is in use by
    nobody once that tree is gone.
    """

    def __init__(self) -> None:
        self._began = int(time.time())
        self._before = set(processes.shared_memory_files())
        self._private = _make_private(self._before)
        self._inodes_seen: set[int] = set()
        self._pids_seen: set[int] = set()

    def observe(self, pids: Collection[int]) -> None:
        self._pids_seen.update(pids)
        if not self._private and set(processes.shared_memory_files()) - self._before:
            self._inodes_seen |= _inodes_in_use(pids)

    def clean(self) -> tuple[list[str], list[str]]:
        """Call once the tree is gone. Describes what was removed, and what may be the attempt's but stays."""
        removed, doubtful = self._clean_system_v(), []
        new = {
            name: inode for name, inode in processes.shared_memory_files().items() if name not in self._before
        }
        in_use = _inodes_in_use(processes.all_pids()) if new and not self._private else set()
        for name, inode in sorted(new.items()):
            path = SHM_FOLDER / name
            with contextlib.suppress(OSError):
                found = path.lstat()
                detail = f"{path} ({format_size(found.st_size)})"
                if self._private:
                    removed.append(detail)  # It goes with the file system, when the supervisor exits.
                elif inode in self._inodes_seen and inode not in in_use:
                    path.unlink()
                    removed.append(detail)
                elif found.st_uid == os.geteuid() and (inode in self._inodes_seen or inode not in in_use):
                    doubtful.append(detail)
        return removed, doubtful

    def _clean_system_v(self) -> list[str]:
        removed = []
        with contextlib.suppress(OSError):
            for row in Path("/proc/sysvipc/shm").read_bytes().splitlines()[1:]:
                fields = row.split()
                segment, length, creator, users, changed = (int(fields[i]) for i in (1, 3, 4, 6, 13))
                ours = creator in self._pids_seen and changed >= self._began - 1 and not users
                if ours and processes.libc.shmctl(segment, _IPC_RMID, None) == 0:
                    removed.append(f"System V segment {segment} ({format_size(length)})")
        return removed


def _make_private(existing: Collection[str]) -> bool:
    mount = processes.libc.mount
    if len(existing) > _MAX_BOUND or not SHM_FOLDER.is_dir() or processes.libc.unshare(_CLONE_NEWNS):
        return False
    if mount(None, b"/", None, _MS_REC | _MS_SLAVE, None):
        return False
    shared = os.open(SHM_FOLDER, os.O_RDONLY | os.O_DIRECTORY)
    try:
        room = os.statvfs(SHM_FOLDER)
        options = f"mode=1777,size={room.f_blocks * room.f_frsize}".encode()
        if mount(b"shm", bytes(SHM_FOLDER), b"tmpfs", _MS_NOSUID | _MS_NODEV, options):
            return False
        # People keep models and working folders in /dev/shm, so what was there stays in sight.
        for name in existing:
            source, target = Path(f"/proc/self/fd/{shared}", name), SHM_FOLDER / name
            with contextlib.suppress(OSError):
                target.mkdir() if source.is_dir() else target.touch()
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
