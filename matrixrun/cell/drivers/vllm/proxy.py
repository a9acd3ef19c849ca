"""An HTTP proxy that has one server compute each prompt, and another generate the answer.

The protocol is that of vLLM's NixlConnector. A connector that finds a prompt in a shared store needs only
the same order of requests. The proxy holds no key: it passes the client's on, and the servers check it.
"""

import asyncio
import http.client
import io
import itertools
import json
import socket
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from matrixrun.cell.drivers.openai import connection
from matrixrun.cell.drivers.openai.connection import Address, Receiver, Reply
from matrixrun.cell.drivers.openai.replies import error_message
from matrixrun.cell.drivers.openai.server import HOST

_GENERATING_PATHS = ("/v1/completions", "/v1/chat/completions")
_TRANSFER = "kv_transfer_params"
# vLLM refuses `stream_options` without a stream, and a `min_tokens` above `max_tokens`.
_DECODE_ONLY_FIELDS = ("stream_options", "min_tokens", "max_completion_tokens")
_BACKLOG = 4096


class _ErrorReply(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class _Request:
    path: str
    api_key: str | None
    body: bytes | None


class _Response:
    """Writes one reply. Its body is chunked, so that the client can tell if it is cut off."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self.content_type = "application/json"
        self.has_begun = False

    def write(self, status: int, data: bytes) -> None:
        if self._writer.is_closing():
            # This closes the connection to the decode server too, which then drops the request.
            raise ConnectionAbortedError("the client has gone")
        if not self.has_begun:
            self.has_begun = True
            lines = [f"HTTP/1.1 {status} {http.client.responses.get(status, '')}"]
            lines += [f"Content-Type: {self.content_type}", "Transfer-Encoding: chunked", "Connection: close"]
            self._writer.write("\r\n".join([*lines, "", ""]).encode())
        if data:
            self._writer.write(b"%x\r\n%b\r\n" % (len(data), data))

    def finish(self, status: int, data: bytes) -> None:
        self.write(status, data)
        self._writer.write(b"0\r\n\r\n")


def listen() -> socket.socket:
    """Return a socket for `Proxy.serve`, on a free port of loopback."""
    return socket.create_server((HOST, 0), backlog=_BACKLOG)


class Proxy:
    """Sends prompts to the prefill servers in turn, and everything else to the decode server."""

    def __init__(self, prefill_urls: Sequence[str], decode_url: str) -> None:
        self._prefill_urls, self._decode_url = itertools.cycle(prefill_urls), decode_url

    def serve(self, listener: socket.socket) -> None:
        """Answer requests until the process is ended."""
        connection.raise_open_file_limit()
        asyncio.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._handle, sock=listener, backlog=_BACKLOG)
        await server.serve_forever()

    async def _handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        response = _Response(writer)
        with closing(writer), suppress(ConnectionError, asyncio.IncompleteReadError):
            try:
                await self._answer(await _read_request(reader), response)
            except _ErrorReply as error:
                if response.has_begun:
                    print(f"The proxy has cut a reply off: {error}", flush=True)
                else:
                    response.content_type = "application/json"
                    response.finish(error.status, json.dumps({"error": {"message": str(error)}}).encode())

    async def _answer(self, request: _Request, response: _Response) -> None:
        body = request.body
        if body is not None and request.path in _GENERATING_PATHS:
            # Some connectors find a request's cache by its id, so both sides must get the same one.
            fields = {"request_id": uuid.uuid4().hex, **_parse_object(body, 400, "the request")}
            body = json.dumps({**fields, **await self._prefill(request, fields)}).encode()
            if fields.get("stream"):
                response.content_type = "text/event-stream"
        reply = await _send(
            "decode", self._decode_url, request, body, lambda data, _: response.write(200, data)
        )
        response.finish(reply.status, reply.body)

    async def _prefill(self, request: _Request, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Have the prompt computed, and return the fields that tell the decode server where its cache is."""
        body = {name: value for name, value in fields.items() if name not in _DECODE_ONLY_FIELDS}
        body |= {"max_tokens": 1, "stream": False}
        body[_TRANSFER] = {"do_remote_decode": True, "do_remote_prefill": False}
        reply = await _send("prefill", next(self._prefill_urls), request, json.dumps(body).encode())
        if reply.status != 200:
            raise _ErrorReply(reply.status, f"from the prefill server: {error_message(reply.body)}")
        transfer = _parse_object(reply.body, 502, "the reply of the prefill server").get(_TRANSFER)
        return {_TRANSFER: transfer} if transfer else {}


async def _read_request(reader: asyncio.StreamReader) -> _Request:
    first_line, _, rest = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")
    headers = http.client.parse_headers(io.BytesIO(rest))
    api_key = headers.get("Authorization", "").removeprefix("Bearer ") or None
    length = headers.get("Content-Length", "")
    match first_line.decode(errors="replace").split():
        case ["GET", path, _]:
            return _Request(path, api_key, None)
        case ["POST", path, _] if length.isdecimal():
            return _Request(path, api_key, await reader.readexactly(int(length)))
    raise _ErrorReply(400, "the proxy takes only a GET, or a POST with a Content-Length")


async def _send(
    role: str, url: str, request: _Request, body: bytes | None, receiver: Receiver | None = None
) -> Reply:
    try:
        return await connection.request(Address(url, request.api_key), request.path, body, receiver)
    except OSError as error:
        raise _ErrorReply(502, f"the request to the {role} server at {url} failed: {error}") from None


def _parse_object(data: bytes, status: int, what: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(data), dict):
            return value
    raise _ErrorReply(status, f"{what} is not a JSON object")
