"""A process that imports an engine once, and then forks a supervisor for each connection.

A node has one for each interpreter and set of imports. The process tree is:

    launched process ── guard ── fork server ── supervisor ── cell

The launched process only waits (see `processes.daemonize`). The guard, the fork server and the supervisor are
subreapers. If the supervisor or the server dies, its parent inherits the cell's processes and kills them.
"""

import atexit
import ctypes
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
from typing import NoReturn

from matrixrun.cell import fork_point, json_lines, processes
from matrixrun.cell import main as cell
from matrixrun.cell.driver import SHARED_SERVER_DRIVER
from matrixrun.core.config import CellConfig
from matrixrun.diagnose.patterns import ErrorPatterns
from matrixrun.node import guards
from matrixrun.node.cell_process import WarmStart, run_warm_cell
from matrixrun.node.folders import file_identity
from matrixrun.node.sharing_supervisor import SharingSupervisor
from matrixrun.node.supervisor import Supervisor
from matrixrun.node.supervisor_messages import ProcessSpec, ServerSetup, SupervisorFailed, SupervisorStarted
from matrixrun.node.terminal_messages import TerminalSpec

_STDIN = 0
_SUPERVISOR_EXIT_TIMEOUT = 5.0
_RESTARTED = "restarted"

_kept: list[WarmStart] = []


def main() -> None:
    """The arguments are the server's folder, the listening socket's descriptor, and maybe `_RESTARTED`."""
    folder, listener = Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))
    listener.set_inheritable(False)
    is_restarted = sys.argv[3:] == [_RESTARTED]
    if not is_restarted:
        processes.daemonize()
        processes.become_subreaper()
    setup: ServerSetup = json_lines.decode(sys.stdin.buffer.readline(), ServerSetup)
    cold_reason, import_seconds = json.load(sys.stdin.buffer) if is_restarted else (None, 0.0)
    if not is_restarted and (server := os.fork()):
        listener.close()
        _guard(server, folder / "socket", setup.socket_identity)
    os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN)
    del sys.argv[1:]
    processes.become_subreaper()
    if cold_reason:
        _serve(listener, setup, cold_reason, import_seconds)
    _preload_and_serve(folder, listener, setup)
    run_warm_cell()


def _guard(server: int, socket_path: Path, socket_identity: list[int] | None) -> NoReturn:
    """Kill the server's tree once the server exits, standard input closes or the socket is removed."""
    # SLURM and systemd send SIGTERM to every process, and the guard must outlive the others.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    guards.register(socket_path.parent)
    while file_identity(socket_path) == socket_identity and server not in processes.reap_children().statuses:
        if select.select([_STDIN], [], [], 0.25)[0]:
            break
        # A stopped server is continued and not killed, which would end the attempts of all its supervisors.
        if (process := processes.get_process(server)) and process.stopped:
            processes.send_signal([process], signal.SIGCONT)
    if file_identity(socket_path) == socket_identity:
        socket_path.unlink(missing_ok=True)
    # Supervisors get SIGTERM first, because only they can clean up their cells' shared memory.
    tree = processes.live_descendants()
    parents = (os.getpid(), server)
    processes.send_signal([process for process in tree if process.parent in parents], signal.SIGTERM)
    processes.wait_until(lambda: not processes.reap_children().any_left, _SUPERVISOR_EXIT_TIMEOUT)
    processes.kill_descendants()
    processes.reap_children()
    os._exit(0)


def _preload_and_serve(folder: Path, listener: socket.socket, setup: ServerSetup) -> None:
    """Import the engine, and serve. This returns only in the process of a warm attempt."""
    start, server, environ = time.monotonic(), os.getpid(), dict(os.environ)

    def serve() -> None:
        if setup.config is not None:
            for module in CellConfig(setup.config).environment.preload:
                importlib.import_module(module)
            if _cuda_is_initialised():
                raise fork_point.CannotFork("importing ahead initialised CUDA, which a fork cannot use")
        try:
            _serve(listener, setup, None, round(time.monotonic() - start, 3))
        except WarmStart as warm_start:
            # Its traceback keeps the server's objects alive. To free them, the fork would copy their pages.
            _kept.append(warm_start)

    fork_point.install(serve)
    sys.path[:0] = setup.paths
    try:
        cell.preload(dict(setup.config or {"driver": SHARED_SERVER_DRIVER}))
        fork_point.reach()
    except BaseException as error:
        traceback.print_exc()
        if os.getpid() != server:
            os._exit(1)
        reason = f"importing ahead failed with {type(error).__name__}: {error}"
        reason = str(error) if isinstance(error, fork_point.CannotFork) else reason
        lines = json_lines.encode(setup) + json_lines.encode([reason, round(time.monotonic() - start, 3)])
        _restart(folder, listener, environ, lines)


def _restart(folder: Path, listener: socket.socket, environ: dict[str, str], lines: bytes) -> NoReturn:
    """Become a new interpreter that starts attempts cold, and give it `lines` as its input.

    That undoes the imports. They may hold memory on a GPU, or have started threads and processes.
    """
    import tempfile  # This imports `random`, whose hook would run at every fork.

    atexit._run_exitfuncs()
    processes.kill_descendants()
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(lines)
        file.seek(0)
        os.dup2(file.fileno(), _STDIN)
    listener.set_inheritable(True)
    os.chdir(folder)
    arguments = ["-m", "matrixrun.node.fork_server", str(folder), str(listener.fileno()), _RESTARTED]
    os.execve(sys.executable, [sys.executable, *arguments], environ)


def _serve(
    listener: socket.socket, setup: ServerSetup, cold_reason: str | None, import_seconds: float
) -> NoReturn:
    patterns = ErrorPatterns(setup.causes)
    sys.stdout.flush()
    sys.stderr.flush()
    # A cell must find modules that were written after this process listed their folders.
    importlib.invalidate_caches()
    # Otherwise the first garbage collection in each fork touches these objects and copies their pages.
    gc.freeze()
    signals = processes.SignalPipe(signal.SIGCHLD)
    supervisors: dict[int, socket.socket] = {}
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    poller.register(signals.reader, select.POLLIN)
    while True:
        for descriptor, _ in poller.poll():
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
            _supervise(connection, patterns, cold_reason, import_seconds)


def _reap_supervisors(supervisors: dict[int, socket.socket]) -> None:
    """Close the connections of supervisors that have exited, after killing what a failed one left."""
    for pid, status in processes.reap_children().statuses.items():
        if connection := supervisors.pop(pid, None):
            if status:
                processes.kill_descendants(exclude=supervisors)
            # The agent sees the supervisor's death only now, so it frees no GPU that orphans still hold.
            connection.close()


def _supervise(
    connection: socket.socket, patterns: ErrorPatterns, cold_reason: str | None, import_seconds: float
) -> NoReturn:
    try:
        started = SupervisorStarted(pid=os.getpid(), cold_reason=cold_reason, import_seconds=import_seconds)
        connection.sendall(json_lines.encode(started))
        with connection.makefile("rb") as stream:
            spec: ProcessSpec = json_lines.decode(stream.readline(), ProcessSpec, nested=[TerminalSpec])
        supervisor = SharingSupervisor if spec.keeps_engine else Supervisor
        supervisor(connection, spec, patterns, spec.warm and not cold_reason).run()
    except WarmStart:
        raise
    except BaseException as error:
        try:
            traceback.print_exc()
            connection.sendall(json_lines.encode(SupervisorFailed(f"{type(error).__name__}: {error}")))
        finally:
            os._exit(1)
    os._exit(0)


def _cuda_is_initialised() -> bool:
    """Query the CUDA driver's library, which counts devices only after `cuInit`.

    Open device files do not show it: NVML opens them too, and a fork can still use the GPU after that.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


if __name__ == "__main__":
    main()
