"""The supervisor's end of the standard streams of a debugged attempt: a pseudo-terminal, or two pipes."""

import contextlib
import fcntl
import os
import termios
from collections.abc import Callable, Mapping, Sequence

from matrixrun.cell import json_lines, processes
from matrixrun.core.masking import Masker
from matrixrun.node.terminal_messages import (
    ENCODING,
    InputWanted,
    TerminalInput,
    TerminalOutput,
    TerminalSpec,
)

_MAX_READ = 1 << 18
_IUTF8 = 0o40000  # Python's termios has the name only from 3.13 on.


class Terminal:
    """Sends the cell's output to the runner, and gives the cell the runner's input.

    The supervisor holds the cell's ends open too, so `reader` never reaches its end or fails.
    """

    def __init__(
        self,
        spec: TerminalSpec,
        task_id: int,
        secrets: Mapping[str, str],
        send: Callable[[TerminalOutput | InputWanted], None],
    ) -> None:
        self._task_id, self._send = task_id, send
        self._masker = Masker(secrets if spec.masked else {}).stream()
        if spec.size:
            self.reader, self.writer = _open_pty(spec.size)
            self._cell_input, self._input = self.writer, self.reader
        else:
            self.reader, self.writer = os.pipe()
            self._cell_input, self._input = os.pipe()
        os.set_blocking(self.reader, False)
        os.set_blocking(self._input, False)
        self._partial_message = self._unwritten = b""
        self._owes_request = True

    def connect_input(self) -> None:
        """Make this the standard input of the calling fork, and put the fork in the foreground."""
        os.dup2(self._cell_input, 0)
        if not os.isatty(0):
            os.close(self._cell_input)
            os.close(self._input)
            return
        os.setpgid(0, 0)
        processes.set_foreground(os.getpid())

    def read_output(self) -> bytes:
        """Send the output that is waiting, and return it unmasked."""
        output = b""
        # A pseudo-terminal gives only 4 KiB at a time.
        with contextlib.suppress(BlockingIOError):
            while len(output) < _MAX_READ and (chunk := os.read(self.reader, _MAX_READ)):
                output += chunk
        self._send_output(self._masker.feed(output))
        return output

    def on_agent_data(self, data: bytes) -> None:
        *lines, self._partial_message = (self._partial_message + data).split(b"\n")
        for line in lines:
            message: TerminalInput = json_lines.decode(line, TerminalInput)
            if message.size and self._input == self.reader:
                _resize(self._input, message.size)
            if message.text is None:
                os.close(self._input)
            else:
                self._unwritten += message.text.encode(ENCODING)
                self._owes_request = True

    def write_input(self) -> None:
        """Give the cell as much input as it takes now, and ask for more once it has all."""
        with contextlib.suppress(BlockingIOError):
            while self._unwritten:
                self._unwritten = self._unwritten[os.write(self._input, self._unwritten) :]
            if self._owes_request:
                self._owes_request = False
                self._send(InputWanted(self._task_id))

    def flush(self) -> None:
        """Send the end of the output, which was held back if it looks like the start of a secret."""
        self._send_output(self._masker.flush())

    def _send_output(self, output: bytes) -> None:
        if output:
            self._send(TerminalOutput(self._task_id, output.decode(ENCODING)))


def _open_pty(size: Sequence[int]) -> tuple[int, int]:
    """Open a pseudo-terminal as the controlling terminal of this session. Return its master and its slave."""
    master, slave = os.openpty()
    fcntl.ioctl(slave, termios.TIOCSCTTY, 0)
    modes = termios.tcgetattr(slave)
    modes[0] |= _IUTF8
    # The user's terminal adds the carriage returns, so the log has the same line ends as in a run.
    modes[1] &= ~termios.OPOST
    # No shell is here to continue a suspended cell.
    modes[6][termios.VSUSP] = 0
    termios.tcsetattr(slave, termios.TCSANOW, modes)
    _resize(master, size)
    return master, slave


def _resize(master: int, size: Sequence[int]) -> None:
    columns, lines = size
    termios.tcsetwinsize(master, (lines, columns))
