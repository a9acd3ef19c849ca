"""Writes styled lines to a terminal or a log. All terminal output is escaped here."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TextIO, cast

from matrixrun.core.logs import PACKAGE_LOGGER
from matrixrun.report.text import escape_ci_commands, printable

if TYPE_CHECKING:
    from rich.text import Text

# A line is a list of (text, rich style) pairs. Styles may be dropped, so they must carry no meaning.
Line = list[tuple[str, str]]


def plain_text(lines: Iterable[Line]) -> str:
    return "\n".join(
        escape_ci_commands(printable("".join(text for text, _ in line))).rstrip(" ") for line in lines
    )


class Screen:
    """Writes plain lines, for logs and pipes."""

    live = False

    def __init__(self, stream: TextIO) -> None:
        self._stream = SafeStream(stream)
        self.ascii_only = not self._stream.encoding.lower().startswith("utf")

    def write(self, lines: Sequence[Line]) -> None:
        self._stream.write(plain_text(lines) + "\n")
        self._stream.flush()

    def show_progress(self, lines: list[Line]) -> None:
        """Replace the progress display at the bottom. A plain screen has none."""

    def close(self) -> None:
        """Remove the progress display. Lines can still be written afterwards."""


class LiveScreen(Screen):
    """Writes to a terminal, in colour unless NO_COLOR is set, and redraws progress below the lines."""

    def __init__(self, stream: TextIO) -> None:
        from rich.console import Console
        from rich.live import Live

        super().__init__(stream)
        # Log lines on stderr would land in the middle of the progress display, so `-v` turns it off.
        self.live = not PACKAGE_LOGGER.handlers
        self._console = Console(
            file=cast(TextIO, self._stream),
            force_terminal=True,
            color_system=None if os.environ.get("NO_COLOR") else "standard",
        )
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def write(self, lines: Sequence[Line]) -> None:
        # Leave wrapping to the terminal: rich would insert newlines, which break a pasted command.
        self._console.print(self._rich_text(lines), soft_wrap=True)

    def show_progress(self, lines: list[Line]) -> None:
        from rich.console import Group

        max_rows = max(self._console.height // 2, 3)
        rows = [self._rich_text([line]) for line in lines[:max_rows]]
        for row in rows:
            row.truncate(self._console.width - 1, overflow="crop" if self.ascii_only else "ellipsis")
        if not self._live.is_started:
            self._live.start()
            # rich hides the cursor, and a killed runner could not restore it.
            self._console.show_cursor(True)
        self._live.update(Group(*rows), refresh=True)

    def close(self) -> None:
        self._live.stop()

    def _rich_text(self, lines: Sequence[Line]) -> "Text":
        from rich.text import Text

        safe = [
            [(self._stream.encodable(escape_ci_commands(printable(t))), style) for t, style in line]
            for line in lines
        ]
        return Text("\n").join(Text.assemble(*line) for line in safe)


def open_screen(stream: TextIO) -> Screen:
    # Buildkite runs jobs on a terminal, but keeps every redraw in its log.
    interactive = os.environ.get("TERM") not in ("dumb", "unknown") and not os.environ.get("BUILDKITE")
    return LiveScreen(stream) if interactive and SafeStream(stream).isatty() else Screen(stream)


class SafeStream:
    """Wraps a stream so that a closed pipe or an unencodable character never stops a run."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.encoding: str = getattr(stream, "encoding", None) or "utf-8"

    def encodable(self, text: str) -> str:
        return text.encode(self.encoding, "backslashreplace").decode(self.encoding)

    def isatty(self) -> bool:
        try:
            return self._stream.isatty()
        except (OSError, ValueError):
            return False

    def write(self, text: str) -> None:
        try:
            self._stream.write(self.encodable(text))
        except (OSError, ValueError) as error:
            self._discard_output(error)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except (OSError, ValueError) as error:
            self._discard_output(error)

    def _discard_output(self, error: Exception) -> None:
        if isinstance(error, BlockingIOError):
            return
        # Redirect to /dev/null. Python flushes stdout at exit, and a failure would change the exit code.
        with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as devnull:  # noqa: PTH123
            os.dup2(devnull.fileno(), self._stream.fileno())
