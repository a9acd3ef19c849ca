"""One supervised process tree, as the node describes it to a supervisor."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ProcessSpec:
    """Runs `command`, unless it is `warm` and the server has its imports done.

    `variables` go on top of the server's environment. A task that `reports` passes only by sending a
    result. `scratch` is made for it and removed after it.
    """

    command: Sequence[str]
    variables: Mapping[str, str]
    cwd: str
    scratch: str
    path_prefix: str
    timeout: Mapping[str, float | None]
    log_cap: int
    secrets: Mapping[str, str]
    config: Mapping[str, Any] | None = None
    paths: Sequence[str] = ()
    phase: str = "start"
    warm: bool = False
    reports: bool = False
    py_spy: str | None = None

    @property
    def cell_file(self) -> str:
        return f"{self.scratch}/cell.json"

    @property
    def channel(self) -> str:
        return f"{self.scratch}/channel"

    @property
    def temp(self) -> str:
        return f"{self.scratch}/tmp"


def line_of(message: Mapping[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"
