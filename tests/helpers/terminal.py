"""Runs matrixrun on a real pseudo-terminal, and types into it."""

import fcntl
import os
import select
import signal
import subprocess
import termios
import time

from project import MATRIXRUN


def _take_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    # A shell starts a background job, such as this test run, with these signals ignored.
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


class Terminal:
    def __init__(self, project, *arguments, env=None, size=(30, 100)):
        self._master, self._slave = os.openpty()
        self.resize(*size)
        self._first_modes = termios.tcgetattr(self._slave)
        self._output, self._seen = b"", 0
        self.process = subprocess.Popen(
            [MATRIXRUN, *arguments],
            cwd=project.path,
            env={**project.env, "TERM": "xterm", "NO_COLOR": "1", **(env or {})},
            stdin=self._slave,
            stdout=self._slave,
            stderr=self._slave,
            start_new_session=True,
            preexec_fn=_take_terminal,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)

    @property
    def output(self):
        return self._output.decode(errors="replace").replace("\r\n", "\n")

    @property
    def has_first_modes(self):
        return termios.tcgetattr(self._slave) == self._first_modes

    def resize(self, lines, columns):
        termios.tcsetwinsize(self._master, (lines, columns))

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, text):
        """Wait for `text` in the output that follows the last match."""
        self._read_until(lambda: self._output.find(text.encode(), self._seen) >= 0 or self._has_exited())
        start = self._output.find(text.encode(), self._seen)
        assert start >= 0, f"no {text!r} in:\n{self.output}"
        self._seen = start + len(text.encode())

    def answer(self, prompt, line):
        self.expect(prompt)
        self.type(f"{line}\r")

    def finish(self):
        self._read_until(self._has_exited)
        return self.process.returncode

    def _has_exited(self):
        return self.process.poll() is not None and not select.select([self._master], [], [], 0)[0]

    def _read_until(self, condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert time.monotonic() < deadline, self.output
            if select.select([self._master], [], [], 0.05)[0]:
                self._output += os.read(self._master, 1 << 16)
