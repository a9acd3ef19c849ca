"""Reports errors that an engine raises while it is stopped after its last answer."""

import sys
import traceback
from types import TracebackType
from typing import Self

from matrixrun.cell import channel
from matrixrun.cell.driver import Skip

_MAX_DETAIL_LENGTH = 500


class Shutdown:
    """A context manager that turns an error raised after `begin` into a leak of kind "shutdown".

    The answers are complete by then, so the error fails the cell only under `leaks=fail`. An error raised
    before `begin` propagates.
    """

    def __init__(self) -> None:
        self._begun = False

    def begin(self) -> None:
        """Mark the start of the shutdown. Call this once the last answer is stored."""
        self._begun = True

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not self._begun or not isinstance(error, Exception | SystemExit) or isinstance(error, Skip):
            return False
        traceback.print_exception(error)
        sys.stderr.flush()
        report(f"stopping the engine raised {type(error).__name__}: {' '.join(str(error).split())}")
        return True


def report(detail: str) -> None:
    """Record a problem with the engine's shutdown on the attempt."""
    channel.send(channel.LeakFound("shutdown", detail[:_MAX_DETAIL_LENGTH]))
