"""Messages that wait for the runner, with the files that have to travel to it."""

import contextlib
import threading
from collections.abc import Iterable
from pathlib import Path

from matrixrun.node.folders import remove_tree
from matrixrun.node.messages import FilePart, Message, Phase

_PART = 4 * 2**20
_MAX_WAITING = 4 * _PART


class Outbox:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._messages: list[Message] = []
        self._bytes, self._urgent = 0, False

    def put(self, message: Message) -> None:
        with self._changed:
            if isinstance(message, FilePart):
                self._changed.wait_for(lambda: self._bytes < _MAX_WAITING)
                self._bytes += len(message.data)
            self._messages.append(message)
            # Nothing waits for a phase, and a call through Ray costs as much as a short cell.
            if not isinstance(message, Phase):
                self._urgent = True
                self._changed.notify_all()

    def take(self, seconds: float) -> list[Message]:
        with self._changed:
            self._changed.wait_for(lambda: self._urgent, seconds)
            messages, self._messages, self._bytes, self._urgent = self._messages, [], 0, False
            self._changed.notify_all()
            return messages

    def move_files(self, root: Path, paths: Iterable[Path]) -> None:
        """Send these files and folders, named from `root`, and remove them here."""
        for top in paths:
            for path in sorted(top.rglob("*")) if top.is_dir() else [top]:
                with contextlib.suppress(OSError):
                    if path.is_file():
                        self._send(path, str(path.relative_to(root)))
            remove_tree(top) if top.is_dir() else top.unlink(missing_ok=True)

    def _send(self, path: Path, name: str) -> None:
        with path.open("rb") as file:
            offset = 0
            while (data := file.read(_PART)) or not offset:
                self.put(FilePart(name, offset, data))
                offset += len(data) or 1
