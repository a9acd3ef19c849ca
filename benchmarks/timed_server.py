"""An OpenAI-compatible server that only waits, and is fast enough to stream to hundreds of clients.

python benchmarks/timed_server.py PORT TTFT GAP. A GET returns what it has measured of itself since the last.
"""

import asyncio
import gc
import json
import re
import statistics
import sys
import time

PORT, TTFT, GAP = int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])
HEAD = b"HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
ttfts: list[float] = []
streams = {"now": 0, "most": 0}


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(**fields: object) -> bytes:
    fixed = {"id": "cmpl-0123456789abcdef", "object": "text_completion", "created": 1, "model": "timed"}
    return chunk(f"data: {json.dumps(fixed | fields)}\n\n".encode())


TOKEN = event(choices=[{"index": 0, "text": " word", "logprobs": None, "finish_reason": None}])


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport, self.buffer, self.loop = transport, b"", asyncio.get_running_loop()

    def data_received(self, data: bytes) -> None:
        self.start = time.monotonic()
        self.buffer += data
        head, found, body = self.buffer.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if not found or len(body) < (int(length[1]) if length else 0):
            return
        if head.startswith(b"POST /v1/completions"):
            self.tokens = json.loads(body)["max_tokens"]
            streams["now"] += 1
            streams["most"] = max(streams.values())
            self.transport.write(HEAD)
            self.loop.call_at(self.start + TTFT, self.send_token, 0)
        elif head.startswith(b"GET /measured"):
            self.finish(HEAD + chunk(json.dumps([statistics.median(ttfts), streams["most"]]).encode()))
            ttfts.clear()
        else:
            self.finish(HEAD + chunk(b'{"data": [{"id": "timed", "root": "timed"}]}'))

    def send_token(self, index: int) -> None:
        if index == 0:
            ttfts.append(time.monotonic() - self.start)
        self.transport.write(TOKEN)
        if index + 1 < self.tokens:
            self.loop.call_at(self.start + TTFT + (index + 1) * GAP, self.send_token, index + 1)
        else:
            streams["now"] -= 1
            usage = event(choices=[], usage={"prompt_tokens": 1, "completion_tokens": self.tokens})
            self.finish(usage + chunk(b"data: [DONE]\n\n"))

    def finish(self, data: bytes) -> None:
        self.transport.write(data + chunk(b""))
        self.transport.close()


async def serve() -> None:
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", PORT, backlog=4096)
    await server.serve_forever()


gc.disable()
asyncio.run(serve())
