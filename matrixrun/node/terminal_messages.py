"""The messages that connect a debugged attempt to the user's terminal. The agent only forwards them.

The runner sends one `TerminalInput` for each `InputWanted`. That keeps the input in order, which Ray does not
do for the calls of a threaded actor, and leaves in the user's pipe what the cell is not ready to read.
"""

from collections.abc import Sequence
from dataclasses import dataclass

# JSON cannot hold bytes, and this encoding gives each byte a character of its own.
ENCODING = "latin-1"


@dataclass(frozen=True, kw_only=True)
class TerminalSpec:
    """How the attempt's standard streams are connected."""

    size: Sequence[int] | None  # The columns and lines of a pseudo-terminal, or None for pipes.
    name: str  # The value of TERM.
    masked: bool  # Whether secrets are masked in the live output. They always are in the log.


@dataclass(frozen=True)
class TerminalOutput:
    id: int
    text: str


@dataclass(frozen=True)
class InputWanted:
    """The attempt has started, or has been given all earlier input."""

    id: int


@dataclass(frozen=True)
class TerminalInput:
    id: int
    text: str | None  # None closes the attempt's standard input.
    size: Sequence[int] | None = None
