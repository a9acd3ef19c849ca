"""The messages between the agent, a fork server and a supervisor.

The agent writes a `ServerSetup` to a new fork server's standard input. It then opens one connection for each
task, on which it receives `SupervisorStarted`, sends a `ProcessSpec`, and receives the remaining messages.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matrixrun.cell import json_lines
from matrixrun.cell.channel import PhaseStarted
from matrixrun.core.attempt import Leak
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Config
from matrixrun.core.config import TimeoutConfig
from matrixrun.core.pytest_result import PytestResult
from matrixrun.node.messages import EngineIdle, TaskResult
from matrixrun.node.part_messages import PartSilence
from matrixrun.node.terminal_messages import InputWanted, TerminalOutput, TerminalSpec


@dataclass(frozen=True, kw_only=True)
class ServerSetup:
    """What a new fork server has to import, and what its supervisors need."""

    config: Config | None  # The keys that the imports depend on, or None if there are no imports.
    paths: Sequence[str]  # Folders to put first on `sys.path`.
    causes: Mapping[str, Any]  # The patterns for finding a cause in a log.
    socket_identity: list[int] | None  # From `folders.file_identity`.


@dataclass(frozen=True, kw_only=True)
class ProcessSpec:
    """The process that a supervisor has to start, and its limits."""

    task_id: int
    command: Sequence[str]  # A warm start does not use the command.
    variables: Mapping[str, str]  # Additions to the fork server's environment.
    cwd: str
    scratch: str  # A folder that the supervisor creates, and removes at the end.
    path_prefix: str  # The absolute form of `TaskRequest.path_prefix`.
    raw_timeout: Mapping[str, Any]  # The dict behind `timeout`, which JSON can hold.
    log_cap: int
    secrets: Mapping[str, str]
    config: Config | None = None
    paths: Sequence[str] = ()  # Folders to put first on `sys.path` after a warm start.
    phase: str = "start"  # The initial phase.
    warm: bool = False  # Whether to run the cell in the fork itself, if the server's imports allow that.
    needs_result: bool = False  # Whether exit status 0 is a pass only after a `channel.Result`.
    keeps_engine: bool = False  # Whether the spec of another attempt may follow, for the same process.
    py_spy: str | None = None
    terminal: TerminalSpec | None = None
    end_file: str | None = None  # For one of several parts, where the agent writes the reason to end it.

    @property
    def timeout(self) -> TimeoutConfig:
        return TimeoutConfig(self.raw_timeout)

    @property
    def cell_file(self) -> str:
        return f"{self.scratch}/cell.json"

    @property
    def channel_file(self) -> str:
        return f"{self.scratch}/channel"

    @property
    def temp_folder(self) -> str:
        return f"{self.scratch}/tmp"


@dataclass(frozen=True, kw_only=True)
class SupervisorStarted:
    pid: int
    cold_reason: str | None  # Why the server cannot give a warm start, if it cannot.
    import_seconds: float


@dataclass(frozen=True)
class SupervisorFailed:
    error: str


@dataclass(frozen=True)
class SupervisorHeartbeat:
    """The supervisor is working. It is stuck if it sends no other heartbeat within `timeout` seconds."""

    timeout: float = 60.0


SupervisorMessage = (
    SupervisorStarted
    | SupervisorHeartbeat
    | PhaseStarted
    | SupervisorFailed
    | EngineIdle
    | TaskResult
    | TerminalOutput
    | InputWanted
    | PartSilence
)


def decode_supervisor_message(line: bytes) -> SupervisorMessage:
    message: SupervisorMessage = json_lines.decode(
        line, SupervisorMessage, nested=[Cause, Leak, PytestResult]
    )
    return message
