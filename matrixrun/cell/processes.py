"""This process's descendants, read from /proc. Nothing here signals any other process."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

_PR_SET_CHILD_SUBREAPER = 36
# A process in uninterruptible sleep, as in a GPU driver, outlives SIGKILL. The run must go on without it.
_UNKILLABLE_AFTER = 30.0

libc = ctypes.CDLL(None, use_errno=True)


class Process(NamedTuple):
    pid: int
    parent: int
    dead: bool
    born: int
    status: int

    @property
    def command(self) -> str:
        words = read(self.pid, "cmdline").replace(b"\0", b" ").strip() or read(self.pid, "comm").strip()
        if b" -m matrixrun.node.fork_server " in words:  # A warm cell has its fork server's command line.
            return "the cell's Python, or a fork of it"
        return " ".join(words.decode(errors="replace").split())[:160]


def become_subreaper() -> None:
    """From now on no descendant can leave this process's tree, whatever it does."""
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def process(pid: int) -> Process | None:
    fields = read(pid, "stat").rpartition(b")")[2].split()
    if len(fields) < 20:
        return None
    # A process whose main thread has ended shows as a zombie while its other threads run on.
    dead = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
    return Process(pid, int(fields[1]), dead, int(fields[19]), int(fields[49]) if len(fields) > 49 else 0)


def all_pids() -> list[int]:
    return [int(entry.name) for entry in os.scandir("/proc") if entry.name.isdigit()]


def descendants(root: int, spared: Collection[int] = ()) -> list[Process]:
    """Parents come before their children. The trees of `spared` are left out."""
    children: dict[int, list[Process]] = {}
    for each in filter(None, map(process, all_pids())):
        children.setdefault(each.parent, []).append(each)
    found = [each for each in children.pop(root, []) if each.pid not in spared]
    for each in found:
        found.extend(children.pop(each.pid, []))
    return found


def live_descendants(spared: Collection[int] = ()) -> list[Process]:
    return [each for each in descendants(os.getpid(), spared) if not each.dead]


def ancestors(pid: int) -> Iterator[int]:
    while pid > 1 and (found := process(pid)):
        yield pid
        pid = found.parent


def send(processes: Collection[Process], number: int) -> None:
    for each in processes:
        with contextlib.suppress(OSError):
            os.kill(each.pid, number)


def reap() -> tuple[dict[int, int], bool]:
    """The wait status of each child that has ended, and whether any child is left."""
    ended: dict[int, int] = {}
    try:
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = found[1]
    except ChildProcessError:
        return ended, False
    return ended, True


def kill_descendants(spared: Collection[int] = ()) -> list[Process]:
    """Kill until none lives, since one may fork while it is being killed. Returns the unkillable."""

    def all_dead() -> bool:
        send(left := live_descendants(spared), signal.SIGKILL)
        return not left

    return [] if wait_until(all_dead, _UNKILLABLE_AFTER) else live_descendants(spared)


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.002
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return True


class Signals:
    """Each of these signals becomes one byte to read from `reader`, in place of its usual effect."""

    def __init__(self, *numbers: int) -> None:
        self.reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, lambda *_: None)

    def take(self) -> set[int]:
        return set(os.read(self.reader, 512))

    def close(self) -> None:
        """For a fork. Python may no longer know the writer: from 3.12 on, asyncio unsets it in each fork."""
        signal.set_wakeup_fd(-1)
        os.close(self.reader)
        os.close(self._writer)


def detach() -> None:
    """Leave a stand-in as the starter's child, and go on in a session of one's own.

    Ray kills the direct children of a worker that exits, and a terminal signals a whole process group.
    What has to clean up after them must be out of the reach of both.
    """
    if child := os.fork():
        os.closerange(0, 1024)
        os.waitpid(child, 0)
        os._exit(0)
    os.setsid()
    # Ray blocks SIGINT in its processes, and a cell would inherit that.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def memory_of(processes: Collection[Process]) -> int:
    """Bytes in use, with pages that they share counted once."""
    sizes = (read(each.pid, "smaps_rollup").partition(b"\nPss:")[2].split(None, 1) for each in processes)
    return 1024 * sum(int(size[0]) for size in sizes if size)
