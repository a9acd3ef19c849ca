"""Finds the root cause in a stream of log output, in bounded memory."""

from matrixrun.core.cause import Cause
from matrixrun.diagnose.parser import LogParser
from matrixrun.diagnose.patterns import ErrorPatterns
from matrixrun.diagnose.scanner import LineScanner


class LogAnalyser:
    """Analyses a log in chunks of any size. The result does not depend on the chunk boundaries."""

    def __init__(self, patterns: ErrorPatterns, *, may_be_healthy: bool = False) -> None:
        """Unless the log `may_be_healthy`, its program has failed, which a rejected request can explain."""
        self._may_be_healthy = may_be_healthy
        self._scanner = LineScanner(patterns.error_words)
        self._parser = LogParser(patterns)

    @property
    def fatal_error_count(self) -> int:
        """The number of distinct errors so far that should end a process."""
        return self._parser.ranking.fatal_errors

    @property
    def error_count(self) -> int:
        """The number of fatal errors, and of logged tracebacks, which a process may have survived."""
        return self.fatal_error_count + self._parser.ranking.logged_errors

    @property
    def worker_failed(self) -> bool:
        """Whether a worker, rank or engine printed a fatal error. Its peers may then hang."""
        return self._parser.ranking.fatal_in_worker

    def feed(self, chunk: bytes) -> None:
        for item in self._scanner.feed(chunk):
            self._parser.read(item)

    def cause(self) -> Cause | None:
        """Return the cause as if the log ended here, without changing the analyser's state."""
        pending = self._scanner.pending()
        parser = self._parser.copy() if pending else self._parser
        for item in pending:
            parser.read(item)
        return parser.cause(may_be_healthy=self._may_be_healthy)

    def close(self) -> Cause | None:
        self.feed(b"\n")
        return self.cause()
