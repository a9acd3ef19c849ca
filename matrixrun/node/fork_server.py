"""A fork server: one per interpreter and set of imports. It forks a supervisor for each connection.

    stand-in ── guard ── server ── supervisor ── cell

Each of the guard, the server and the supervisor adopts orphans, and kills those that the next one leaves.
"""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from matrixrun.cell import main as cell
from matrixrun.cell import processes
from matrixrun.cell.driver import SHARED_SERVER_DRIVER
from matrixrun.diagnose.patterns import ErrorPatterns
from matrixrun.node.folders import identity
from matrixrun.node.process_spec import ProcessSpec, line_of
from matrixrun.node.supervisor import Supervisor

_LIFELINE = 0
_SUPERVISORS_END_WITHIN = 5.0


def main() -> None:
    """Arguments: its folder, the listening socket, and the work folder. The first input line is its spec."""
    folder, listener = Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))
    listener.set_inheritable(False)
    processes.daemonize()
    processes.become_subreaper()
    spec = json.loads(sys.stdin.buffer.readline())
    if server := os.fork():
        listener.close()
        _guard(server, folder / "socket", spec["inode"], sys.argv[3])
    os.dup2(os.open(os.devnull, os.O_RDONLY), _LIFELINE)
    del sys.argv[1:]
    _serve(listener, spec)


def _guard(server: int, address: Path, inode: list[int], work: str) -> NoReturn:
    """Ends all below it when its starter is gone, or when someone removes its socket."""
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(work, os.O_RDONLY), fcntl.LOCK_SH)  # The janitor waits for this.
    while identity(address) == inode and server not in processes.reap_children()[0]:
        if select.select([_LIFELINE], [], [], 0.25)[0]:
            break
    if identity(address) == inode:
        address.unlink(missing_ok=True)
    # Supervisors take SIGTERM as the order to stop, and clean up shared memory, which the guard cannot.
    tree = processes.live_descendants()
    processes.send_signal([each for each in tree if each.parent in (os.getpid(), server)], signal.SIGTERM)
    processes.wait_until(lambda: not processes.reap_children()[1], _SUPERVISORS_END_WITHIN)
    processes.kill_descendants()
    processes.reap_children()
    os._exit(0)


def _serve(listener: socket.socket, spec: dict[str, Any]) -> NoReturn:
    processes.become_subreaper()
    patterns = ErrorPatterns(spec["causes"])
    began = time.monotonic()
    cold_because = _preload(spec)
    import_seconds = round(time.monotonic() - began, 3)
    sys.stdout.flush()
    sys.stderr.flush()
    # Otherwise each fork's first collection would write to, and so copy, every page of the imports.
    gc.freeze()
    signals = processes.SignalPipe(signal.SIGCHLD)
    supervisors: dict[int, socket.socket] = {}
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    poll.register(signals.reader, select.POLLIN)
    while True:
        for descriptor, _ in poll.poll():
            if descriptor == signals.reader:
                signals.read()
                _reap_supervisors(supervisors)
                continue
            connection = listener.accept()[0]
            if pid := os.fork():
                supervisors[pid] = connection
                continue
            signals.close()
            for other in (listener, *supervisors.values()):
                other.close()
            _supervise(connection, patterns, cold_because, import_seconds)


def _reap_supervisors(supervisors: dict[int, socket.socket]) -> None:
    for pid, status in processes.reap_children()[0].items():
        if connection := supervisors.pop(pid, None):
            if status:
                processes.kill_descendants(exclude=supervisors)
            # Only now does the node learn of a supervisor's death, so it frees no GPU that orphans hold.
            connection.close()


def _supervise(
    connection: socket.socket, patterns: ErrorPatterns, cold_because: str | None, import_seconds: float
) -> NoReturn:
    status = 1
    try:
        connection.sendall(
            line_of(
                {"supervisor": os.getpid(), "cold_because": cold_because, "import_seconds": import_seconds}
            )
        )
        with connection.makefile("rb") as stream:
            task = ProcessSpec(**json.loads(stream.readline()))
        Supervisor(connection, task, patterns, task.warm and not cold_because).run()
        status = 0
    except BaseException as error:
        traceback.print_exc()
        connection.sendall(line_of({"broken": f"{type(error).__name__}: {error}"}))
    finally:
        os._exit(status)


def _preload(spec: dict[str, Any]) -> str | None:
    """Do the imports. Returns why forks of this process cannot be cells, if they cannot."""
    if spec["config"] is None:
        cell.preload({"driver": SHARED_SERVER_DRIVER})
        return None
    sys.path[:0] = spec["paths"]
    try:
        cell.preload(spec["config"])
        for module in spec["config"]["environment"]["preload"]:
            importlib.import_module(module)
    except BaseException as error:
        traceback.print_exc()
        return f"importing ahead failed with {type(error).__name__}: {error}"
    return "importing ahead initialised CUDA, which a fork cannot use" if _cuda_is_initialised() else None


def _cuda_is_initialised() -> bool:
    """Ask the driver's library, which counts devices only after `cuInit`.

    Open device files are no sign of it: NVML opens them too, and a fork can still use the GPU after that.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


if __name__ == "__main__":
    main()
