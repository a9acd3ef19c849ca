"""Finds the errors in a log's lines: separates the sources, follows chained and quoted errors, ranks each."""

import copy
import re
from dataclasses import dataclass, field, replace

from matrixrun.core.cause import Cause
from matrixrun.diagnose import messages
from matrixrun.diagnose.builds import COMPILER_ERROR, BuildTracker
from matrixrun.diagnose.classify import (
    get_printed_as,
    get_specificity,
    inherit_kind,
    is_progress,
    prefer_outer,
    reports_error,
)
from matrixrun.diagnose.messages import MAX_MESSAGE, MAX_MESSAGE_LINES
from matrixrun.diagnose.native_errors import NativeError, find_native_error, find_signal
from matrixrun.diagnose.patterns import QUOTED_ERROR, ErrorPatterns
from matrixrun.diagnose.prefixes import Level, Line, LogSource, PrefixParser, log_level
from matrixrun.diagnose.ranking import ErrorRanking, LogError, PrintedAs, Specificity
from matrixrun.diagnose.scanner import RawLine, SkippedLines
from matrixrun.diagnose.shutdown import Shutdown, find_shutdown
from matrixrun.diagnose.tracebacks import ChainLink, LineType, ParsedException, Preamble, TracebackReader

_MAX_SOURCES = 256
_MAX_QUOTES = 4

# multiprocessing's header and SGLang's prefix, which show that a child process printed the traceback.
_CHILD_PROCESS = re.compile(r"(?P<multiprocessing>Process) \S.{0,80}:$|\[[\d :.-]+(?: [A-Z_]{2,8}\d+)+\]")
_PROGRESS_BAR = re.compile(r"^(?!.*(?:Error|Traceback)).{0,200}?(?:\d%\||% Completed \||\dit \[)")
_REJECTED_REQUEST = re.compile(r'HTTP/[\d.]+" 4\d\d\b')
_PASSED_TEST = re.compile(r"(?:^|\.py::\S+ )(?:PASSED|XFAIL)\b")
_PYTEST_SECTION = re.compile(
    r"=+ (?P<failures>FAILURES|ERRORS) =+$|_{3,} .+ _{3,}$|(?P<other>-+ Captured .+ -+|=+ .+ =+)$"
)
_PYTEST_SUMMARY = re.compile(
    r"(?:FAILED|ERROR) \S+\.py\b.*? - (?:(?P<type>[\w.]+): |(?=assert ))(?P<message>.*)"
)
_PYTEST_LOCATION = re.compile(r"(?P<file>\S+\.py):\d+: (?P<type>\w+)$")


@dataclass
class _SourceState:
    """The parser's state for one log source."""

    reader: TracebackReader = field(default_factory=TracebackReader)
    chain_root: LogError | None = None  # the root of the last exception chain that it printed
    exception: ParsedException | None = None  # the last exception of that chain
    lines_since: int = 0  # lines of text since that exception
    in_message: bool = False  # the root's message may continue on the next line
    after_blank_line: bool = False
    heading: LogError | None = None  # the last line, if it reports an error and may introduce a traceback
    quoting: bool = False  # the traceback being read is part of the root's message

    def take_build(self, build: LogError | None) -> None:
        """Replace the root by its amended form, whose message is complete."""
        if build and self.chain_root and self.chain_root.order == build.order:
            self.chain_root, self.in_message = build, False


class LogParser:
    """Turns lines into LogErrors, and adds them to `ranking`."""

    def __init__(self, patterns: ErrorPatterns) -> None:
        self.ranking = ErrorRanking()
        self._patterns = patterns
        self._prefixes = PrefixParser()
        self._states: dict[LogSource, _SourceState] = {}
        self._line_number = 0
        self._error_count = 0
        self._progress_lines = 0  # the count of lines of ordinary output so far
        self._replaying = False  # reading the context of skipped lines
        self._shutdown: Shutdown | None = None
        self._builds = BuildTracker()
        self._cpp_exception = ""  # the type that the next `what():` line belongs to
        self._pytest_failed = False
        self._in_pytest_failures = False  # inside pytest's FAILURES or ERRORS section
        self._saw_pytest_failures = False

    def copy(self) -> "LogParser":
        other = copy.copy(self)
        other.ranking = self.ranking.copy()
        other._builds = copy.copy(self._builds)
        other._prefixes = copy.copy(self._prefixes)
        other._states = {
            source: replace(state, reader=copy.copy(state.reader)) for source, state in self._states.items()
        }
        return other

    def cause(self, *, may_be_healthy: bool) -> Cause | None:
        return self.ranking.cause(self._progress_lines, may_be_healthy=may_be_healthy)

    def read(self, item: RawLine | SkippedLines) -> None:
        if isinstance(item, RawLine):
            self._line_number = item.number
            self._read_bytes(item.data)
            return
        # Skipped lines hold no new errors. Replaying the last few restores each source's state.
        progress, self._replaying = self._progress_lines, True
        if item.truncated:
            self._states.clear()
        for data in item.context:
            self._read_bytes(data)
        self._progress_lines, self._replaying = progress + item.progress, False

    def _read_bytes(self, data: bytes) -> None:
        for line in self._prefixes.parse(data):
            if line.text:
                self._read_line(line)
            elif state := self._states.get(line.source):
                state.after_blank_line = True

    def _read_line(self, line: Line) -> None:
        if line.text.endswith("]") and _PROGRESS_BAR.search(line.text, 0, MAX_MESSAGE):
            self._progress_lines += 1  # a bar can be drawn in the middle of another process's traceback
            return
        if (state := self._states.get(line.source)) is None:
            if len(self._states) >= _MAX_SOURCES:
                del self._states[next(iter(self._states))]
            state = self._states[line.source] = _SourceState()
        if not self._replaying and (shutdown := find_shutdown(line.text[:MAX_MESSAGE], self._progress_lines)):
            self._shutdown = shutdown
        parsed = state.reader.read(line, in_pytest_failures=self._in_pytest_failures)
        if isinstance(parsed, ParsedException):
            self._on_exception(state, line, parsed)
        elif parsed is LineType.TEXT:
            self._on_text(state, line)
        elif state.in_message:
            state.in_message = False
            root = state.chain_root
            starts_traceback = state.reader.in_traceback and state.reader.link is ChainLink.NONE
            if root and starts_traceback:  # the root's message may quote this traceback
                if root.cause.message.endswith(":"):
                    self._amend(state, root.as_wrapper())
                state.quoting = root.cause.message.endswith((":", '"""')) or line.text.startswith("File ")
        state.after_blank_line = False

    def _on_exception(self, state: _SourceState, line: Line, exception: ParsedException) -> None:
        """Record an exception, as a new error or as part of the source's previous one."""
        root, previous, quoted = state.chain_root, state.exception, state.quoting
        directly_follows = not exception.has_traceback and not state.lines_since
        is_recent = root and self._progress_lines - root.progress < MAX_MESSAGE_LINES
        is_chained = exception.link is not ChainLink.NONE
        if previous and (is_chained or quoted):
            exception = exception._replace(preamble=previous.preamble)
        elif root and previous and directly_follows and is_recent:
            if root.specificity is not Specificity.WRAPPER and not root.cause.message.endswith(":"):
                self._on_text(state, line)  # a note, or more of the message
                return
            self._amend(state, root.as_wrapper())
            exception = previous._replace(type=exception.type, message=exception.message, link=ChainLink.NONE)
            quoted, is_chained = True, False
        error = self._python_error(line, exception)
        if state.heading and exception.has_traceback and error.specificity is not Specificity.WRAPPER:
            self.ranking.amend(replace(state.heading, specificity=Specificity.NOISE))
        state.exception, state.lines_since, state.quoting = exception, 0, False
        self._saw_pytest_failures |= self._in_pytest_failures
        if root and is_chained:
            if not prefer_outer(root, error, exception.link):
                self._extend_chain(state, root, error)
                return
            self._amend(state, replace(root, specificity=Specificity.NOISE))
        elif root and quoted:
            error = error.with_cause(kind=inherit_kind(error, root))
        state.chain_root, state.in_message = self._add(error), True
        for _ in range(_MAX_QUOTES):
            if not (inner := self._quoted_error(line, exception, error)):
                break
            state.chain_root = error = self._add(inner.with_cause(kind=inherit_kind(inner, error)))
            exception = exception._replace(message=error.cause.message)
        if not self._replaying and self._patterns.is_failed_build(str(error.cause)):
            state.take_build(self._builds.on_exception(error, self.ranking))
            # torch puts the build's output on the exception's own line.
            native = find_native_error(self._patterns, line.text[:MAX_MESSAGE], Level.NONE)
            if native and native.type == COMPILER_ERROR:
                self._on_native(state, line, native)

    def _extend_chain(self, state: _SourceState, root: LogError, outer: LogError) -> None:
        # Every exception of a chain but the last was caught, so only the last shows how the chain ended.
        fatal = root.fatal or outer.fatal
        root = replace(root, printed_as=outer.printed_as, fatal=fatal, progress=outer.progress)
        root = root.with_cause(kind=inherit_kind(root, outer))
        self._amend(state, root)
        state.in_message = False
        if not self._replaying:
            self.ranking.count_if_fatal(root)

    def _quoted_error(self, line: Line, exception: ParsedException, wrapper: LogError) -> LogError | None:
        """Return the error that a wrapper's message quotes, if there is one."""
        if wrapper.specificity is not Specificity.WRAPPER:
            return None
        message = exception.message[:MAX_MESSAGE]
        if match := QUOTED_ERROR.search(message):
            text = re.sub(r"', please check the stack trace.*", "", match[2] or match[3])
            # A newly raised wrapper's source line is its own `raise`, not the code that failed.
            code = None if (exception.code or "").startswith("raise") else exception.code
            inner = exception._replace(type=match[1].rpartition(".")[2], message=text, code=code)
            error = self._python_error(line, inner)
            return replace(error, specificity=Specificity.ROOT) if error.cause.kind == "compile" else error
        if (native := find_signal(message)) and native.specificity and wrapper.cause.type != native.type:
            return self._native_error(line, native)
        return None

    def _python_error(self, line: Line, exception: ParsedException) -> LogError:
        type, message, code = exception.type, exception.message[:MAX_MESSAGE], exception.code
        kind = self._patterns.classify_kind(type, message, exception.files)
        cause = Cause(type=type, message=message, code=code, line=self._line_number, kind=kind)
        preamble, source = exception.preamble, line.source
        printed_as = get_printed_as(line, exception, in_pytest_failures=self._in_pytest_failures)
        # An assert's message is often no more than the values that it compared.
        asserted = f" {code}" if type == "AssertionError" and code else ""
        specificity = get_specificity(self._patterns, f"{type}: {message}{asserted}")
        if self._patterns.is_noise("\n".join((preamble.text, *exception.files))):
            specificity = Specificity.NOISE
        ends_worker = source.from_worker and printed_as is PrintedAs.UNCAUGHT and exception.from_entry_point
        if child := _CHILD_PROCESS.match(preamble.text):
            source = source._replace(from_worker=True)
            ends_worker = ends_worker or bool(child["multiprocessing"])
        fatal = ends_worker or self._patterns.is_fatal(preamble.text)
        only_logged = printed_as is PrintedAs.LOGGED and not fatal
        if only_logged and kind == "config" and self._patterns.is_request_handler("\n".join(exception.files)):
            printed_as = PrintedAs.REJECTED
        return self._make_error(cause, specificity, printed_as, source, fatal)

    def _on_text(self, state: _SourceState, line: Line) -> None:
        text = line.text[:MAX_MESSAGE]
        state.lines_since += 1
        state.heading = None
        if self._read_pytest(state, line, text):
            return
        level = log_level(line)
        native = None if self._in_pytest_failures else find_native_error(self._patterns, text, level)
        explains_build = native and native.type == COMPILER_ERROR and self._builds.unexplained
        if not explains_build and self._extend_message(state, line, text):
            return
        if not self._replaying and _REJECTED_REQUEST.search(text):
            self.ranking.mark_logged_as(PrintedAs.REJECTED)
        elif not self._replaying and _PASSED_TEST.search(text):
            self.ranking.mark_logged_as(PrintedAs.MAYBE_HANDLED)
        if native:
            self._on_native(state, line, native)
        elif not self._in_pytest_failures and reports_error(text, level):
            self._on_caught_error(state, line, text)
        elif is_progress(line, level):
            self._progress_lines += 1

    def _on_caught_error(self, state: _SourceState, line: Line, text: str) -> None:
        """Record an error that a program caught and printed on one line, often without its type."""
        if mention := QUOTED_ERROR.search(text):
            self._add_one_line_error(line, mention[1], mention[2] or mention[3])
            return
        error = self._python_error(line, ParsedException("Error", text, preamble=Preamble(text)))
        if error.specificity is not Specificity.ROOT or error.cause.kind == "bug":
            error = replace(error.as_wrapper(), printed_as=PrintedAs.UNCLASSIFIED)
        state.heading = self._add(replace(error, fatal=False))

    def _extend_message(self, state: _SourceState, line: Line, text: str) -> bool:
        """Append the line to the last error's message if it continues it. Return whether it did."""
        root, exception = state.chain_root, state.exception
        if not (root and exception and state.in_message):
            return False
        cause = root.cause
        state.in_message = state.lines_since <= MAX_MESSAGE_LINES and messages.continues(
            cause.message, line, has_colon=exception.has_colon, after_blank_line=state.after_blank_line
        )
        if state.in_message:
            message = messages.extended(cause.message, text)
            kind = self._patterns.classify_kind(cause.type, message, exception.files)
            self._amend(state, root.with_cause(message=message, kind=cause.kind if kind == "bug" else kind))
        return state.in_message

    def _read_pytest(self, state: _SourceState, line: Line, text: str) -> bool:
        """Handle pytest's section titles, summaries and locations. Return whether the line is one."""
        if section := _PYTEST_SECTION.match(text):
            self._pytest_failed |= bool(section["failures"])
            self._in_pytest_failures = self._pytest_failed and not section["other"]
            state.reader, state.in_message = TracebackReader(), False
            return True
        if summary := _PYTEST_SUMMARY.match(text):
            if not self._saw_pytest_failures:  # the summary repeats them, cut to the terminal's width
                self._add_one_line_error(line, summary["type"] or "AssertionError", summary["message"])
            return True
        root = state.chain_root
        if self._in_pytest_failures and root and (location := _PYTEST_LOCATION.match(text)):
            # The long format names the file only after the exception.
            if location["type"] == root.cause.type == "AssertionError":
                kind = self._patterns.classify_kind(root.cause.type, root.cause.message, [location["file"]])
                self._amend(state, root.with_cause(kind=kind))
            state.in_message = False
            return True
        return False

    def _add_one_line_error(self, line: Line, name: str, message: str) -> None:
        type, preamble = name.rpartition(".")[2], Preamble(line.text[:MAX_MESSAGE])
        self._add(self._python_error(line, ParsedException(type, message, preamble=preamble)))

    def _on_native(self, state: _SourceState, line: Line, native: NativeError) -> None:
        if native.type == COMPILER_ERROR:
            if not self._replaying:
                state.take_build(
                    self._builds.on_compiler_error(self._native_error(line, native), self.ranking)
                )
            return
        if not native.message:
            self._cpp_exception = native.type
            native = native._replace(message="terminate called", specificity=Specificity.WRAPPER)
        elif not native.type:
            native = native._replace(type=self._cpp_exception or "NativeError")
        self._add(self._native_error(line, native))

    def _native_error(self, line: Line, native: NativeError) -> LogError:
        kind = self._patterns.classify_kind(native.type, native.message)
        cause = Cause(type=native.type, message=native.message, line=self._line_number, kind=kind)
        specificity = get_specificity(self._patterns, str(cause))
        if native.type.startswith("SIG") and specificity is not Specificity.NOISE:
            specificity = native.specificity  # a signal is ranked by its name, whatever words report it
        else:
            specificity = min(specificity, native.specificity)
        source = line.source._replace(from_worker=line.source.from_worker or native.from_worker)
        printed_as = PrintedAs.NATIVE if native.fatal else PrintedAs.MENTION
        return self._make_error(cause, specificity, printed_as, source, native.fatal)

    def _make_error(
        self, cause: Cause, specificity: Specificity, printed_as: PrintedAs, source: LogSource, fatal: bool
    ) -> LogError:
        progress, in_worker = self._progress_lines, source.from_worker
        if self._shutdown and self._shutdown.explains(
            progress, specificity, printed_as, in_worker=in_worker, fatal=fatal
        ):
            specificity = Specificity.NOISE
        self._error_count += 1
        return LogError(self._error_count, cause, specificity, printed_as, source, fatal, progress)

    def _add(self, error: LogError) -> LogError:
        if not self._replaying:
            self.ranking.add(error)
        return error

    def _amend(self, state: _SourceState, root: LogError) -> None:
        state.chain_root = root
        self.ranking.amend(root)
