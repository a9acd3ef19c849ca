"""Opens pdb under `matrixrun debug`, in the cell's main process or in a child such as an engine's worker."""

import os
import sys
from types import TracebackType
from typing import Any

VARIABLES = {"MATRIXRUN_DEBUG": "1", "PYTHONBREAKPOINT": f"{__name__}.set_trace"}


def is_enabled() -> bool:
    return os.environ.get("MATRIXRUN_DEBUG") == "1"


def set_trace(*, header: str | None = None, **options: Any) -> None:
    """Stop in the caller. `breakpoint()` calls this."""
    from matrixrun.cell.shared_pdb import SharedPdb

    debugger = SharedPdb()
    if header is not None:
        debugger.message(header)
    debugger.set_trace(sys._getframe(1), **options)


def post_mortem(error: BaseException, frames: TracebackType | None = None) -> None:
    """Let the user inspect an error's frames, or only the given ones, if the cell is being debugged."""
    if not is_enabled() or isinstance(error, KeyboardInterrupt | SystemExit):
        return
    from bdb import BdbQuit

    from matrixrun.cell.shared_pdb import SharedPdb

    if not isinstance(error, BdbQuit):
        debugger = SharedPdb()
        debugger.reset()
        debugger.interaction(None, frames or error.__traceback__)
