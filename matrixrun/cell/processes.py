"""Inspects, waits for and kills processes, and finds their shared memory. It reads Linux's /proc."""

import contextlib
import ctypes
import io
import os
import re
import signal
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess
    from subprocess import Popen

SHM_FOLDER = Path("/dev/shm")

_PR_SET_CHILD_SUBREAPER = 36
# A process in uninterruptible sleep, as in a GPU driver, survives SIGKILL. The run must go on without it.
_KILL_TIMEOUT = 30.0

libc = ctypes.CDLL(None, use_errno=True)


class Process(NamedTuple):
    """A snapshot of one process."""

    pid: int
    parent: int
    dead: bool  # The process has exited, and has not been reaped yet.
    start_time: int  # In clock ticks since boot. It distinguishes processes that reuse a pid.
    status: int  # The wait status, once it is dead.
    stopped: bool = False  # By a signal or a debugger.
    cpu_time: int = 0  # In clock ticks.
    children_cpu_time: int = 0  # That of the children that it has reaped.

    @property
    def command(self) -> str:
        """The command line, shortened for a report."""
        line = read_proc_file(self.pid, "cmdline").replace(b"\0", b" ").strip()
        if b" -m matrixrun.node.fork_server " in line:  # A warm cell has its fork server's command line.
            return "the cell's Python, or a fork of it"
        line = line or read_proc_file(self.pid, "comm")
        return " ".join(line.decode(errors="replace").split())[:160]


def read_proc_file(pid: int, name: str) -> bytes:
    """Return the content of /proc/PID/NAME, or no bytes if it cannot be read."""
    try:
        with io.FileIO(f"/proc/{pid}/{name}") as file:
            return file.readall()
    except OSError:
        return b""


def get_process(pid: int) -> Process | None:
    fields = read_proc_file(pid, "stat").rpartition(b")")[2].split()
    if len(fields) < 20:
        return None
    state, threads = fields[0], int(fields[17])
    return Process(
        pid,
        parent=int(fields[1]),
        # A process whose main thread has ended shows as a zombie while its other threads still run.
        dead=state in (b"Z", b"X") and threads <= 1,
        start_time=int(fields[19]),
        status=int(fields[49]) if len(fields) > 49 else 0,
        stopped=state in (b"T", b"t"),
        cpu_time=int(fields[11]) + int(fields[12]),
        children_cpu_time=int(fields[13]) + int(fields[14]),
    )


def all_pids() -> list[int]:
    return [int(entry.name) for entry in os.scandir("/proc") if entry.name.isdigit()]


def descendants(root: int, exclude: Collection[int] = ()) -> list[Process]:
    """Return the tree below `root`, parents first, without the children in `exclude` and their trees."""
    children: dict[int, list[Process]] = {}
    for process in filter(None, map(get_process, all_pids())):
        children.setdefault(process.parent, []).append(process)
    tree = [child for child in children.pop(root, []) if child.pid not in exclude]
    for process in tree:
        tree.extend(children.pop(process.pid, []))
    return tree


def live_descendants(exclude: Collection[int] = ()) -> list[Process]:
    """Return this process's descendants that have not exited."""
    return [process for process in descendants(os.getpid(), exclude) if not process.dead]


def ancestors(pid: int) -> Iterator[int]:
    """Yield `pid`, its parent, and so on, up to but not including init."""
    while pid > 1 and (process := get_process(pid)):
        yield pid
        pid = process.parent


def memory_usage(processes: Iterable[Process]) -> int:
    """Return the bytes that the processes use, counting each page that they share once."""
    sizes = (re.search(rb"\nPss: *(\d+)", read_proc_file(pid, "smaps_rollup")) for pid, *_ in processes)
    return 1024 * sum(int(size[1]) for size in sizes if size)


def shared_memory_files() -> dict[str, int]:
    """Return the inode of each entry of /dev/shm, by name."""
    try:
        with os.scandir(SHM_FOLDER) as entries:
            return {entry.name: entry.inode() for entry in entries}
    except OSError:
        return {}


def mapped_shared_memory(pids: Iterable[int], pattern: str = "") -> set[tuple[str, int]]:
    """Return the name and inode of each mapped file of /dev/shm whose name starts with the regex `pattern`.

    Only the inode identifies a semaphore, because it is mapped under a temporary name.
    """
    mapping = re.compile(rf" (\d+) +{SHM_FOLDER}/((?:{pattern}).*)", re.MULTILINE)
    found = set()
    for pid in pids:
        for line in read_proc_file(pid, "maps").splitlines():
            if b" /dev/shm/" in line and (match := mapping.search(os.fsdecode(line))):
                found.add((match[2], int(match[1])))
    return found


def become_subreaper() -> None:
    """Adopt orphaned descendants from now on, so that none of them can leave this process's tree."""
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def daemonize() -> None:
    """Continue in a fork that has its own session. The original process only waits for that fork.

    Ray kills the direct children of a worker that exits, and a terminal signals a whole process group.
    A process that cleans up afterwards has to survive both.
    """
    if child := os.fork():
        os.closerange(0, 1024)
        os.waitpid(child, 0)
        os._exit(0)
    os.setsid()
    # Ray blocks SIGINT in its processes, and a cell would inherit that.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def set_foreground(group: int) -> int | None:
    """Give the terminal on standard input to a process group. Return the group that had it, if any."""
    # A background process that asks for the foreground is otherwise stopped.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    try:
        previous = os.tcgetpgrp(0)
        os.tcsetpgrp(0, group)
    except OSError:
        return None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return previous


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Poll until the condition holds or the time is up. Return whether it holds."""
    deadline, pause = time.monotonic() + seconds, 0.002
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return True


def wait_for_exit(process: "BaseProcess", seconds: float) -> bool:
    """Return whether the child exits within the time.

    `join` waits on a pipe, which an engine's processes inherit and may hold open after the child has exited.
    """
    return wait_until(lambda: not process.is_alive(), seconds)


def describe_exit(exit_code: int) -> str:
    """Return a phrase such as "was killed by SIGKILL". A negative code is a signal's number."""
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-exit_code, -exit_code)}"


def has_exited(child: int) -> bool:
    """Return whether a child of this process has exited, without reaping it."""
    try:
        return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return True


class Reaped(NamedTuple):
    statuses: dict[int, int]  # The wait status of each child that has exited, by pid.
    any_left: bool


def reap_children() -> Reaped:
    statuses: dict[int, int] = {}
    try:
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return Reaped(statuses, any_left=True)
            statuses[pid] = status
    except ChildProcessError:
        return Reaped(statuses, any_left=False)


def send_signal(processes: Iterable[Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(OSError):
            os.kill(process.pid, number)


def kill(processes: Collection[Process], timeout: float = _KILL_TIMEOUT) -> None:
    """Kill these processes and wait for them. A later process that reuses one of the pids is left alone."""
    start_times = {process.pid: process.start_time for process in processes}

    def still_alive() -> list[Process]:
        current = filter(None, map(get_process, start_times))
        return [found for found in current if found.start_time == start_times[found.pid] and not found.dead]

    _kill_until_gone(still_alive, timeout)


def kill_descendants(exclude: Collection[int] = ()) -> list[Process]:
    """Kill this process's descendants and wait for them. Return those that survive SIGKILL."""
    return _kill_until_gone(lambda: live_descendants(exclude), _KILL_TIMEOUT)


def kill_tree(root: Process) -> None:
    """Kill a subreaper and its descendants. It is killed last, so that no orphan can leave its tree."""
    current = get_process(root.pid)
    if current and current.start_time == root.start_time:
        send_signal([root], signal.SIGSTOP)
        _kill_until_gone(lambda: [found for found in descendants(root.pid) if not found.dead], _KILL_TIMEOUT)
        kill([root])


def kill_group(leader: "Popen[bytes]") -> None:
    """Kill a child that leads a process group, with the rest of that group, and reap the child."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)
    wait_until(lambda: leader.poll() is not None, _KILL_TIMEOUT)


def _kill_until_gone(find: Callable[[], list[Process]], timeout: float) -> list[Process]:
    """Kill repeatedly, because a process may fork while it is being killed. Return the survivors."""

    def all_dead() -> bool:
        alive = find()
        send_signal(alive, signal.SIGKILL)
        return not alive

    return [] if wait_until(all_dead, timeout) else find()


class SignalPipe:
    """Turns each of the given signals into one byte to read from `reader`, in place of its usual effect."""

    def __init__(self, *numbers: int) -> None:
        self.reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, lambda *_: None)

    def read(self) -> set[int]:
        """Return the signals that have arrived since the last call."""
        return set(os.read(self.reader, 512))

    def close(self) -> None:
        """Close the pipe in a fork.

        The writer is stored here because asyncio unsets the wakeup descriptor in forks from Python 3.12 on.
        """
        signal.set_wakeup_fd(-1)
        os.close(self.reader)
        os.close(self._writer)
