"""An OpenAI-compatible server with known timings, which misbehaves on demand.

It answers with the words of the prompt. A prompt that starts with the name of a fault causes that fault.
"""

import argparse
import json
import os
import signal
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Stub(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port=0, *, key=None, fields=(), status=200, together=1, ttft=0.0, gap=0.0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.key, self.fields, self.status, self.ttft, self.gap = key, fields, status, ttft, gap
        self.together = threading.Barrier(together, timeout=60)
        self.requests, self.arrivals, self.in_flight, self.most_in_flight = [], [], set(), 0

    def handle_error(self, request, client_address):
        pass  # A client that has failed closes its other connections.


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status, body):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain" if isinstance(body, str) else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def event(self, body):
        data = f"data: {body if isinstance(body, str) else json.dumps(body)}\r\n\r\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def do_GET(self):
        stub = self.server
        if stub.key and self.headers["Authorization"] != f"Bearer {stub.key}":
            self.reply(401, {"error": {"message": "wrong key"}})
        elif self.path == "/v1/models":
            self.reply(stub.status, {"data": []} if stub.status == 200 else {"error": {"message": "loading"}})
        elif self.path == "/metrics":
            lines = [
                f'vllm:prefix_cache_{name}_total{{engine="{engine}"}} {100 + each * len(stub.requests)}.0\n'
                for name, each in (("queries", 4), ("hits", 1))
                for engine in (0, 1)
            ]
            self.reply(200, "".join(lines))
        elif self.path == "/openapi.json" and stub.fields:
            schema = {"properties": {name: {} for name in stub.fields}}
            post = {"requestBody": {"content": {"application/json": {"schema": schema}}}}
            self.reply(200, {"paths": {"/v1/completions": {"post": post}}})
        else:
            self.reply(404, "no such page")

    def do_POST(self):
        stub = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        stub.requests.append(body)
        stub.arrivals.append(time.monotonic())
        stub.in_flight.add(self)
        stub.most_in_flight = max(stub.most_in_flight, len(stub.in_flight))
        stub.together.wait()
        prompt = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
        words = [f"{word} " for word in (prompt.split() if isinstance(prompt, str) else prompt)]
        if "refuse " in words:
            return self.reply(400, {"error": {"message": "the prompt is too long"}})
        if "garble " in words:
            return self.reply(200, {"error": {"message": "it broke"}})
        usage = {"prompt_tokens": len(words), "completion_tokens": len(words)}
        if not body.get("stream"):
            choice = {"text": "".join(words), "finish_reason": "length"}
            return self.reply(200, {"choices": [choice], "usage": usage})
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        for index, word in enumerate(words):
            time.sleep(stub.gap if index else stub.ttft)
            if word == "die ":
                os.kill(os.getpid(), signal.SIGKILL)
            if word == "cut ":
                self.close_connection = True
                return None
            self.event(
                {"error": {"message": "it broke"}} if word == "break " else {"choices": [{"text": word}]}
            )
        stub.in_flight.discard(self)
        self.event({"choices": [], "usage": usage})
        self.event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")
        return None


@contextmanager
def running(**options):
    with Stub(**options) as stub:
        threading.Thread(target=stub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield stub
        finally:
            stub.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--status", type=int, default=200)
    parser.add_argument("--key")
    options = vars(parser.parse_args())
    Stub(**options).serve_forever()
