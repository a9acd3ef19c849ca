"""Tells the code in a cell which part of its attempt it runs in, and how to reach the other parts."""

import json
import os
from dataclasses import dataclass

from matrixrun.core.parts import MAIN_ROLE

LOOPBACK = "127.0.0.1"
PARTS_VARIABLE = "MATRIXRUN_PARTS"  # A JSON list with the fields of each `PartAddress`.
INDEX_VARIABLE = "MATRIXRUN_PART"  # This part's position in that list.
TOKEN_VARIABLE = "MATRIXRUN_PARTS_TOKEN"
_MASTER_PORT_OFFSET = 9


@dataclass(frozen=True, kw_only=True)
class PartAddress:
    """One part of the running attempt."""

    role: str = MAIN_ROLE
    rank: int = 0  # Which of its role's nodes it is on, from 0.
    nodes: int = 1  # How many nodes its role has.
    host: str = LOOPBACK  # The address to listen on and to connect to.
    port: int = 0  # The first of 100 ports that are this part's alone.
    companion: bool = False  # Whether it only serves the others, and is ended once they have passed.

    @property
    def master_port(self) -> int:
        return self.port + _MASTER_PORT_OFFSET


def all_parts() -> list[PartAddress]:
    """Return the parts by role, and within a role by rank."""
    if listed := os.environ.get(PARTS_VARIABLE):
        return [PartAddress(**fields) for fields in json.loads(listed)]
    return [PartAddress(port=int(os.environ.get("MATRIXRUN_PORT", 0)))]


def this_part() -> PartAddress:
    return all_parts()[int(os.environ.get(INDEX_VARIABLE, 0))]


def of_role(name: str) -> list[PartAddress]:
    return [part for part in all_parts() if part.role == name]


def token() -> str:
    """Return the random secret that the parts of this attempt share. It is "" if there is one part."""
    return os.environ.get(TOKEN_VARIABLE, "")
