"""Runs a cell without a node, but as a node does: with a config file, a channel and a new interpreter."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from matrixrun.cell.channel import LeakFound, PhaseStarted, Result, decode

ROOT = Path(__file__).parents[2]
COLD = "import sys; from matrixrun.cell.main import main; sys.exit(main())"


def cell_config(**changes):
    config = {
        "device": "cpu",
        "driver": "vllm",
        "model": {"id": None, "revision": None},
        "parallel": {"tp": 1, "pp": 1, "replicas": 1},
        "resources": {"gpus": None, "gpu_memory": None, "cpus": None},
        "engine": {},
        "env": {},
        "vars": {},
        "compare": {},
        "workload": {
            "task": "generate",
            "rows": None,
            "data": None,
            "sampling": {},
            "phases": [],
            "checks": {},
        },
    }
    for key, value in changes.items():
        config[key] = {**config[key], **value} if isinstance(value, dict) else value
    return config


@dataclass
class CellRun:
    status: int
    log: str
    messages: list
    out: Path

    @property
    def results(self):
        return [
            {"metrics": m.metrics, "skipped": m.skipped, "cause": m.cause and vars(m.cause)}
            for m in self.messages
            if isinstance(m, Result)
        ]

    @property
    def phases(self):
        return [message.name for message in self.messages if isinstance(message, PhaseStarted)]

    @property
    def leaks(self):
        return [vars(message) for message in self.messages if isinstance(message, LeakFound)]

    @property
    def lines(self):
        lines = (self.out / "outputs.jsonl").read_text().splitlines()
        return sorted(map(json.loads, lines), key=lambda line: line["row"])


def run_cell(folder, config, *, script=COLD, env=None, timeout=60):
    out, channel, log = folder / "out", folder / "channel", folder / "log"
    out.mkdir(exist_ok=True)
    channel.write_text("")
    (folder / "cell.json").write_text(json.dumps(config))
    variables = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join((str(ROOT), str(folder))),
        "MATRIXRUN_CELL": str(folder / "cell.json"),
        "MATRIXRUN_OUT": str(out),
        "MATRIXRUN_CHANNEL": str(channel),
        "MATRIXRUN_ATTEMPT": "1",
        **(env or {}),
    }
    with log.open("ab") as file:
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, cwd=folder, env=variables, stdout=file, stderr=file, timeout=timeout)
    messages = [decode(line) for line in channel.read_bytes().splitlines()]
    return CellRun(done.returncode, log.read_text(errors="replace"), messages, out)
