"""The package's logger, which `-v` prints. The Python API leaves its configuration to the caller."""

import contextlib
import logging
from collections.abc import Callable, Iterator

PACKAGE_LOGGER = logging.getLogger("matrixrun")


@contextlib.contextmanager
def masked_logs(mask: Callable[[str], str]) -> Iterator[None]:
    """Mask the text of each record that reaches a handler of the package's logger."""

    def mask_record(record: logging.LogRecord) -> bool:
        text = logging.Formatter().format(record)
        record.msg, record.args, record.exc_info, record.exc_text = mask(text), None, None, None
        return True

    with contextlib.ExitStack() as stack:
        for handler in PACKAGE_LOGGER.handlers:
            handler.addFilter(mask_record)
            stack.callback(handler.removeFilter, mask_record)
        yield
