"""The stub server, with prompts that harm it. It logs each prompt, and appends each start to a file."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import stub_server


class Handler(stub_server.Handler):
    def reply(self, status, body):
        if self.command == "POST":
            text = body["choices"][0]["text"]
            logged = {"answers": text, "salt": self.server.requests[-1].get("cache_salt")}
            os.write(1, json.dumps(logged).encode() + b"\n")  # One write keeps the threads' lines apart.
            # Once a request has held that word, all that lack it get a wrong answer. "old" is immune.
            poisonous = ["poison" in json.dumps(request) for request in self.server.requests]
            if any(poisonous) and not poisonous[-1] and os.environ.get("ENGINE") != "old":
                body["choices"][0]["text"] = "nonsense"
            if "crash" in text:
                os._exit(3)
            if "leak" in text:
                subprocess.run("setsid sleep 600 &", shell=True, check=True)
            if "allocate" in text:
                from pynvml import allocate

                memory = allocate(int(text.split()[1]))
                time.sleep(0.8)
                memory.unlink()
            while "hang" in text and not (folder / "go").exists():
                (folder / "hanging").touch()
                time.sleep(0.05)
        super().reply(status, body)


if __name__ == "__main__":
    port, folder = int(sys.argv[1]), Path(sys.argv[2])
    with (folder / f"starts-{os.environ.get('ENGINE', '')}").open("a") as starts:
        starts.write("x")
    stub = stub_server.Stub(port, fields=("prompt", "model", "stop", "cache_salt"))
    stub.RequestHandlerClass = Handler
    stub.serve_forever()
