"""Recognises an orderly shutdown or a deliberate interrupt, after which most errors are only noise."""

import re
from dataclasses import dataclass

from matrixrun.diagnose.ranking import PrintedAs, Specificity

_LASTS_FOR = 10  # lines of ordinary output

_ORDERLY = re.compile(
    r"\[shutdown\].*(?:trigger|send sigterm)|Shutdown initiated|Shutting down FastAPI|\bSIGTERM received"
)
_INTERRUPT = re.compile(r"\^C|KeyboardInterrupt:?$|.{0,80}\bReceived (?:Signals\.SIGINT|2) death signal")
_SURVIVABLE = (PrintedAs.LOGGED, PrintedAs.BACKGROUND, PrintedAs.MENTION, PrintedAs.MAYBE_HANDLED)


@dataclass(frozen=True)
class Shutdown:
    progress: int  # lines of ordinary output before it began
    interrupted: bool  # a person pressed Ctrl-C

    def explains(
        self, progress: int, specificity: Specificity, printed_as: PrintedAs, *, in_worker: bool, fatal: bool
    ) -> bool:
        """Whether an error that is printed at `progress` only follows from this shutdown."""
        if progress - self.progress >= _LASTS_FOR:
            return False
        if specificity is Specificity.ROOT:
            return printed_as in _SURVIVABLE and not fatal
        ends_program = printed_as in (PrintedAs.UNCAUGHT, PrintedAs.REPORTED) and not in_worker
        return self.interrupted or not ends_program


def find_shutdown(text: str, progress: int) -> Shutdown | None:
    """Return the shutdown that this line announces, if it does."""
    if _INTERRUPT.match(text):
        return Shutdown(progress, interrupted=True)
    return Shutdown(progress, interrupted=False) if _ORDERLY.search(text) else None
