"""Starts a server, waits until it is ready, and stops it. Nothing here sends a workload."""

import json
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import NoReturn

from matrixrun.cell import counters, parts, replicas, shutdown
from matrixrun.cell.drivers.openai import connection, log_tail
from matrixrun.cell.drivers.openai.connection import Address
from matrixrun.cell.drivers.openai.replies import error_message
from matrixrun.cell.processes import describe_exit, wait_for_exit

HOST = parts.LOOPBACK
STOP_SECONDS = 30.0
_POLL_SECONDS = 0.1
_VLLM_PORT_OFFSET = 10
_CRASH_WAIT_SECONDS = 1.0
# SGLang generates a token to answer /health, which takes over a second.
_REPLY_SECONDS = 10.0
# A server that the cell did not start has this long to accept a connection.
_CONNECT_SECONDS = 5.0


class ServerDied(Exception):
    """Raised if the server exits while it is needed. An error in its log outranks this one as the cause."""


class ServerNotReady(Exception):
    """Raised if the server does not get ready. An error in its log outranks this one as the cause."""


@dataclass
class Server:
    """An OpenAI-compatible server. It has a process if this part of the cell started it."""

    address: Address
    process: BaseProcess | None = None
    workloads: int = 0  # How many this process has sent to it.
    role: str | None = None  # Set if another part of the cell started it.

    def wait_until_ready(self, path: str, timeout: float | None = None) -> None:
        """Poll a path until it answers 200. Fail as soon as waiting cannot help."""
        start, last_status = time.monotonic(), None
        is_ours = bool(self.process or self.role)
        if self.role:
            print(f"Waiting for the server of the role {self.role}, at {self.address.url}", flush=True)
        while True:
            self.require_alive("before it was healthy")
            try:
                reply = connection.get(self.address, path, min(_REPLY_SECONDS, timeout or _REPLY_SECONDS))
            except OSError as error:
                state = f"gives no reply ({str(error) or 'timed out'})"
                is_final = not is_ours and time.monotonic() - start > _CONNECT_SECONDS
            else:
                if reply.status == 200:
                    return
                state = f"answers HTTP {reply.status}: {error_message(reply.body)}"
                # A line for each poll would keep `timeout.silence` from ending a server that hangs.
                if reply.status != last_status:
                    print(f"Waiting for the server: {path} {state}\n", end="", flush=True)
                    last_status = reply.status
                # A server that is starting may add its routes late, but it does not change its key.
                is_final = reply.status in (401, 403) or (not is_ours and reply.status < 500)
            waited = time.monotonic() - start
            if is_final or (timeout and waited > timeout):
                logged = log_tail.quote_error() if self.process else ""
                problem = f"is not ready after {waited:.0f} s: {path} {state}{logged}"
                raise ServerNotReady(f"the server at {self.address.url} {problem}")
            time.sleep(_POLL_SECONDS)

    def require_alive(self, when: str = "while it was serving") -> None:
        if self.process and (status := self.process.exitcode) is not None:
            # A server that was killed has had no chance to say why.
            logged = "" if status == -signal.SIGKILL else log_tail.quote_error()
            raise ServerDied(f"the server {describe_exit(status)} {when}{logged}") from None

    def wait_while_alive(self) -> NoReturn:
        """Let the server answer other parts of the cell. The node ends this part once they have passed."""
        while True:
            self.require_alive()
            time.sleep(_POLL_SECONDS)

    def raise_if_dying(self) -> None:
        """Call this after a failed request. A crash first shows as that, but its exit status says more."""
        if self.process and wait_for_exit(self.process, _CRASH_WAIT_SECONDS):
            self.require_alive()

    def read_optional(self, path: str) -> bytes:
        """Return a page that is no part of OpenAI's API, or no bytes if this server lacks it."""
        try:
            reply = connection.get(self.address, self.address.root + path, _REPLY_SECONDS)
        except OSError:
            return b""
        return reply.body if reply.status == 200 else b""

    def first_model(self) -> str:
        reply = connection.get(self.address, f"{self.address.base}/models", _REPLY_SECONDS)
        return str(json.loads(reply.body)["data"][0]["id"])

    def read_counters(self) -> dict[str, float]:
        return counters.from_prometheus(self.read_optional("/metrics").decode(errors="replace"))

    def counters_since(self, before: Mapping[str, float]) -> dict[str, float]:
        """Return what was counted during a workload, given the reading from before it."""
        return counters.increase(before, self.read_counters())


def local_address(port: int, api_key: str | None, host: str = HOST) -> Address:
    return Address(f"http://{f'[{host}]' if ':' in host else host}:{port}/v1", api_key)


def replica_ports(first_port: int, count: int) -> list[int]:
    """Return what `claim_port` gives each replica in the part whose ports begin at `first_port`."""
    if count == 1:
        return [first_port]
    environ = {"MATRIXRUN_PORT": str(first_port), "VLLM_PORT": str(first_port + _VLLM_PORT_OFFSET)}
    return [int(replicas.replica_variables(environ, each, count, 1)["VLLM_PORT"]) for each in range(count)]


def claim_port(count: int) -> int:
    """Return a free port for the server of this replica, which is one of `count`."""
    if count == 1:
        return int(os.environ["MATRIXRUN_PORT"])
    # Each replica has its own part of the attempt's ports, from VLLM_PORT on.
    port = int(os.environ["VLLM_PORT"])
    os.environ["VLLM_PORT"] = str(port + 1)
    return port


@contextmanager
def start(serve: Callable[[], object], address: Address) -> Iterator[Server]:
    """Call `serve` in a fork, which shares the cell's log. Leaving the context stops that process."""
    process = multiprocessing.get_context("fork").Process(target=serve)
    process.start()
    server = Server(address, process)
    try:
        yield server
        server.require_alive("after its last answer")
    finally:
        stopped = shutdown.stop([process], STOP_SECONDS)
    if not stopped:
        shutdown.report(f"the server was still running {STOP_SECONDS:g} s after SIGTERM")
    elif process.exitcode not in (0, -signal.SIGTERM, 128 + signal.SIGTERM):
        shutdown.report(f"the server {describe_exit(process.exitcode or 0)} while it shut down")
