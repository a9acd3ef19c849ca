"""Runs vLLM's offline engine with data parallelism, for which vLLM needs one `LLM` in each rank's process."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from matrixrun.cell import counters, shutdown
from matrixrun.cell.driver import Config
from matrixrun.cell.measurements import Measurements
from matrixrun.cell.model_driver import MeasuringEngine
from matrixrun.cell.outputs import Answer
from matrixrun.cell.processes import describe_exit, wait_for_exit
from matrixrun.cell.workload.rows import Batch

OpenRank = Callable[[], AbstractContextManager[MeasuringEngine]]
SplitCalls = Callable[[Batch], list[Batch]]

_POLL_SECONDS = 0.1
_STOP_SECONDS = 30.0


class RankDied(Exception):
    """Raised if a rank's process exits while it is needed."""


@contextmanager
def start(open_rank: OpenRank, size: int, split_calls: SplitCalls) -> Iterator["DataParallelEngine"]:
    """Call `open_rank` in `size` forks. `split_calls` splits a batch into single calls of an engine."""
    # The ranks start at once, so they would all choose the same free port upwards from VLLM_PORT.
    shared = {
        "VLLM_DP_SIZE": str(size),
        "VLLM_DP_MASTER_IP": "127.0.0.1",
        "VLLM_DP_MASTER_PORT": os.environ.pop("VLLM_PORT"),
    }
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe() for _ in range(size)]
    processes: list[BaseProcess] = []
    try:
        for rank, (_, child_end) in enumerate(pipes):
            variables = {**shared, "VLLM_DP_RANK": str(rank), "VLLM_DP_RANK_LOCAL": str(rank)}
            processes.append(context.Process(target=_run_rank, args=(open_rank, variables, child_end)))
            processes[-1].start()
        engine = DataParallelEngine(processes, [parent_end for parent_end, _ in pipes], split_calls)
        engine.wait_for_replies()
        yield engine
        engine.stop()
    finally:
        shutdown.stop(processes, _STOP_SECONDS)


def _run_rank(open_rank: OpenRank, variables: dict[str, str], pipe: Connection) -> None:
    os.environ.update(variables)
    shutdown.unwind_on_sigterm()
    with open_rank() as engine:
        pipe.send(None)
        while call := pipe.recv():
            method, argument = call
            pipe.send(getattr(engine, method)(argument))


class DataParallelEngine:
    """Divides each call among the ranks. They step together, so every rank must take part in every call."""

    def __init__(
        self, processes: list[BaseProcess], pipes: list[Connection], split_calls: SplitCalls
    ) -> None:
        self._processes, self._pipes, self._split_calls = processes, pipes, split_calls

    def reuse(self, config: Config) -> None:
        self._call("reuse", [config] * len(self._pipes))

    def begin(self, batches: Sequence[Batch]) -> None:
        self._call("begin", [batches] * len(self._pipes))

    def answer(self, batch: Batch) -> list[Answer]:
        size, answers = len(self._pipes), []
        for call in self._split_calls(batch):
            # A rank without a row of its own repeats the first, and that answer is dropped.
            shares = [replace(call, rows=call.rows[rank::size] or call.rows[:1]) for rank in range(size)]
            for share in self._call("answer", shares)[: len(call.rows)]:
                answers += share
        return answers

    def end(self, totals: Measurements) -> Measurements:
        measured = self._call("end", [totals] * len(self._pipes))
        return replace(totals, counters=counters.add(each.counters for each in measured))

    def wait_for_replies(self) -> list[Any]:
        replies: dict[Connection, Any] = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in replies]:
            # Exit codes are polled, since an engine's children hold the pipe open after its rank's death.
            for rank, process in enumerate(self._processes):
                if process.exitcode is not None:
                    raise RankDied(f"data parallel rank {rank} {describe_exit(process.exitcode)}")
            ready = wait(waiting, _POLL_SECONDS)
            replies |= {pipe: pipe.recv() for pipe in waiting if pipe in ready}
        return [replies[pipe] for pipe in self._pipes]

    def stop(self) -> None:
        for pipe in self._pipes:
            pipe.send(None)
        for rank, process in enumerate(self._processes):
            if not wait_for_exit(process, _STOP_SECONDS):
                shutdown.report(f"data parallel rank {rank} did not stop within {_STOP_SECONDS:g} s")
            elif process.exitcode:
                shutdown.report(f"data parallel rank {rank} {describe_exit(process.exitcode)} as it stopped")

    def _call(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        for pipe, argument in zip(self._pipes, arguments, strict=True):
            pipe.send((method, argument))
        return self.wait_for_replies()
