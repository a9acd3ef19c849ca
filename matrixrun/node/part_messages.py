"""The messages with which the runner starts the parts of an attempt together, and ends them together.

Each node locks ports for its part, and sends `PartReady`. Once all have, the runner sends each `StartPart`,
with everyone's address. An attempt of one part needs none of these messages.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from matrixrun.cell.parts import PartAddress
from matrixrun.core.parts import MAIN_ROLE

# failure: another part has not passed
# silence: no part has made progress for its `timeout.silence`
# done:    the parts that this companion served have passed
EndReason = Literal["failure", "silence", "done"]
# A symptom and a wrapper are errors that another part's fault may explain. See conf/causes/errors.yaml.
CauseClass = Literal["root", "symptom", "wrapper"]


@dataclass(frozen=True, kw_only=True)
class PartSpec:
    """Which part of its attempt a task is."""

    index: int = 0
    count: int = 1
    role: str = MAIN_ROLE
    rank: int = 0
    nodes: int = 1  # How many nodes its role has.
    companion: bool = False
    spans_nodes: bool = False  # Whether some part of the attempt is on another node.


@dataclass(frozen=True)
class PartReady:
    id: int
    address: PartAddress
    time: float  # By the node's clock.


@dataclass(frozen=True)
class StartPart:
    id: int
    addresses: Sequence[PartAddress]
    token: str = ""


@dataclass(frozen=True)
class PartSilence:
    """A part has now been without progress for its `timeout.silence`, or has made progress again."""

    id: int
    is_silent: bool


@dataclass(frozen=True)
class EndPart:
    id: int
    reason: EndReason
