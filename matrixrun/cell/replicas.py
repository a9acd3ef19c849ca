"""Runs copies of an engine at once, each in its own process with its own GPUs and ports."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from matrixrun.cell import channel, debugger, shutdown
from matrixrun.cell.driver import Failed
from matrixrun.cell.processes import describe_exit, wait_for_exit
from matrixrun.core.accelerators import attempt_gpus, device_of, visibility_variables
from matrixrun.core.cause import Cause

_Reply = Callable[[list[Any]], Any]

_PORTS_PER_ATTEMPT = 100
_POLL_SECONDS = 0.05
_STOP_SECONDS = 8.0
_GATHER = ""  # In place of a phase, for a barrier that starts none.


@dataclass(frozen=True)
class Barrier:
    """Makes a replica wait for the others."""

    _wait: Callable[[str, Any], Any]

    def __call__(self, phase: str) -> None:
        """Return once all replicas are ready for this phase."""
        self._wait(phase, None)

    def gather(self, result: Any) -> Any:
        """Send a result to the cell's main process, and return its reply to those of all replicas."""
        return self._wait(_GATHER, result)


_Serve = Callable[[int, Barrier], AbstractContextManager[None]]


@dataclass(frozen=True)
class _AtBarrier:
    """The replica is ready for the next phase, and waits for a reply."""

    phase: str
    result: Any  # Set only by `Barrier.gather`.


@dataclass(frozen=True)
class _Exiting:
    """The replica has finished. Before the last barrier, this means that it has raised an error.

    The exit status cannot show this, since processes that the engine left may keep the replica from exiting.
    """


def run(serve: _Serve, count: int, *, ranks: int, reply: _Reply = lambda results: None) -> None:
    """Enter the context manager `serve(replica, barrier)` for each replica.

    Entering it starts an engine and collects its answers. Leaving it stops the engine, which happens once all
    replicas have answered. `reply` is called in this process for each `Barrier.gather`.
    """
    if count == 1:
        barrier = Barrier(lambda phase, result: _release_barrier(phase, [result], reply))
        with shutdown.Shutdown() as stopping, serve(0, barrier):
            barrier("shutdown")
            stopping.begin()
        return
    # Forking is safe: this process has started no engine and no thread.
    context = multiprocessing.get_context("fork")
    processes: list[BaseProcess] = []
    pipes = []  # Both ends stay open here, so that a replica's death does not raise EOFError.
    try:
        for replica in range(count):
            parent_end, child_end = context.Pipe()
            variables = replica_variables(os.environ, replica, count, ranks)
            process = context.Process(target=_run_replica, args=(serve, replica, variables, child_end))
            process.start()
            processes.append(process)
            pipes.append((parent_end, child_end))
        parent_ends = [parent_end for parent_end, _ in pipes]
        _run_phases(processes, parent_ends, reply)
        _wait_for_shutdown(processes, parent_ends)
    finally:
        shutdown.stop(processes, _STOP_SECONDS)


def replica_variables(environ: Mapping[str, str], replica: int, count: int, ranks: int) -> dict[str, str]:
    """Return the variables that give a replica its part of the attempt's GPUs and ports."""
    variables: dict[str, str] = {}
    if gpus := attempt_gpus(environ):
        # With fewer GPUs than ranks in all, which `resources.gpus` can ask for, replicas share them.
        size = min(ranks, len(gpus))
        own = [gpus[(replica * size + i) % len(gpus)] for i in range(size)]
        variables |= visibility_variables(device_of(environ), own)
    if first_port := environ.get("VLLM_PORT") or environ.get("MATRIXRUN_PORT"):
        available = int(environ.get("MATRIXRUN_PORT", first_port)) + _PORTS_PER_ATTEMPT - int(first_port)
        step = max(1, (available if 0 < available <= _PORTS_PER_ATTEMPT else _PORTS_PER_ATTEMPT) // count)
        variables["VLLM_PORT"] = str(int(first_port) + replica * step)
    return variables


def _run_replica(serve: _Serve, replica: int, variables: dict[str, str], pipe: Connection) -> None:
    def wait_at_barrier(phase: str, result: Any) -> Any:
        pipe.send(_AtBarrier(phase, result))
        return pipe.recv()

    os.environ.update(variables)
    shutdown.unwind_on_sigterm()
    try:
        with shutdown.Shutdown() as stopping, serve(replica, Barrier(wait_at_barrier)):
            wait_at_barrier("shutdown", None)
            stopping.begin()
        pipe.send(_Exiting())
    except Exception as error:
        traceback.print_exc()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        debugger.post_mortem(error)
        pipe.send(_Exiting())


def _run_phases(processes: list[BaseProcess], pipes: list[Connection], reply: _Reply) -> None:
    """Move the replicas through their phases together, up to "shutdown". Raises `Failed` if one fails."""
    waiting: dict[int, Any] = {}  # The results of the replicas that are at the barrier.
    while True:
        # Exit codes are polled, since the engine's children hold the pipes open after a replica's death.
        exit_codes = [process.exitcode for process in processes]
        ready = wait(pipes, _POLL_SECONDS)
        for replica, (pipe, exit_code) in enumerate(zip(pipes, exit_codes, strict=True)):
            if pipe in ready:
                message: _AtBarrier | _Exiting = pipe.recv()
                if isinstance(message, _Exiting):
                    raise Failed(f"replica {replica} failed; stopping the others")
                waiting[replica] = message.result
                if len(waiting) == len(pipes):
                    results = [result for _, result in sorted(waiting.items())]
                    answer = _release_barrier(message.phase, results, reply)
                    for waiting_pipe in pipes:
                        waiting_pipe.send(answer)
                    if message.phase == "shutdown":
                        return
                    waiting.clear()
            elif exit_code is not None:
                death = f"replica {replica} {describe_exit(exit_code)}"
                raise Failed(death, vars(Cause(type="ReplicaDied", message=death, kind="crash")))


def _release_barrier(phase: str, results: list[Any], reply: _Reply) -> Any:
    """Return what the replicas at a barrier get."""
    if phase == _GATHER:
        return reply(results)
    channel.send(channel.PhaseStarted(phase))
    return None


def _wait_for_shutdown(processes: list[BaseProcess], pipes: list[Connection]) -> None:
    """Wait until each replica has stopped its engine and exited, and report those that exit badly."""
    for replica, (process, pipe) in enumerate(zip(processes, pipes, strict=True)):
        while process.is_alive() and not pipe.poll(_POLL_SECONDS):
            pass
        # A replica joins its children at exit, so one that the engine left running would block it for ever.
        if not wait_for_exit(process, _STOP_SECONDS):
            shutdown.report(
                f"replica {replica} did not exit within {_STOP_SECONDS:g} s of stopping its engine"
            )
        elif process.exitcode:
            shutdown.report(
                f"replica {replica} {describe_exit(process.exitcode)} while it stopped its engine"
            )
