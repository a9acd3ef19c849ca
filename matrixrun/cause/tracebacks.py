"""Follows the lines of one speaker through Python's and pytest's ways of printing an exception."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from matrixrun.cause.patterns import EXCEPTION_NAME
from matrixrun.cause.prefixes import Level, Line, level_of

_MAX_FILES = 60
_MAX_TEXT = 300
_MAX_STRAY = 8

_START = "Traceback (most recent call last)"
_FRAME = re.compile(r'File "([^"]*)", line \d+(?:, in (.+))?$')
_PYTEST_FRAME = re.compile(r"(\S+\.py):\d+: in (\S+)$")
_PYTEST_ERROR = re.compile(r"E(?: {3,}|$)")
_KNOWN = re.compile(rf"({EXCEPTION_NAME}(?:\([\w.]+\))?)(?::(?: +|$)(.*)|$)")
_ANY = re.compile(r"((?:[A-Za-z_<][\w>]*\.)*[^\W\d]\w*(?:\([\w.]+\))?)(?::(?: +|$)(.*)|$)")
_NOT_EXCEPTION = re.compile(
    r"(?:[A-Z]+|Warning|Note|Killed|Aborted|Terminated)(?::|$)|[a-z_]+$"
    r"|.{0,80}\d%(?:\|| Completed)|.{0,80}\dit \["
)
_CLASS = re.compile(r"(?:[a-z_]\w*\.)+[A-Z]|[A-Z][a-z0-9]+[A-Z]")
_MARKS = re.compile(r"[\^~ ]+$|\.\.\.<\d+ lines>|\[Previous line repeated")
_ENTRY_POINTS = ("<module>", "_run_module_as_main", "_bootstrap")
# A cell's own top: it prints what it catches only to exit with it.
_ENTRY_FILES = ("matrixrun/cell/main.py", "matrixrun/cell/replicas.py")


class Link(Enum):
    """How an exception relates to the one printed before it."""

    NONE = auto()
    CAUSE = auto()  # raise … from
    CONTEXT = auto()  # raised while handling it


_LINKS = {
    "The above exception was the direct cause of the following exception:": Link.CAUSE,
    "During handling of the above exception, another exception occurred:": Link.CONTEXT,
}


class Heading(NamedTuple):
    """The line before a traceback, which often says why it is printed."""

    text: str = ""
    level: Level = Level.NONE


class Raised(NamedTuple):
    type: str
    message: str
    code: str | None = None
    files: tuple[str, ...] = ()
    heading: Heading = Heading()
    link: Link = Link.NONE
    has_colon: bool = False  # so a message follows, if only on the next line
    traced: bool = False  # a traceback came before it
    from_the_top: bool = False  # which began where the program does, as an uncaught one's must


class Other(Enum):
    FRAME = auto()  # a part of a traceback
    TEXT = auto()  # anything else


@dataclass
class Reader:
    """Real logs lose indentation, lines and order, so no part of a traceback is required."""

    heading: Heading = field(default_factory=Heading)
    link: Link = Link.NONE
    files: tuple[str, ...] = ()
    code: str | None = None
    is_open: bool = False
    announced: bool = False  # a header came before the frames, so they are no mere stack dump
    from_the_top: bool = False
    wants_code: bool = False
    frame_indent: int = 0
    stray: int = 0
    pytest_margin: int = 0

    def read(self, line: Line, *, in_report: bool) -> Raised | Other:
        indent, text = line.indent, line.text
        # A report that was pasted is often indented as a whole, by one space.
        if indent <= 1 and (margin := _PYTEST_ERROR.match(text)):
            text = text[margin.end() :]
            if not self.pytest_margin:
                self.pytest_margin = margin.end()
                if raised := self._first_pytest_line(text):
                    return raised
            if not text:
                return Other.FRAME
            indent = max(0, margin.end() - self.pytest_margin)
        else:
            self.pytest_margin = 0
            if in_report and self._read_pytest_source(indent, text):
                return Other.FRAME
        if frame := _FRAME.match(text):
            self._enter(frame[1], frame[2], indent)
        elif _START in text:
            return self._start(line, text)
        elif text in _LINKS:
            self.link = _LINKS[text]
        elif raised := self._exception(indent, text, line.grouped):
            return raised
        elif not self._read_source(indent, text):
            self._read_stray(line)
            return Other.TEXT
        return Other.FRAME

    def _start(self, line: Line, text: str) -> Raised | Other:
        before = text.partition(_START)[0].strip()
        # An exception whose message is another's traceback.
        raised = self._exception(0, text, False) if _KNOWN.match(before) else None
        if before and not raised and not self.is_open and before != "Exception Group":
            self.heading = Heading(before[:_MAX_TEXT], level_of(line))
        self.files, self.code, self.is_open, self.wants_code, self.stray = (), None, True, False, 0
        self.announced = True
        return raised or Other.FRAME

    def _enter(self, file: str, function: str | None, indent: int) -> None:
        if not self.files:
            self.from_the_top = function in _ENTRY_POINTS or file.endswith(_ENTRY_FILES)
        self.files = (*self.files[-_MAX_FILES:], file[-_MAX_TEXT:])
        self.code, self.is_open, self.wants_code, self.frame_indent, self.stray = None, True, True, indent, 0

    def _read_source(self, indent: int, text: str) -> bool:
        if not self.is_open:
            return False
        if _MARKS.match(text):
            return True
        if self.wants_code and (indent or not self.frame_indent):
            self.code, self.wants_code = text[:_MAX_TEXT], False
            return True
        return indent > self.frame_indent

    def _read_stray(self, line: Line) -> None:
        if self.is_open or self.link is not Link.NONE:
            self.stray += 1
            if self.stray <= _MAX_STRAY:
                return
            self._reset()
        self.announced = False
        self.heading = Heading(line.text[:_MAX_TEXT], level_of(line))

    def _exception(self, indent: int, text: str, grouped: bool) -> Raised | None:
        if indent > (max(self.frame_indent - 2, 0) if self.is_open else 0):
            return None
        match = _KNOWN.match(text)
        source_is_next = self.wants_code and not self.frame_indent
        # Any name will do, but only in the very place where a traceback names its exception.
        in_place = (
            self.files and not (self.stray or source_is_next) and (self.announced or _CLASS.match(text))
        )
        if not match and (grouped or in_place) and not _NOT_EXCEPTION.match(text):
            match = _ANY.match(text)
        if not match or not (self.is_open or grouped or match[2] is not None):
            return None
        return self._raise(match[1], match[2], traced=self.is_open or grouped)

    def _first_pytest_line(self, text: str) -> Raised | None:
        if text.startswith("assert "):
            return self._raise("AssertionError", text, traced=True)
        if text.startswith("fixture '"):
            return self._raise("FixtureLookupError", text, traced=True)
        if match := _ANY.match(text):
            return self._raise(match[1], match[2], traced=True)
        self.pytest_margin = len("E   ")  # a SyntaxError, which begins with its indented place
        return None

    def _read_pytest_source(self, indent: int, text: str) -> bool:
        if indent <= 1 and text.startswith("> "):
            self._reset(keep_link=True)
            self.code = text[1:].strip()[:_MAX_TEXT]
            return True
        if frame := _PYTEST_FRAME.match(text):
            self._enter(frame[1], frame[2], 2)
            return True
        # The long format lists whole functions, between a link and the exception that it leads to.
        return self.link is not Link.NONE and not self.is_open and _START not in text and indent > 0

    def _raise(self, name: str, message: str | None, *, traced: bool) -> Raised:
        type = re.sub(r"^[^(]*\.", "", name).partition("(")[0]
        raised = Raised(
            type=type[:_MAX_TEXT],
            message=message or "",
            code=self.code,
            files=self.files,
            heading=self.heading,
            link=self.link,
            has_colon=message is not None,
            traced=traced,
            from_the_top=self.from_the_top,
        )
        self._reset()
        self.heading = Heading()
        return raised

    def _reset(self, *, keep_link: bool = False) -> None:
        self.files, self.code, self.frame_indent, self.stray = (), None, 0, 0
        self.is_open = self.wants_code = self.from_the_top = False
        if not keep_link:
            self.link = Link.NONE
