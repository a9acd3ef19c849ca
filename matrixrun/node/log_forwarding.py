"""Carries the log records of a node's agent to the runner, as messages."""

import logging
from collections import deque
from dataclasses import dataclass

from matrixrun.core.logs import PACKAGE_LOGGER


@dataclass(frozen=True)
class LogMessage:
    logger: str
    level: int
    text: str


class LogForwarder(logging.Handler):
    """Buffers the package's records of at least `level` until the runner's next poll."""

    def __init__(self, level: int) -> None:
        super().__init__()
        self._messages: deque[LogMessage] = deque()
        PACKAGE_LOGGER.setLevel(level)
        PACKAGE_LOGGER.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._messages.append(LogMessage(record.name, record.levelno, self.format(record)))

    def drain(self) -> list[LogMessage]:
        return [self._messages.popleft() for _ in range(len(self._messages))]
