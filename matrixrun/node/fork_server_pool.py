"""Starts fork servers as tasks need them, and retires those that have long had none."""

import contextlib
import socket
import subprocess
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matrixrun.core.cell import digest
from matrixrun.node.env_vars import base_variables, cache_variables
from matrixrun.node.folders import identity
from matrixrun.node.messages import NodeSetup
from matrixrun.node.process_spec import line_of

# One with an engine imported takes about 1 GB.
_MAX_IDLE = 4


@dataclass(frozen=True, kw_only=True)
class ServerSpec:
    """`config` holds what the imports depend on, or is None where there are none."""

    python: str
    variables: Mapping[str, str]
    config: Mapping[str, Any] | None = None
    paths: tuple[str, ...] = ()


class ForkServerPool:
    """A server is found by its socket, so one that the runner started ahead serves the node too."""

    def __init__(self, setup: NodeSetup) -> None:
        self._setup = setup
        self._lock = threading.Lock()
        self._started: list[subprocess.Popen[bytes]] = []
        self._users: Counter[Path] = Counter()

    def start(self, spec: ServerSpec) -> Path:
        """Returns at once. Connections wait in the socket until the imports are done."""
        folder = Path(self._setup.work, "s" + digest(vars(spec))[:8])
        if (folder / "socket").exists():
            return folder
        folder.mkdir(exist_ok=True)
        variables = {
            **base_variables(self._setup, spec.python),
            **cache_variables(str(folder)),
            "TMPDIR": str(folder),
            # Lets torch say whether there is a GPU without starting CUDA.
            **({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"} if spec.config else {}),
            **spec.variables,
        }
        with socket.socket(socket.AF_UNIX) as listener, (folder / "log").open("ab") as log:
            listener.bind(str(folder / "socket"))
            listener.listen(1024)
            arguments = [str(folder), str(listener.fileno()), self._setup.work]
            try:
                server = subprocess.Popen(
                    [spec.python, "-m", "matrixrun.node.fork_server", *arguments],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    cwd=folder,
                    env=variables,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
            except (OSError, ValueError):
                self.retire(folder)
                raise
        self._started.append(server)
        assert server.stdin is not None
        inode = identity(folder / "socket")
        server.stdin.write(line_of({**vars(spec), "causes": self._setup.causes, "inode": inode}))
        server.stdin.flush()
        return folder

    @contextlib.contextmanager
    def connect(self, spec: ServerSpec) -> Iterator[tuple[socket.socket, Path]]:
        with socket.socket(socket.AF_UNIX) as connection:
            with self._lock:
                folder = self.start(spec)
                if connection.connect_ex(str(folder / "socket")):
                    self.retire(folder)
                    connection.connect(str(self.start(spec) / "socket"))
                self._users[folder] = self._users.pop(folder, 0) + 1
            try:
                yield connection, folder
            finally:
                with self._lock:
                    self._users[folder] -= 1
                    self._retire_oldest()

    @staticmethod
    def retire(folder: Path) -> None:
        (folder / "socket").unlink(missing_ok=True)

    def close(self) -> None:
        for server in self._started:
            _cut_lifeline(server)
        for server in self._started:
            server.wait()

    def _retire_oldest(self) -> None:
        for folder in [folder for folder, users in self._users.items() if not users][:-_MAX_IDLE]:
            self.retire(folder)
            del self._users[folder]
            for server in [server for server in self._started if server.poll() is not None]:
                _cut_lifeline(server)
                self._started.remove(server)


def _cut_lifeline(server: "subprocess.Popen[bytes]") -> None:
    assert server.stdin is not None
    with contextlib.suppress(OSError):
        server.stdin.close()
