"""The main process of a task, from the fork to its exit."""

import atexit
import contextlib
import gc
import io
import os
import signal
import sys
import traceback
from typing import NoReturn

from matrixrun.cell import channel
from matrixrun.cell.main import main
from matrixrun.core.cause import Cause
from matrixrun.node.supervisor_messages import ProcessSpec


class WarmStart(BaseException):
    """Returns a warm attempt's process to the place where its fork server began to serve."""


def run_child(spec: ProcessSpec, output: int, warm: bool) -> NoReturn:
    """Start the task in this fork of the supervisor, with its output going to the descriptor `output`."""
    try:
        _set_up_process(spec, output)
        if not warm:
            os._exit(_exec_command(spec))
        _set_up_interpreter(spec)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    raise WarmStart


def run_warm_cell() -> NoReturn:
    status = 1
    try:
        status = main()
        _run_exit_hooks()
    except BaseException:
        status = 1
        traceback.print_exc()
    finally:
        os._exit(status)


def _set_up_process(spec: ProcessSpec, output: int) -> None:
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    # In a separate process group, a cell that signals its whole group cannot reach the supervisor.
    os.setpgid(0, 0)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    variables = {
        "MATRIXRUN_CELL": spec.cell_file,
        "MATRIXRUN_CHANNEL": spec.channel_file,
        "TMPDIR": spec.temp_folder,
    }
    os.environ.update({**variables, **spec.variables})
    os.chdir(spec.cwd)


def _exec_command(spec: ProcessSpec) -> int:
    """Replace this process with the command. Return an exit status only if that fails."""
    # Python ignores these two, and a program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execvp(spec.command[0], list(spec.command))
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        cause = Cause(
            type=type(error).__name__, message=f"cannot run {spec.command[0]!r}: {reason}", kind="config"
        )
        print(cause, file=sys.stderr, flush=True)
        channel.send(channel.Result(cause=cause))
        return 127


def _set_up_interpreter(spec: ProcessSpec) -> None:
    sys.path[:0] = [path for path in spec.paths if path not in sys.path]
    if tempfile := sys.modules.get("tempfile"):
        tempfile.tempdir = None  # type: ignore[attr-defined]
    # A fork reseeds Python's generator but not NumPy's, from which every cell would draw the same numbers.
    if generator := sys.modules.get("numpy.random"):
        generator.seed()


def _run_exit_hooks() -> None:
    """Do what an interpreter does at exit, except for finalising modules, which takes seconds with torch."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    atexit._run_exitfuncs()
    files = [value for value in gc.get_objects() if type(value) in (io.TextIOWrapper, io.BufferedWriter)]
    for file in (*files, sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            file.flush()
