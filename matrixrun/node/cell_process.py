"""The first process of a cell, from the fork to its exit."""

import atexit
import contextlib
import gc
import importlib
import io
import os
import signal
import sys
import traceback
from typing import NoReturn

from matrixrun.cell import channel
from matrixrun.cell.main import main
from matrixrun.core.cause import Cause
from matrixrun.node.process_spec import ProcessSpec


def become_cell(task: ProcessSpec, output: int, warm: bool) -> NoReturn:
    status = 1
    try:
        _enter(task, output)
        status = _run_here(task) if warm else _execute(task)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _enter(task: ProcessSpec, output: int) -> None:
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    # A group of its own, so that a cell that signals its whole group cannot reach the supervisor.
    os.setpgid(0, 0)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    own = {"MATRIXRUN_CELL": task.cell_file, "MATRIXRUN_CHANNEL": task.channel, "TMPDIR": task.temp}
    os.environ.update({**own, **task.variables})
    os.chdir(task.cwd)


def _execute(task: ProcessSpec) -> int:
    # Python ignores these two, and a program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execvp(task.command[0], list(task.command))
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        cause = Cause(
            type=type(error).__name__, message=f"cannot run {task.command[0]!r}: {why}", kind="config"
        )
        print(cause, file=sys.stderr, flush=True)
        channel.send(channel.Result(cause=cause))
        return 127


def _run_here(task: ProcessSpec) -> int:
    sys.path[:0] = [path for path in task.paths if path not in sys.path]
    importlib.invalidate_caches()
    if tempfile := sys.modules.get("tempfile"):
        tempfile.tempdir = None  # type: ignore[attr-defined]
    # A fork reseeds Python's generator but not NumPy's, from which every cell would draw the same numbers.
    if generator := sys.modules.get("numpy.random"):
        generator.seed()
    status = main()
    _wind_down()
    return status


def _wind_down() -> None:
    """What an interpreter does at exit, less taking its modules apart, which costs seconds with torch."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    atexit._run_exitfuncs()
    files = [each for each in gc.get_objects() if type(each) in (io.TextIOWrapper, io.BufferedWriter)]
    for file in (*files, sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            file.flush()
