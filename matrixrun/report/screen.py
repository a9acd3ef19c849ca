"""Where lines for people go. Everything shown passes through here, and so is made harmless here."""

import contextlib
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO, cast

from matrixrun.report.text import inert, printable

if TYPE_CHECKING:
    from rich.text import Text

# A line is pieces of text, each with a style that may be empty. The words alone must say everything.
Line = list[tuple[str, str]]


def plain(lines: Iterable[Line]) -> str:
    return "\n".join(inert(printable("".join(text for text, _ in line))).rstrip(" ") for line in lines)


class Screen:
    """Plain lines. A reader that has gone, or cannot take a character, never stops a run."""

    live = False

    def __init__(self, stream: TextIO) -> None:
        self._stream = _Forgiving(stream)
        self.ascii_only = not self._stream.encoding.lower().startswith("utf")

    def write(self, lines: list[Line]) -> None:
        if lines:
            self._stream.write(plain(lines) + "\n")
            self._stream.flush()

    def show_progress(self, lines: list[Line]) -> None:
        """Replace the lines that stay at the bottom, where there is such a place."""

    def close(self) -> None:
        """Take the progress away. Lines can still be written."""


class LiveScreen(Screen):
    """Colour, unless NO_COLOR is set, and progress that is redrawn below the lines."""

    live = True

    def __init__(self, stream: TextIO) -> None:
        from rich.console import Console
        from rich.live import Live

        super().__init__(stream)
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

    def write(self, lines: list[Line]) -> None:
        if lines:
            # The terminal wraps, not rich: a command with newlines put into it cannot be pasted.
            self._console.print(self._text(lines), soft_wrap=True)

    def show_progress(self, lines: list[Line]) -> None:
        from rich.console import Group

        room = max(self._console.height // 2, 3)
        rows = [self._text([line]) for line in lines[:room]]
        for row in rows:
            row.truncate(self._console.width - 1, overflow="crop" if self.ascii_only else "ellipsis")
        if not self._live.is_started:
            self._live.start()
            # A runner that is killed could not bring the cursor back.
            self._console.show_cursor(True)
        self._live.update(Group(*rows), refresh=True)

    def close(self) -> None:
        self._live.stop()

    def _text(self, lines: list[Line]) -> "Text":
        from rich.text import Text

        safe = [[(self._stream.encodable(inert(printable(t))), style) for t, style in line] for line in lines]
        return Text("\n").join(Text.assemble(*line) for line in safe)


def open_screen(stream: TextIO) -> Screen:
    # Buildkite runs jobs on a terminal, but keeps every redraw in its log.
    watched = os.environ.get("TERM") not in ("dumb", "unknown") and not os.environ.get("BUILDKITE")
    return LiveScreen(stream) if watched and _Forgiving(stream).isatty() else Screen(stream)


class _Forgiving:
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
            self._failed(error)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except (OSError, ValueError) as error:
            self._failed(error)

    def _failed(self, error: Exception) -> None:
        if isinstance(error, BlockingIOError):
            return
        # Python flushes standard output as it exits, and a failure there would replace the exit code.
        with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self._stream.fileno())
