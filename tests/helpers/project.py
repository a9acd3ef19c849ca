"""Runs the matrixrun command in a project folder, as a user would."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

MATRIXRUN = shutil.which("matrixrun", path=Path(sys.executable).parent) or "matrixrun"


@dataclass
class Outcome:
    code: int
    output: str
    folder: Path

    @property
    def results(self):
        assert (self.folder / "results.json").exists(), self.output
        return json.loads((self.folder / "results.json").read_text())

    @property
    def cells(self):
        """The cells by id, or by case name where that is the only axis."""
        return {cell["id"].removeprefix("case="): cell for cell in self.results["cells"]}

    @property
    def verdicts(self):
        return {id: cell["verdict"] for id, cell in self.cells.items()}

    def log(self, id, attempt=-1):
        return (self.folder / self.cells[id]["attempts"][attempt]["log"]).read_text(errors="replace")


class Project:
    def __init__(self, path):
        self.path = Path(path)
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("CUDA_VISIBLE", "GITHUB_", "PYTEST_"))
        }
        self.env = {**inherited, "MATRIXRUN_CACHE": str(self.path / ".cache")}

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def start(self, *arguments, env=None, prefix=()):
        """Start matrixrun in a new session, so that a test can signal its whole group as a terminal does."""
        return subprocess.Popen(
            [*prefix, MATRIXRUN, *map(str, arguments)],
            cwd=self.path,
            env={**self.env, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def finish(self, process, timeout=600):
        try:
            output = process.communicate(timeout=timeout)[0]
        finally:
            process.kill()
        return Outcome(process.returncode, output, (self.path / "reports" / "latest").resolve())

    def run(self, *arguments, timeout=600, **options):
        return self.finish(self.start(*arguments, **options), timeout)

    def processes(self):
        """Return the command lines of the live processes of this project's runs, including Ray's."""
        found = []
        for process in psutil.process_iter():
            try:
                marked = process.environ().get("MATRIXRUN_CACHE") == self.env["MATRIXRUN_CACHE"]
                if (marked or process.cwd() == str(self.path)) and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process.cmdline())
            except psutil.Error:
                continue
        return found


def eventually(condition, seconds=120):
    """Returns the condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value
