"""Runs copies of an engine at once, each in its own process with its own GPUs and ports."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from matrixrun.cell import channel, shutdown
from matrixrun.cell.driver import Failed
from matrixrun.cell.processes import describe_exit, wait_for_exit
from matrixrun.core.cause import Cause

T = TypeVar("T")
Barrier = Callable[[str], None]

_PORTS = 100
_POLL_SECONDS = 0.05
_STOP_SECONDS = 8.0


def run(serve: Callable[[int, Barrier], AbstractContextManager[T]], count: int, *, ranks: int) -> list[T]:
    """Enter `serve(replica, meet)` for each replica, and return what each gives.

    Entering starts an engine and gets its answers. Leaving stops the engine, and happens once all replicas
    have answered. `meet(phase)` returns once all have called it.
    """
    if count == 1:
        with (
            shutdown.Shutdown() as stopping,
            serve(0, lambda phase: channel.send(channel.PhaseStarted(phase))) as result,
        ):
            channel.send(channel.PhaseStarted("shutdown"))
            stopping.begin()
        return [result]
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
        results = _collect_results(processes, [ours for ours, _ in pipes])
        _wait_for_shutdown(processes, [ours for ours, _ in pipes])
        return results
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
    serve: Callable[[int, Barrier], AbstractContextManager[Any]],
    replica: int,
    variables: dict[str, str],
    pipe: Connection,
) -> None:
    def meet(phase: str, result: Any = None) -> None:
        pipe.send((phase, result))
        pipe.recv()

    os.environ.update(variables)
    # Unwind when asked to stop, so that the engine takes its processes and shared memory with it.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    try:
        with shutdown.Shutdown() as stopping, serve(replica, meet) as result:
            meet("shutdown", result)
            stopping.begin()
        pipe.send(("stopped", None))
    except Exception:
        traceback.print_exc()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # Said, not left to the exit status: what the engine left running may keep this process from ending.
        pipe.send(("raised", None))


def _collect_results(processes: list[BaseProcess], pipes: list[Connection]) -> list[Any]:
    """Move the replicas through their phases together, up to "shutdown". Raises `Failed` if one fails."""
    waiting: dict[int, Any] = {}
    while True:
        # Polled, since the engine's own children inherit the pipes and hold them open past a replica's death.
        statuses = [process.exitcode for process in processes]
        ready = wait(pipes, _POLL_SECONDS)
        for replica, (pipe, status) in enumerate(zip(pipes, statuses, strict=True)):
            if pipe in ready:
                message, waiting[replica] = pipe.recv()
                if message == "raised":
                    raise Failed(f"replica {replica} failed; stopping the others")
                if len(waiting) == len(pipes):
                    channel.send(channel.PhaseStarted(message))
                    for each in pipes:
                        each.send(None)
                    if message == "shutdown":
                        return [result for _, result in sorted(waiting.items())]
                    waiting.clear()
            elif status is not None:
                death = f"replica {replica} {describe_exit(status)}"
                raise Failed(death, vars(Cause(type="ReplicaDied", message=death, kind="crash")))


def _wait_for_shutdown(processes: list[BaseProcess], pipes: list[Connection]) -> None:
    """Wait until each replica has stopped its engine and exited, and report those that exit badly."""
    for replica, (process, pipe) in enumerate(zip(processes, pipes, strict=True)):
        while process.is_alive() and not pipe.poll(_POLL_SECONDS):
            pass
        # A replica joins its children at exit, so one that the engine left running would hold it for ever.
        if not wait_for_exit(process, _STOP_SECONDS):
            shutdown.report(
                f"replica {replica} did not exit within {_STOP_SECONDS:g} s of stopping its engine"
            )
        elif process.exitcode:
            shutdown.report(
                f"replica {replica} {describe_exit(process.exitcode)} while it stopped its engine"
            )


def _stop(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _STOP_SECONDS
    for process in processes:
        wait_for_exit(process, deadline - time.monotonic())
        process.kill()
        process.join()
