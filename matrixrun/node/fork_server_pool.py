"""Starts fork servers as tasks need them, and retires the idle ones that were used least recently."""

import contextlib
import logging
import socket
import subprocess
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matrixrun.cell import json_lines
from matrixrun.core.cell import digest
from matrixrun.node import guards
from matrixrun.node.env_vars import base_variables, cache_variables
from matrixrun.node.folders import file_identity
from matrixrun.node.messages import NodeSetup
from matrixrun.node.supervisor_messages import ServerSetup

logger = logging.getLogger(__name__)

# A server with an engine imported takes about 1 GB. Each GPU that has servers of its own adds one to this.
_MAX_IDLE_SERVERS = 4


@dataclass(frozen=True, kw_only=True)
class ServerSpec:
    """Identifies a fork server. Tasks with equal specs share one."""

    python: str
    variables: Mapping[str, str]
    config: Mapping[str, Any] | None = None  # See `ServerSetup`.
    paths: tuple[str, ...] = ()
    cwd: str | None = None  # Unset: the server's own folder.


class ForkServerPool:
    """Finds servers by their sockets, so the agent also uses those that the runner has prestarted."""

    def __init__(self, setup: NodeSetup) -> None:
        self._setup = setup
        self._lock = threading.Lock()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._task_counts: Counter[Path] = Counter()  # By server folder, least recently used first.
        self._gpus: set[str] = set()  # Those that have had servers of their own.

    def start(self, spec: ServerSpec) -> Path:
        """Start the server unless it is running, and return its folder without waiting for its imports."""
        folder = Path(self._setup.work, "s" + digest(vars(spec))[:8])
        if (folder / "socket").exists():
            return folder
        folder.mkdir(exist_ok=True)
        variables = {
            **base_variables(self._setup, spec.python),
            **cache_variables(str(folder)),
            "TMPDIR": str(folder),
            # With this, torch checks for a GPU without initialising CUDA.
            **({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"} if spec.config else {}),
            **spec.variables,
        }
        with socket.socket(socket.AF_UNIX) as listener, (folder / "log").open("ab") as log:
            listener.bind(str(folder / "socket"))
            listener.listen(1024)
            arguments = [str(folder), str(listener.fileno())]
            try:
                server = subprocess.Popen(
                    [spec.python, "-m", "matrixrun.node.fork_server", *arguments],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    cwd=spec.cwd or folder,
                    env=variables,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
            except (OSError, ValueError):
                self.retire(folder)
                raise
        self._processes.append(server)
        assert server.stdin is not None
        setup = ServerSetup(
            config=spec.config,
            paths=spec.paths,
            causes=self._setup.causes,
            socket_identity=file_identity(folder / "socket"),
        )
        server.stdin.write(json_lines.encode(setup))
        server.stdin.flush()
        logger.info("Started the fork server %s on %s", folder.name, spec.python)
        return folder

    @contextlib.contextmanager
    def connect(self, spec: ServerSpec) -> Iterator[tuple[socket.socket, Path]]:
        """Yield a connection to the server, and its folder. A server that has died is restarted."""
        with socket.socket(socket.AF_UNIX) as connection:
            with self._lock:
                folder = self.start(spec)
                self._gpus.update(filter(None, spec.variables.get("CUDA_VISIBLE_DEVICES", "").split(",")))
                if connection.connect_ex(str(folder / "socket")):
                    self.retire(folder)
                    connection.connect(str(self.start(spec) / "socket"))
                self._task_counts[folder] = self._task_counts.pop(folder, 0) + 1
            try:
                yield connection, folder
            finally:
                with self._lock:
                    self._task_counts[folder] -= 1
                    self._retire_oldest()

    @staticmethod
    def retire(folder: Path) -> None:
        """Remove the server's socket. Its guard then kills the server."""
        logger.debug("Retiring the fork server %s", folder.name)
        (folder / "socket").unlink(missing_ok=True)

    def close(self) -> None:
        for server in self._processes:
            _close_stdin(server)
        guards.wait_or_kill(Path(self._setup.work).glob("s*"))
        for server in self._processes:
            server.kill()  # This process only waits for its guard, and may have been stopped too.
            server.wait()

    def _retire_oldest(self) -> None:
        idle = [folder for folder, count in self._task_counts.items() if not count]
        for folder in idle[: -(_MAX_IDLE_SERVERS + len(self._gpus))]:
            self.retire(folder)
            del self._task_counts[folder]
            for server in [server for server in self._processes if server.poll() is not None]:
                _close_stdin(server)
                self._processes.remove(server)


def _close_stdin(server: "subprocess.Popen[bytes]") -> None:
    """Close the pipe that the guard watches. The guard then kills the server."""
    assert server.stdin is not None
    with contextlib.suppress(OSError):
        server.stdin.close()
