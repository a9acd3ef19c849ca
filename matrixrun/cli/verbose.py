"""Prints the log records of the runner and the nodes on stderr, for `-v`."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from matrixrun.cli.output import sanitize
from matrixrun.core.logs import PACKAGE_LOGGER


class _SanitizingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return sanitize(super().format(record))


@contextlib.contextmanager
def log_to_stderr() -> Iterator[None]:
    handler = logging.StreamHandler(sys.stderr)
    line = "%(asctime)s.%(msecs)03d %(levelname)-5s %(name)s: %(message)s"
    handler.setFormatter(_SanitizingFormatter(line, "%H:%M:%S"))
    level = PACKAGE_LOGGER.level
    PACKAGE_LOGGER.setLevel(logging.DEBUG)
    PACKAGE_LOGGER.addHandler(handler)
    try:
        yield
    finally:
        PACKAGE_LOGGER.removeHandler(handler)
        PACKAGE_LOGGER.setLevel(level)
