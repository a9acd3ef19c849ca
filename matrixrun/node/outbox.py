"""The queue of messages and files from a node to the runner."""

import contextlib
import threading
from collections.abc import Iterable
from pathlib import Path

from matrixrun.node.folders import remove_tree
from matrixrun.node.messages import FilePart, Message, Phase
from matrixrun.node.terminal_messages import TerminalOutput

_PART_SIZE = 4 * 2**20
_MAX_QUEUED_BYTES = 4 * _PART_SIZE
# The user's terminal has to print all queued output before it shows the effect of a key.
_MAX_QUEUED_OUTPUT = 2**16


class Outbox:
    """A thread-safe queue. `put` blocks a file part or live output while too many bytes are queued."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._messages: list[Message] = []
        self._queued_bytes, self._urgent = 0, False

    def put(self, message: Message) -> None:
        with self._changed:
            if isinstance(message, FilePart):
                self._changed.wait_for(lambda: self._queued_bytes < _MAX_QUEUED_BYTES)
                self._queued_bytes += len(message.data)
            elif isinstance(message, TerminalOutput):
                self._changed.wait_for(lambda: self._queued_bytes < _MAX_QUEUED_OUTPUT)
                self._queued_bytes += len(message.text)
            self._messages.append(message)
            # A phase can wait for the next message, since a call through Ray costs as much as a short cell.
            if not isinstance(message, Phase):
                self._urgent = True
                self._changed.notify_all()

    def take(self, seconds: float) -> list[Message]:
        """Return all queued messages, waiting up to `seconds` for an urgent one."""
        with self._changed:
            self._changed.wait_for(lambda: self._urgent, seconds)
            messages, self._messages, self._queued_bytes, self._urgent = self._messages, [], 0, False
            self._changed.notify_all()
            return messages

    def move_files(self, root: Path, paths: Iterable[Path]) -> None:
        """Send these files and folders, by their paths relative to `root`, and remove them here."""
        for top in paths:
            if top.is_symlink():  # The cell has replaced its log or its folder, and the target is not masked.
                top.unlink()
            for path in sorted(top.rglob("*")) if top.is_dir() else [top]:
                with contextlib.suppress(OSError):
                    if path.is_file():
                        self._send_file(path, str(path.relative_to(root)))
            if top.is_dir():
                remove_tree(top)
            else:
                top.unlink(missing_ok=True)

    def copy_file(self, root: Path, path: Path) -> None:
        """Send a file that is still in use here, as it is now."""
        with contextlib.suppress(OSError):
            self._send_file(path, str(path.relative_to(root)))

    def _send_file(self, path: Path, name: str) -> None:
        with path.open("rb") as file:
            offset = 0
            # An empty file is sent as one empty part.
            while (data := file.read(_PART_SIZE)) or not offset:
                self.put(FilePart(name, offset, data))
                offset += len(data) or 1
