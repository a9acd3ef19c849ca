"""Parses Python's and pytest's tracebacks from the lines of one log source."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from matrixrun.diagnose.patterns import EXCEPTION_NAME
from matrixrun.diagnose.prefixes import Level, Line, log_level

_MAX_FILES = 60
_MAX_TEXT = 300
_MAX_STRAY_LINES = 8

_HEADER = "Traceback (most recent call last)"
_FRAME = re.compile(r'File "([^"]*)", line \d+(?:, in (.+))?$')
_PYTEST_FRAME = re.compile(r"(\S+\.py):\d+: in (\S+)$")
_PYTEST_ERROR = re.compile(r"E(?: {3,}|$)")
_KNOWN_EXCEPTION = re.compile(rf"({EXCEPTION_NAME}(?:\([\w.]+\))?)(?::(?: +|$)(.*)|$)")
_ANY_EXCEPTION = re.compile(r"((?:[A-Za-z_<][\w>]*\.)*[^\W\d]\w*(?:\([\w.]+\))?)(?::(?: +|$)(.*)|$)")
_NOT_EXCEPTION = re.compile(
    r"(?:[A-Z]+|Warning|Note|Killed|Aborted|Terminated)(?::|$)|[a-z_]+$"
    r"|.{0,80}\d%(?:\|| Completed)|.{0,80}\dit \["
)
_CLASS_NAME = re.compile(r"(?:[a-z_]\w*\.)+[A-Z]|[A-Z][a-z0-9]+[A-Z]")
_ANNOTATION = re.compile(r"[\^~ ]+$|\.\.\.<\d+ lines>|\[Previous line repeated")
_ENTRY_POINTS = ("<module>", "_run_module_as_main", "_bootstrap")
# A cell's entry points print the exception that they catch and then exit, so it counts as uncaught.
_ENTRY_FILES = ("matrixrun/cell/main.py", "matrixrun/cell/replicas.py")


class ChainLink(Enum):
    """How an exception relates to the one printed before it."""

    NONE = auto()
    CAUSE = auto()  # raise … from
    CONTEXT = auto()  # raised while handling it


_CHAIN_LINKS = {
    "The above exception was the direct cause of the following exception:": ChainLink.CAUSE,
    "During handling of the above exception, another exception occurred:": ChainLink.CONTEXT,
}


class Preamble(NamedTuple):
    """The line before a traceback, which often says why it is printed."""

    text: str = ""
    level: Level = Level.NONE


class ParsedException(NamedTuple):
    type: str
    message: str
    code: str | None = None
    files: tuple[str, ...] = ()
    preamble: Preamble = Preamble()
    link: ChainLink = ChainLink.NONE
    has_colon: bool = False  # a message follows, perhaps on the next line
    has_traceback: bool = False
    from_entry_point: bool = False  # the traceback starts at the program's entry, as uncaught ones do


class LineType(Enum):
    FRAME = auto()  # a part of a traceback
    TEXT = auto()  # anything else


@dataclass
class TracebackReader:
    """Reads a traceback line by line. Every part is optional, since logs lose lines and indentation."""

    preamble: Preamble = field(default_factory=Preamble)
    link: ChainLink = ChainLink.NONE
    files: tuple[str, ...] = ()
    code: str | None = None
    in_traceback: bool = False
    has_header: bool = False  # "Traceback" came before the frames, so they are not just a stack dump
    from_entry_point: bool = False
    expects_code: bool = False
    frame_indent: int = 0
    stray_lines: int = 0  # unrelated lines since the last frame
    pytest_margin: int = 0  # the width of pytest's "E   " prefix

    def read(self, line: Line, *, in_pytest_failures: bool) -> ParsedException | LineType:
        """Return the exception that this line completes, or else the type of the line."""
        indent, text = line.indent, line.text
        # A report that was pasted is often indented as a whole, by one space.
        if indent <= 1 and (margin := _PYTEST_ERROR.match(text)):
            text = text[margin.end() :]
            if not self.pytest_margin:
                self.pytest_margin = margin.end()
                if exception := self._read_first_pytest_line(text):
                    return exception
            if not text:
                return LineType.FRAME
            indent = max(0, margin.end() - self.pytest_margin)
        else:
            self.pytest_margin = 0
            if in_pytest_failures and self._read_pytest_source(indent, text):
                return LineType.FRAME
        if frame := _FRAME.match(text):
            self._read_frame(frame[1], frame[2], indent)
        elif _HEADER in text:
            return self._read_header(line, text)
        elif text in _CHAIN_LINKS:
            self.link = _CHAIN_LINKS[text]
        elif exception := self._read_exception(indent, text, line.in_group):
            return exception
        elif not self._read_source(indent, text):
            self._read_stray(line)
            return LineType.TEXT
        return LineType.FRAME

    def _read_header(self, line: Line, text: str) -> ParsedException | LineType:
        before = text.partition(_HEADER)[0].strip()
        # The header may be the message of an exception that quotes another's traceback.
        exception = self._read_exception(0, text, False) if _KNOWN_EXCEPTION.match(before) else None
        if before and not exception and not self.in_traceback and before != "Exception Group":
            self.preamble = Preamble(before[:_MAX_TEXT], log_level(line))
        self.files, self.code, self.expects_code, self.stray_lines = (), None, False, 0
        self.in_traceback = self.has_header = True
        return exception or LineType.FRAME

    def _read_frame(self, file: str, function: str | None, indent: int) -> None:
        if not self.files:
            self.from_entry_point = function in _ENTRY_POINTS or file.endswith(_ENTRY_FILES)
        self.files = (*self.files[-_MAX_FILES:], file[-_MAX_TEXT:])
        self.code, self.frame_indent, self.stray_lines = None, indent, 0
        self.in_traceback = self.expects_code = True

    def _read_source(self, indent: int, text: str) -> bool:
        if not self.in_traceback:
            return False
        if _ANNOTATION.match(text):
            return True
        if self.expects_code and (indent or not self.frame_indent):
            self.code, self.expects_code = text[:_MAX_TEXT], False
            return True
        return indent > self.frame_indent

    def _read_stray(self, line: Line) -> None:
        if self.in_traceback or self.link is not ChainLink.NONE:
            self.stray_lines += 1
            if self.stray_lines <= _MAX_STRAY_LINES:
                return
            self._reset()
        self.has_header = False
        self.preamble = Preamble(line.text[:_MAX_TEXT], log_level(line))

    def _read_exception(self, indent: int, text: str, in_group: bool) -> ParsedException | None:
        if indent > (max(self.frame_indent - 2, 0) if self.in_traceback else 0):
            return None
        match = _KNOWN_EXCEPTION.match(text)
        source_is_next = self.expects_code and not self.frame_indent
        follows_frames = self.files and not (self.stray_lines or source_is_next)
        accepts_any_name = in_group or (follows_frames and (self.has_header or _CLASS_NAME.match(text)))
        if not match and accepts_any_name and not _NOT_EXCEPTION.match(text):
            match = _ANY_EXCEPTION.match(text)
        if not match or not (self.in_traceback or in_group or match[2] is not None):
            return None
        return self._finish(match[1], match[2], has_traceback=self.in_traceback or in_group)

    def _read_first_pytest_line(self, text: str) -> ParsedException | None:
        if text.startswith("assert "):
            return self._finish("AssertionError", text, has_traceback=True)
        if text.startswith("fixture '"):
            return self._finish("FixtureLookupError", text, has_traceback=True)
        if match := _ANY_EXCEPTION.match(text):
            return self._finish(match[1], match[2], has_traceback=True)
        self.pytest_margin = len("E   ")  # a SyntaxError starts with its indented location
        return None

    def _read_pytest_source(self, indent: int, text: str) -> bool:
        if indent <= 1 and text.startswith("> "):
            self._reset(keep_link=True)
            self.code = text[1:].strip()[:_MAX_TEXT]
            return True
        if frame := _PYTEST_FRAME.match(text):
            self._read_frame(frame[1], frame[2], 2)
            return True
        # pytest's long format lists whole functions between a chain link and the next exception.
        after_link = self.link is not ChainLink.NONE and not self.in_traceback
        return after_link and indent > 0 and _HEADER not in text

    def _finish(self, name: str, message: str | None, *, has_traceback: bool) -> ParsedException:
        type = re.sub(r"^[^(]*\.", "", name).partition("(")[0]
        exception = ParsedException(
            type=type[:_MAX_TEXT],
            message=message or "",
            code=self.code,
            files=self.files,
            preamble=self.preamble,
            link=self.link,
            has_colon=message is not None,
            has_traceback=has_traceback,
            from_entry_point=self.from_entry_point,
        )
        self._reset()
        self.preamble = Preamble()
        return exception

    def _reset(self, *, keep_link: bool = False) -> None:
        self.files, self.code, self.frame_indent, self.stray_lines = (), None, 0, 0
        self.in_traceback = self.expects_code = self.from_entry_point = False
        if not keep_link:
            self.link = ChainLink.NONE
