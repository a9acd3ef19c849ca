"""Turns a log's lines into errors: sorts them by speaker, follows chains and quotes, and weighs each."""

import copy
import re
from dataclasses import dataclass, field, replace

from matrixrun.cause.cause import Cause
from matrixrun.cause.natives import SURVIVABLE, Native, find_native, named_signal
from matrixrun.cause.patterns import QUOTED, Patterns
from matrixrun.cause.prefixes import Level, Line, Prefixes, Speaker, level_of
from matrixrun.cause.ranking import Error, Form, Ranking, Weight
from matrixrun.cause.scanner import Gap, RawLine
from matrixrun.cause.tracebacks import Heading, Link, Other, Raised, Reader
from matrixrun.cause.weighing import form_of, gives_way, inherited_kind, is_progress, weight_of

MAX_MESSAGE = 2000
_MAX_MESSAGE_LINES = 8
_MAX_SPEAKERS = 256
_MAX_QUOTES = 4
_SHUTDOWN_LINES = 10

# multiprocessing's header, and SGLang's prefix
_PROCESS = re.compile(r"(Process) \S.{0,80}:$|\[[\d :.-]+(?: [A-Z_]{2,8}\d+)+\]")
_BAR = re.compile(r"^(?!.*(?:Error|Traceback)).{0,200}?(?:\d%\||% Completed \||\dit \[)")
_SHUTDOWN = re.compile(r"\[shutdown\].*(?:trigger|send sigterm)|Shutdown initiated")
_UNFINISHED = re.compile(r"[:,(\[{]$|^$|validation errors? for \S+$")
# What shows that an error just logged ended nothing: a server refused one request, or the test passed.
_GOT_OVER = re.compile(r'HTTP/[\d.]+" 4\d\d\b|(?:^|\.py::\S+ )(?:PASSED|XFAIL)\b')
_RAYS_REASON = re.compile(r"The actor (?:is dead|died) because")
_PYTEST_SECTION = re.compile(r"=+ (FAILURES|ERRORS) =+$|_{3,} .+ _{3,}$|(-+ Captured .+ -+|=+ .+ =+)$")
_PYTEST_SUMMARY = re.compile(r"(?:FAILED|ERROR) \S+\.py\b.*? - (?:([\w.]+): (.*)|(assert .*))")
_PYTEST_PLACE = re.compile(r"(\S+\.py):\d+: (\w+)$")


@dataclass
class _Voice:
    """What is known of one speaker."""

    reader: Reader = field(default_factory=Reader)
    root: Error | None = None  # of the chain of exceptions that it printed last
    raised: Raised | None = None  # the last of that chain
    lines_since: int = 0  # of text, since then
    in_message: bool = False  # whether the root's message may go on
    quoting: bool = False  # whether it goes on with the traceback now being read


class Parser:
    def __init__(self, patterns: Patterns) -> None:
        self.ranking = Ranking()
        self._patterns = patterns
        self._prefixes = Prefixes()
        self._voices: dict[Speaker, _Voice] = {}
        self._number = 0
        self._order = 0
        self._progress = 0
        self._replaying = False
        self._shutdown_at: int | None = None
        self._thrown = ""
        self._pytest_failed = False
        self._in_report = False
        self._reported = False

    def copy(self) -> "Parser":
        other = copy.copy(self)
        other.ranking = self.ranking.copy()
        other._prefixes = copy.copy(self._prefixes)
        other._voices = {
            speaker: replace(voice, reader=copy.copy(voice.reader)) for speaker, voice in self._voices.items()
        }
        return other

    def cause(self) -> Cause | None:
        return self.ranking.cause(self._progress)

    def read(self, item: RawLine | Gap) -> None:
        if isinstance(item, RawLine):
            self._number = item.number
            self._read_bytes(item.data)
            return
        # The context holds nothing new. It only shows where each speaker has got to.
        progress, self._replaying = self._progress, True
        if item.lost:
            self._voices.clear()
        for data in item.context:
            self._read_bytes(data)
        self._progress, self._replaying = progress + item.calm, False

    def _read_bytes(self, data: bytes) -> None:
        for line in self._prefixes.parse(data):
            if line.text:
                self._read_line(line)

    def _read_line(self, line: Line) -> None:
        if line.text.endswith("]") and _BAR.search(line.text, 0, MAX_MESSAGE):
            self._progress += 1  # drawn by any process, in the midst of another's traceback
            return
        if (voice := self._voices.get(line.speaker)) is None:
            if len(self._voices) >= _MAX_SPEAKERS:
                del self._voices[next(iter(self._voices))]
            voice = self._voices[line.speaker] = _Voice()
        found = voice.reader.read(line, in_report=self._in_report)
        if isinstance(found, Raised):
            self._on_raised(voice, line, found)
        elif found is Other.TEXT:
            self._on_text(voice, line)
        elif voice.in_message:
            voice.in_message = False
            root = voice.root
            if root and voice.reader.is_open and voice.reader.link is Link.NONE:
                if root.cause.message.endswith(":"):
                    self._amend(voice, replace(root, weight=min(root.weight, Weight.WRAPPER)))
                voice.quoting = root.cause.message.endswith((":", '"""')) or line.text.startswith("File ")

    def _on_raised(self, voice: _Voice, line: Line, raised: Raised) -> None:
        root, before, quoted = voice.root, voice.raised, voice.quoting
        if before and (raised.link is not Link.NONE or quoted):
            raised = raised._replace(heading=before.heading)
        elif root and before and not raised.traced and not voice.lines_since and self._is_fresh(root):
            if root.weight is not Weight.WRAPPER and not root.cause.message.endswith(":"):
                self._on_text(voice, line)  # a note, or more of the message
                return
            self._amend(voice, replace(root, weight=min(root.weight, Weight.WRAPPER)))
            raised, quoted = before._replace(type=raised.type, message=raised.message, link=Link.NONE), True
        error = self._error(line, raised)
        voice.raised, voice.lines_since, voice.quoting = raised, 0, False
        self._reported |= self._in_report
        if root and raised.link is not Link.NONE:
            if not gives_way(root, error, raised.link):
                self._extend_chain(voice, root, error)
                return
            self._amend(voice, replace(root, weight=Weight.NOISE))
        elif root and quoted:
            error = error.with_cause(kind=inherited_kind(error, root))
        voice.root, voice.in_message = self._add(error), True
        for _ in range(_MAX_QUOTES):
            if error.weight is not Weight.WRAPPER or not (inner := self._quoted(line, raised, error)):
                break
            voice.root = error = self._add(inner.with_cause(kind=inherited_kind(inner, error)))
            raised = raised._replace(message=error.cause.message)

    def _is_fresh(self, error: Error) -> bool:
        return self._progress - error.progress < _MAX_MESSAGE_LINES

    def _extend_chain(self, voice: _Voice, root: Error, outer: Error) -> None:
        # Every exception of a chain but the last was caught, so only the last shows how the chain ended.
        root = replace(root, form=outer.form, fatal=root.fatal or outer.fatal, progress=outer.progress)
        root = root.with_cause(kind=inherited_kind(root, outer))
        self._amend(voice, root)
        voice.in_message = False
        if not self._replaying:
            self.ranking.count(root)

    def _quoted(self, line: Line, raised: Raised, wrapper: Error) -> Error | None:
        """The error that a wrapper's message names."""
        message = raised.message[:MAX_MESSAGE]
        if match := QUOTED.search(message):
            text = re.sub(r"', please check the stack trace.*", "", match[2] or match[3])
            # A wrapper that was raised anew points at its own `raise`, not at what failed.
            code = None if (raised.code or "").startswith("raise") else raised.code
            inner = raised._replace(type=match[1].rpartition(".")[2], message=text, code=code)
            error = self._error(line, inner)
            return replace(error, weight=Weight.ROOT) if error.cause.kind == "compile" else error
        if (native := named_signal(message)) and native.weight and wrapper.cause.type != native.type:
            return self._native_error(line, native)
        return None

    def _error(self, line: Line, raised: Raised) -> Error:
        message = raised.message[:MAX_MESSAGE]
        kind = self._patterns.kind_of(raised.type, message, raised.files)
        cause = Cause(type=raised.type, message=message, code=raised.code, line=self._number, kind=kind)
        heading, speaker = raised.heading, line.speaker
        form = form_of(line, raised, in_report=self._in_report)
        # An assert's message is often no more than the values that it compared.
        asserted = f" {raised.code}" if raised.type == "AssertionError" and raised.code else ""
        weight = weight_of(self._patterns, f"{raised.type}: {message}{asserted}")
        if self._patterns.is_noise("\n".join((heading.text, *raised.files))):
            weight = Weight.NOISE
        ends_rank = speaker.ranked and form is Form.UNCAUGHT and raised.from_the_top
        if child := _PROCESS.match(heading.text):
            speaker, ends_rank = speaker._replace(ranked=True), ends_rank or bool(child[1])
        fatal = ends_rank or self._patterns.is_fatal(heading.text)
        return self._new(cause, weight, form, speaker, fatal)

    def _is_shutting_down(self) -> bool:
        return self._shutdown_at is not None and self._progress - self._shutdown_at < _SHUTDOWN_LINES

    def _on_text(self, voice: _Voice, line: Line) -> None:
        text = line.text[:MAX_MESSAGE]
        voice.lines_since += 1
        if self._read_pytest(voice, line, text) or self._extend_message(voice, line, text):
            return
        level = level_of(line)
        if not self._replaying and _GOT_OVER.search(text):
            self.ranking.doubt_logged()
        if level in (Level.NONE, Level.ERROR) and not self._in_report and (native := find_native(text)):
            self._on_native(line, native)
        elif level is Level.ERROR:
            if mention := QUOTED.search(text):
                self._mention(line, mention[1], mention[2] or mention[3])
        elif _SHUTDOWN.search(text):
            self._shutdown_at = self._progress
        elif is_progress(line, level):
            self._progress += 1

    def _extend_message(self, voice: _Voice, line: Line, text: str) -> bool:
        root, raised = voice.root, voice.raised
        if not (root and raised and voice.in_message):
            return False
        cause = root.cause
        unfinished = _UNFINISHED.search(cause.message) and (cause.message or raised.has_colon)
        explains = "validation error" in cause.message[:40] and re.fullmatch(r"[\w.\[\]-]+", text)
        goes_on = line.indent or unfinished or explains or _RAYS_REASON.match(text)
        if not goes_on or voice.lines_since > _MAX_MESSAGE_LINES:
            voice.in_message = False
            return False
        if not text.startswith("For further information visit"):
            message = f"{cause.message}\n{text}".lstrip()[:MAX_MESSAGE]
            kind = self._patterns.kind_of(cause.type, message, raised.files)
            self._amend(voice, root.with_cause(message=message, kind=cause.kind if kind == "bug" else kind))
        return True

    def _read_pytest(self, voice: _Voice, line: Line, text: str) -> bool:
        if section := _PYTEST_SECTION.match(text):
            self._pytest_failed |= bool(section[1])
            self._in_report = self._pytest_failed and not section[2]
            voice.reader, voice.in_message = Reader(), False
            return True
        if summary := _PYTEST_SUMMARY.match(text):
            if not self._reported:  # it only repeats the report, cut to the terminal's width
                self._mention(line, summary[1] or "AssertionError", summary[3] or summary[2])
            return True
        root = voice.root
        if self._in_report and root and (place := _PYTEST_PLACE.match(text)):
            # The long format names the file only after the exception.
            if place[2] == root.cause.type == "AssertionError":
                kind = self._patterns.kind_of(root.cause.type, root.cause.message, [place[1]])
                self._amend(voice, root.with_cause(kind=kind))
            voice.in_message = False
            return True
        return False

    def _mention(self, line: Line, name: str, message: str) -> None:
        raised = Raised(name.rpartition(".")[2], message, heading=Heading(line.text[:MAX_MESSAGE]))
        self._add(self._error(line, raised))

    def _on_native(self, line: Line, native: Native) -> None:
        if not native.message:
            self._thrown = native.type
            native = native._replace(message="terminate called", weight=Weight.WRAPPER)
        elif not native.type:
            native = native._replace(type=self._thrown or "NativeError")
        self._add(self._native_error(line, native))

    def _native_error(self, line: Line, native: Native) -> Error:
        kind = self._patterns.kind_of(native.type, native.message)
        cause = Cause(type=native.type, message=native.message, line=self._number, kind=kind)
        weight = weight_of(self._patterns, str(cause))
        is_signal = native.type.startswith("SIG")
        weight = native.weight if is_signal and weight else min(weight, native.weight)
        speaker = line.speaker._replace(ranked=line.speaker.ranked or native.ranked)
        if native.type in SURVIVABLE:
            return self._new(cause, weight, Form.MENTION, speaker, False)
        return self._new(cause, weight, Form.NATIVE, speaker, True)

    def _new(self, cause: Cause, weight: Weight, form: Form, speaker: Speaker, fatal: bool) -> Error:
        ends_program = form in (Form.UNCAUGHT, Form.REPORTED) and not speaker.ranked
        if weight < Weight.ROOT and not ends_program and self._is_shutting_down():
            weight = Weight.NOISE
        self._order += 1
        return Error(self._order, cause, weight, form, speaker, fatal, self._progress)

    def _add(self, error: Error) -> Error:
        if not self._replaying:
            self.ranking.add(error)
        return error

    def _amend(self, voice: _Voice, root: Error) -> None:
        voice.root = root
        self.ranking.amend(root)
