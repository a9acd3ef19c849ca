"""Starts requests when they are due and a slot is free, and measures how far the client falls behind."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from matrixrun.cell.drivers.openai import connection
from matrixrun.cell.measurements import LAG_INTERVAL
from matrixrun.core.garbage import gc_paused


@dataclass
class Pace:
    """How the sending of one batch went."""

    seconds: float = 0.0
    lags: list[float] = field(default_factory=list)
    longest_wait: float = 0.0  # For a free slot, after the request was due.


def send_all(
    send: Callable[[int], Awaitable[None]],
    arrivals: Sequence[float],
    concurrency: int | None,
    watch: Callable[[], None],
) -> Pace:
    """Call `send` with each index of `arrivals`, and `watch` all the while. An error in either ends all."""
    connection.raise_open_file_limit()
    try:
        # A collection stops every stream, and takes long in a process that has imported an engine.
        with gc_paused():
            return asyncio.run(_send_all(send, arrivals, concurrency or len(arrivals), watch))
    except ExceptionGroup as group:
        error = group.exceptions[0]
    raise error


async def _send_all(
    send: Callable[[int], Awaitable[None]],
    arrivals: Sequence[float],
    concurrency: int,
    watch: Callable[[], None],
) -> Pace:
    pace, slots, start = Pace(), asyncio.Semaphore(concurrency), time.perf_counter()

    async def send_in_slot(index: int) -> None:
        await send(index)
        pace.seconds = time.perf_counter() - start
        slots.release()

    async def keep_watch() -> None:
        while True:
            due = time.perf_counter() + LAG_INTERVAL
            await asyncio.sleep(LAG_INTERVAL)
            pace.lags.append(max(time.perf_counter() - due, 0.0))
            watch()

    async with asyncio.TaskGroup() as tasks:
        watcher = tasks.create_task(keep_watch())
        for index, arrival in enumerate(arrivals):
            # Even without a wait this yields, so that replies are read while a burst of requests starts.
            await asyncio.sleep(start + arrival - time.perf_counter())
            is_held = slots.locked()
            await slots.acquire()
            if is_held:
                pace.longest_wait = max(pace.longest_wait, time.perf_counter() - start - arrival)
            tasks.create_task(send_in_slot(index))
        for _ in range(concurrency):
            await slots.acquire()
        watcher.cancel()
    return pace
