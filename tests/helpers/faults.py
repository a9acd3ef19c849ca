"""Cell functions that fail the way engines do. `vars.fault` selects the function."""

import os
import sys
import time
import traceback
from pathlib import Path


class EngineDeadError(Exception):
    pass


def run(config):
    globals()[config.vars.fault](config)


def _count_call(name):
    """Return the number of this call, counted across processes."""
    count = 1
    while True:
        try:
            Path(f"turn-{name}-{count}").touch(exist_ok=False)
            return count
        except FileExistsError:
            count += 1


def none(config):
    pass


def overrun(config):
    raise IndexError("buffer overrun at slot 17")


def unrelated_error(config):
    raise KeyError("no such layer")


def mentions_overrun(config):
    print("WARNING: buffer overrun is possible on this platform")
    unrelated_error(config)


def wrapped(config):
    try:
        overrun(config)
    except IndexError as error:
        raise EngineDeadError("EngineCore encountered an issue. See stack trace (above).") from error


def hang(config):
    time.sleep(600)


def first_attempt(config):
    if os.environ["MATRIXRUN_ATTEMPT"] == "1":
        overrun(config)


def race(config):
    if _count_call("race") % 4 == 0:
        overrun(config)


def unless_safe(config):
    if not (os.environ.get("SAFE_MODE") == "1" and config.engine.get("enforce_eager")):
        overrun(config)


def slow_when_safe(config):
    time.sleep(0.2 * ("SAFE_MODE" in os.environ))


def when_wide(config):
    if config.parallel.tp >= 4:
        overrun(config)


def wide_and_compiled(config):
    if config.parallel.tp >= 2 and not config.engine.get("enforce_eager"):
        overrun(config)


def needs_three_things(config):
    if "block_size" not in config.engine:
        unrelated_error(config)
    if config.parallel.tp >= 2 and os.environ.get("FUSED") == "1":
        overrun(config)


def _log_as_worker(prefix, fail):
    try:
        fail()
    except Exception:
        for line in ["WorkerProc hit an exception.", *traceback.format_exc().splitlines()]:
            print(f"{prefix} ERROR 06-13 17:32:02 [multiproc_executor.py:522] {line}", file=sys.stderr)


def compile_cache_race(config):
    class BackendCompilerFailed(Exception):
        pass

    def compile_graph(hash_str=None):
        try:
            assert hash_str is not None, "failed to get the hash of the compiled graph"
        except AssertionError as error:
            raise BackendCompilerFailed(f"backend='vllm' raised:\nAssertionError: {error}") from None

    _log_as_worker("(VllmWorker rank=1 pid=4102)", compile_graph)
    raise RuntimeError("Engine core initialization failed. See root cause above. Failed core proc(s): {}")


def executor_without_workers(config):
    class MultiprocExecutor:
        def shutdown(self):
            return self.workers

    _log_as_worker("(EngineCore pid=4100)", MultiprocExecutor().shutdown)
    raise RuntimeError("Engine core initialization failed. See root cause above.")


def out_of_memory_then_no_workers(config):
    def load():
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")

    _log_as_worker("(VllmWorker rank=0 pid=4101)", load)
    executor_without_workers(config)
