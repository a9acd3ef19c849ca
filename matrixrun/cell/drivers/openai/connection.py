"""Sends one HTTP request, and hands over the reply's bytes with the time at which they arrived.

A cell has only the standard library, whose clients block. With a thread for each of hundreds of streams, the
wait for the interpreter's lock would be measured as the server's latency. Proxy variables are not read.
"""

import asyncio
import functools
import resource
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

Receiver = Callable[[bytes, float], None]


class ServerDisconnectedError(ConnectionError):
    """Raised for a reply that is cut off or is not HTTP. The log parser knows this name as a symptom."""


@dataclass(frozen=True)
class Address:
    """Where a server is, and the key that it wants."""

    url: str  # The base of OpenAI's endpoints, such as `http://127.0.0.1:8000/v1`.
    api_key: str | None = field(default=None, repr=False)

    @functools.cached_property
    def base(self) -> str:
        """The path of `url`."""
        return urlsplit(self.url).path.rstrip("/") or "/v1"

    @property
    def root(self) -> str:
        """The path under which a server has the endpoints that are not OpenAI's, such as `/metrics`."""
        return self.base.removesuffix("/v1")


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes  # Empty if a receiver was given it.
    sent: float  # By `time.perf_counter`, like `ended`. The connection is open by then.
    ended: float


async def request(
    address: Address, path: str, body: bytes | None = None, receiver: Receiver | None = None
) -> Reply:
    """POST a JSON body, or GET without one. `receiver` gets the body of a reply with status 200."""
    url, loop = urlsplit(address.url), asyncio.get_running_loop()
    secure = url.scheme == "https"
    lines = [f"{'GET' if body is None else 'POST'} {path} HTTP/1.1", f"Host: {url.netloc}"]
    lines += ["User-Agent: matrixrun", "Connection: close"]
    if address.api_key:
        lines.append(f"Authorization: Bearer {address.api_key}")
    if body is not None:
        lines += ["Content-Type: application/json", f"Content-Length: {len(body)}"]
    reader = _ReplyReader(loop.create_future(), receiver)
    # A request that is cancelled while it connects never awaits its error. asyncio would log that error, and
    # it would then be taken for the attempt's cause.
    reader.ended.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
    transport, _ = await loop.create_connection(
        lambda: reader, str(url.hostname), url.port or (443 if secure else 80), ssl=_tls() if secure else None
    )
    try:
        sent = time.perf_counter()
        transport.write("\r\n".join([*lines, "", ""]).encode() + (body or b""))
        ended = await reader.ended
    finally:
        transport.abort()
    return Reply(reader.status, b"".join(reader.parts), sent, ended)


def get(address: Address, path: str, timeout: float) -> Reply:
    """GET a path and wait for the reply. Raise OSError if none comes."""
    return asyncio.run(asyncio.wait_for(request(address, path), timeout))


def raise_open_file_limit() -> None:
    """Allow the most open files possible. Each request has a socket, and the usual limit is 1,024."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class _ReplyReader(asyncio.Protocol):
    """Parses a reply whose body is chunked, has a stated length, or ends with the connection."""

    def __init__(self, ended: "asyncio.Future[float]", receiver: Receiver | None) -> None:
        self.ended = ended
        self.status = 0  # Until the head has arrived.
        self.parts: list[bytes] = []
        self._receiver = receiver
        self._buffer = b""
        self._chunked = False
        self._remaining: int | None = None  # Bytes of the body, or of the current chunk.

    def data_received(self, data: bytes) -> None:
        now = time.perf_counter()
        if self.ended.done():
            return
        self._buffer += data
        try:
            if (self.status or self._read_head()) and self._read_body(now):
                self.ended.set_result(now)
        except Exception as error:
            self.ended.set_exception(error)

    def connection_lost(self, exc: Exception | None) -> None:
        self._receiver = None
        if self.ended.done():
            return
        if self.status and not self._chunked and self._remaining is None and exc is None:
            self.ended.set_result(time.perf_counter())
        else:
            when = "in the middle of its reply" if self.status else "without a reply"
            self.ended.set_exception(ServerDisconnectedError(f"the server closed the connection {when}"))

    def _read_head(self) -> bool:
        """Return whether the whole head has arrived."""
        head, found, rest = self._buffer.partition(b"\r\n\r\n")
        if not found:
            return False
        first, *lines = head.lower().split(b"\r\n")
        if not (first.startswith(b"http/1.") and first[9:12].isdigit()):
            raise ServerDisconnectedError(f"the reply is not HTTP: {head[:80]!r}")
        headers = {name: value.strip() for name, _, value in (line.partition(b":") for line in lines)}
        self.status, self._buffer = int(first[9:12]), rest
        self._chunked = b"chunked" in headers.get(b"transfer-encoding", b"")
        if not self._chunked and b"content-length" in headers:
            self._remaining = int(headers[b"content-length"])
        return True

    def _read_body(self, now: float) -> bool:
        """Pass on what has arrived of the body, and return whether it is complete."""
        while self._buffer:
            if self._chunked and not self._remaining:
                size, found, rest = self._buffer.removeprefix(b"\r\n").partition(b"\r\n")
                if not found:
                    return False
                self._remaining, self._buffer = int(size.partition(b";")[0], 16), rest
                if not self._remaining:
                    return True
            part = self._buffer[: self._remaining]
            self._buffer = self._buffer[len(part) :]
            if self._receiver and self.status == 200:
                self._receiver(part, now)
            else:
                self.parts.append(part)
            if self._remaining is not None:
                self._remaining -= len(part)
                if not self._chunked:
                    break
        return not self._chunked and self._remaining == 0
