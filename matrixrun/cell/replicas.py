"""Runs copies of an engine at once, each in its own process with its own GPUs and ports."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn, TypeVar

from matrixrun.cause.cause import Cause
from matrixrun.cell import channel
from matrixrun.cell.driver import Failed

T = TypeVar("T")
Meet = Callable[[str], None]

_PORTS = 100
_POLL_SECONDS = 0.05
_STOP_SECONDS = 8.0


def run(serve: Callable[[int, Meet], T], count: int, *, ranks: int) -> list[T]:
    """Call `serve(replica, meet)` for each replica. `meet(phase)` returns once all have called it."""
    if count == 1:
        return [serve(0, lambda phase: channel.send(phase=phase))]
    # Forking is safe: this process has started no engine and no thread.
    context = multiprocessing.get_context("fork")
    processes: list[BaseProcess] = []
    pipes = []
    try:
        for replica in range(count):
            ours, theirs = context.Pipe()
            variables = share_of(os.environ, replica, count, ranks)
            process = context.Process(target=_replica, args=(serve, replica, variables, theirs))
            process.start()
            processes.append(process)
            pipes.append((ours, theirs))
        return _coordinate(processes, [ours for ours, _ in pipes])
    finally:
        _stop(processes)


def share_of(environ: Mapping[str, str], replica: int, count: int, ranks: int) -> dict[str, str]:
    """The variables that give a replica its part of the attempt's GPUs and ports."""
    share = {}
    if gpus := [gpu for gpu in environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]:
        # With fewer GPUs than ranks in all, which `resources.gpus` can ask for, replicas share them.
        size = min(ranks, len(gpus))
        share["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[(replica * size + i) % len(gpus)] for i in range(size))
    if first := environ.get("VLLM_PORT") or environ.get("MATRIXRUN_PORT"):
        room = int(environ.get("MATRIXRUN_PORT", first)) + _PORTS - int(first)
        step = max(1, (room if 0 < room <= _PORTS else _PORTS) // count)
        share["VLLM_PORT"] = str(int(first) + replica * step)
    return share


def _replica(
    serve: Callable[[int, Meet], Any], replica: int, variables: dict[str, str], pipe: Connection
) -> None:
    def meet(phase: str) -> None:
        pipe.send(("met", phase))
        pipe.recv()

    os.environ.update(variables)
    # Unwind when asked to stop, so that the engine takes its processes and shared memory with it.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    try:
        pipe.send(("returned", serve(replica, meet)))
    except Exception:
        traceback.print_exc()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # Said, not left to the exit status: what the engine left running may keep this process from ending.
        pipe.send(("raised", None))


def _coordinate(processes: list[BaseProcess], pipes: list[Connection]) -> list[Any]:
    returned: dict[int, Any] = {}
    waiting = 0
    while True:
        # Polled, since the engine's own children inherit the pipes and hold them open past a replica's death.
        statuses = [process.exitcode for process in processes]
        ready = wait(pipes, _POLL_SECONDS)
        for replica, (pipe, status) in enumerate(zip(pipes, statuses, strict=True)):
            if pipe in ready:
                news, value = pipe.recv()
                if news == "raised":
                    raise Failed(f"replica {replica} failed; stopping the others")
                if news == "returned":
                    returned[replica] = value
                elif (waiting := (waiting + 1) % len(pipes)) == 0:
                    channel.send(phase=value)
                    for each in pipes:
                        each.send(None)
            elif status is not None and (status != 0 or replica not in returned):
                _fail(replica, status)
        if len(returned) == len(pipes) and all(status == 0 for status in statuses):
            return [returned[replica] for replica in range(len(pipes))]


def _fail(replica: int, status: int) -> NoReturn:
    names = {-each.value: each.name for each in signal.Signals}
    how = f"was killed by {names.get(status, -status)}" if status < 0 else f"exited with status {status}"
    message = f"replica {replica} {how}"
    raise Failed(message, vars(Cause(type="ReplicaDied", message=message, kind="crash")))


def _stop(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _STOP_SECONDS
    while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    for process in processes:
        process.kill()
        process.join()
