"""Connects the attempts of one cell to the standard input and output of this process."""

import contextlib
import dataclasses
import os
import select
import signal
import termios
import tty
from collections.abc import Mapping, Sequence
from typing import Any

from matrixrun.cluster.interface import BusyGpus, Cluster, ClusterEvent, NodeLost, NodeMessage
from matrixrun.node.messages import Request, TaskRequest, TaskResult
from matrixrun.node.terminal_messages import (
    ENCODING,
    InputWanted,
    TerminalInput,
    TerminalOutput,
    TerminalSpec,
)
from matrixrun.scheduler.demand import Demand

_STDIN, _STDOUT = 0, 1
_CTRL_C = b"\x03"
_MAX_INPUT_BYTES = 1 << 16
# A key is read between two waits for the cluster, so this is the longest delay before it is sent.
_POLL_SECONDS = 0.02


class TerminalCluster:
    """Wraps a `Cluster`. It prints the cell's output, and forwards standard input to the cell."""

    def __init__(self, cluster: Cluster, cell_key: str) -> None:
        self._cluster, self._cell_key = cluster, cell_key
        self._keyboard = _Keyboard()
        self._nodes: dict[int, str] = {}  # Of the cell's running tasks, by id. The first gets the input.
        self._wants_input = False
        self._sent_size = self._keyboard.size()
        self._at_line_start = True

    def send(self, node: str, requests: Sequence[Request]) -> None:
        self._cluster.send(node, [self._with_terminal(node, request) for request in requests])

    def receive(self, seconds: float) -> list[ClusterEvent]:
        if self._wants_input:
            self._send_input()
        events: list[ClusterEvent] = []
        for event in self._cluster.receive(min(seconds, _POLL_SECONDS) if self._nodes else seconds):
            match event:
                case NodeMessage(_, TerminalOutput(_, text)):
                    self._write(text.encode(ENCODING))
                case NodeMessage(node, InputWanted(task_id)):
                    self._on_input_wanted(node, task_id)
                case NodeMessage(node, TaskResult() as result) if result.id in self._nodes:
                    events.append(NodeMessage(node, self._on_result(result)))
                case NodeLost(name):
                    for task_id in [task_id for task_id, node in self._nodes.items() if node == name]:
                        self._on_task_ended(task_id)
                    events.append(event)
                case _:
                    events.append(event)
        return events

    def lease(self, waiting: Mapping[Demand, int], busy_gpus: BusyGpus) -> list[ClusterEvent]:
        return self._cluster.lease(waiting, busy_gpus)

    def stop(self) -> None:
        self.close()
        self._cluster.stop()

    def close(self) -> None:
        """Send no more input, and give the terminal its own modes back."""
        self._wants_input = False
        self._keyboard.restore_modes()

    def _with_terminal(self, node: str, request: Request) -> Request:
        if not (isinstance(request, TaskRequest) and request.cell == self._cell_key):
            return request
        spec = TerminalSpec(
            size=None if self._nodes else self._sent_size,
            name=os.environ.get("TERM", "dumb"),
            masked=not os.isatty(_STDOUT),
        )
        self._nodes[request.id] = node
        return dataclasses.replace(request, terminal=spec)

    def _on_input_wanted(self, node: str, task_id: int) -> None:
        if task_id == next(iter(self._nodes), None):
            self._wants_input = True
            self._keyboard.pass_keys_through()
        else:
            self._cluster.send(node, [TerminalInput(task_id, None)])

    def _send_input(self) -> None:
        data, size = self._keyboard.read(), self._keyboard.size()
        if data is None and self._keyboard.is_terminal:
            # The terminal is gone, and sends no SIGHUP unless it controls this process.
            self._wants_input = False
            signal.raise_signal(signal.SIGTERM)
        elif data != b"" or size != self._sent_size:
            task_id, node = next(iter(self._nodes.items()))
            text = None if data is None else data.decode(ENCODING)
            self._cluster.send(node, [TerminalInput(task_id, text, size)])
            self._wants_input, self._sent_size = False, size

    def _on_result(self, result: TaskResult) -> TaskResult:
        self._on_task_ended(result.id)
        if result.ending == "passed" or not self._keyboard.ctrl_c_was_last:
            return result
        # Ctrl-C went to the cell alone. It has ended the cell, so it now ends the run as it does any other.
        signal.raise_signal(signal.SIGINT)
        return dataclasses.replace(result, ending="interrupted", cause=None)

    def _on_task_ended(self, task_id: int) -> None:
        if task_id == next(iter(self._nodes)):
            self.close()
        del self._nodes[task_id]
        if not self._at_line_start:
            self._write(b"\n")

    def _write(self, data: bytes) -> None:
        self._at_line_start = data.endswith(b"\n")
        # As in a run, a closed pipe ends the output and not the cell.
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(_STDOUT, data) :]


class _Keyboard:
    """Standard input. If it is a terminal, it passes each key on, for the cell's terminal to interpret."""

    def __init__(self) -> None:
        self.is_terminal = os.isatty(_STDIN)
        self.ctrl_c_was_last = False
        self._saved_modes: list[Any] | None = None

    def size(self) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            columns, lines = os.get_terminal_size(_STDIN)
            return columns, lines
        return None

    def pass_keys_through(self) -> None:
        """Turn off echo, line editing, Ctrl-C and Ctrl-Z. Ctrl-\\ still signals this process."""
        if not self.is_terminal or self._saved_modes:
            return
        with contextlib.suppress(termios.error):
            self._saved_modes, modes = termios.tcgetattr(_STDIN), termios.tcgetattr(_STDIN)
            modes[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON | termios.IEXTEN)
            for key, value in {termios.VINTR: 0, termios.VSUSP: 0, termios.VMIN: 1, termios.VTIME: 0}.items():
                modes[tty.CC][key] = value
            termios.tcsetattr(_STDIN, termios.TCSANOW, modes)

    def restore_modes(self) -> None:
        if self._saved_modes:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(_STDIN, termios.TCSANOW, self._saved_modes)
            self._saved_modes = None

    def read(self) -> bytes | None:
        """Return the input that is waiting, or None at its end."""
        if not select.select([_STDIN], [], [], 0)[0]:
            return b""
        try:
            data = os.read(_STDIN, _MAX_INPUT_BYTES)
        except OSError:  # A terminal has hung up, or nohup has made the input unreadable.
            return None
        self.ctrl_c_was_last = self.is_terminal and data.endswith(_CTRL_C)
        return data or None
