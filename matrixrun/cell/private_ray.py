"""Runs a private Ray instance inside a cell, for an engine that needs one.

The cell's environment keeps it on loopback, and gives it a token and a temp folder. A helper process starts
it, because a process that has connected to Ray cannot fork. The helper is also a subreaper, because Ray
kills its actors but not the processes that they started.
"""

import logging
import multiprocessing
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection

from matrixrun.cell import processes, ray_patches
from matrixrun.cell.driver import Failed
from matrixrun.cell.sizing import memory
from matrixrun.core.accelerators import accelerator, attempt_gpus, device_of
from matrixrun.core.config import CellConfig

VARIABLES = {
    # The cause of a failure is read from the log, so every line of every actor must reach it.
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    # Ray's monitor looks at the whole machine's memory, so it would kill actors for what other cells use.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_metrics_collection": "0",
    # Otherwise Ray starts an idle Python for each logical core.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
MIN_STORE_BYTES = 256 * 2**20

_POLL_SECONDS = 0.5
# The names of Python's shared memory, of POSIX semaphores, and of vLLM's CPU communicator.
_SEGMENT_PATTERN = r"psm_|sem\.|\S+-cpushm_"


def backend_argument(config: CellConfig) -> str | None:
    """Return the engine argument that chooses Ray as a backend of vLLM, if the cell has one."""
    names = ("distributed_executor_backend", "data_parallel_backend")
    return next((name for name in names if config.engine.get(name) == "ray"), None)


def for_backend(config: CellConfig) -> AbstractContextManager[object]:
    """Run a Ray instance for vLLM's `ray` backends, if the cell uses one."""
    if not backend_argument(config):
        return nullcontext()
    return start(cpus=memory.ranks_per_replica(config) + config.parallel.dp, store_bytes=MIN_STORE_BYTES)


@contextmanager
def start(*, cpus: int, store_bytes: int) -> Iterator[str]:
    """Run a Ray instance on the visible GPUs. Yield its address, which is also set as RAY_ADDRESS."""
    if "MATRIXRUN_CELL" not in os.environ or os.environ.get("RAY_ADDRESS", "local") != "local":
        raise RuntimeError(
            "this driver starts a Ray instance of its own, in a cell: do not set env.RAY_ADDRESS"
        )
    context = multiprocessing.get_context("fork")
    pipe, child_pipe = context.Pipe()
    helper = context.Process(target=_supervise_ray, args=(child_pipe, pipe, cpus, store_bytes))
    helper.start()
    child_pipe.close()
    try:
        try:
            os.environ["RAY_ADDRESS"] = address = pipe.recv()
        except EOFError:
            raise Failed("the cell's Ray did not start") from None
        yield address
    finally:
        os.environ["RAY_ADDRESS"] = "local"
        # Send a stop message. Forked children hold the pipe open, so closing it would not signal EOF.
        with suppress(OSError):
            pipe.send(None)
        helper.join()
        pipe.close()


def _supervise_ray(pipe: Connection, parent_pipe: Connection, cpus: int, store_bytes: int) -> None:
    """The helper process: start Ray, wait for the stop message, and remove what Ray leaves behind."""
    parent_pipe.close()
    processes.become_subreaper()
    segments: set[int] = set()
    try:
        pipe.send(_start_ray(cpus, store_bytes))
        while not pipe.poll(_POLL_SECONDS):
            segments |= _engine_segments()
            processes.reap_children()
    except BaseException:
        logging.exception("Cannot run Ray")
    finally:
        segments |= _engine_segments()
        processes.kill_descendants()
        processes.reap_children()
        for name, inode in processes.shared_memory_files().items():
            if inode in segments:
                (processes.SHM_FOLDER / name).unlink(missing_ok=True)
        os._exit(0)


def _start_ray(cpus: int, store_bytes: int) -> str:
    os.environ.update({**VARIABLES, **os.environ})
    import ray

    # Neither an autoscaler nor the full dashboard agent has a use here, and each takes seconds to start.
    for patch in (ray_patches.NO_AUTOSCALER, *ray_patches.MINIMAL_AGENT):
        ray_patches.apply(patch)
    resources = {accelerator(device_of(os.environ)).ray_resource: len(attempt_gpus(os.environ))}
    context = ray.init(
        address="local",
        num_cpus=cpus,
        num_gpus=resources.pop("GPU", 0),
        resources=resources,
        object_store_memory=store_bytes,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.WARNING,
        _node_ip_address="127.0.0.1",
    )
    return str(context.address_info["gcs_address"])


def _engine_segments() -> set[int]:
    """Return the inodes of the engines' shared memory."""
    pids = [process.pid for process in processes.live_descendants()]
    return {inode for _, inode in processes.mapped_shared_memory(pids, _SEGMENT_PATTERN)}
