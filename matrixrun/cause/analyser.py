"""Names the root cause in a log, as it is written or from a file, in bounded memory."""

from typing import BinaryIO

from matrixrun.cause.cause import Cause
from matrixrun.cause.decoding import read_chunks
from matrixrun.cause.parser import Parser
from matrixrun.cause.patterns import Patterns
from matrixrun.cause.scanner import Scanner


class Analyser:
    """Takes a log in chunks of any size. The result does not depend on where they are cut."""

    def __init__(self, patterns: Patterns) -> None:
        self._scanner = Scanner()
        self._parser = Parser(patterns)

    @property
    def fatal_lines(self) -> int:
        """How many different errors were seen that should end a process."""
        return self._parser.ranking.fatal_lines

    @property
    def ranked(self) -> bool:
        """Whether one of them came from a rank, worker or engine, for which others may be waiting."""
        return self._parser.ranking.ranked

    def feed(self, chunk: bytes) -> None:
        for item in self._scanner.feed(chunk):
            self._parser.read(item)

    def cause(self) -> Cause | None:
        """The cause if the log ended here. Changes nothing."""
        unfinished = self._scanner.unfinished()
        parser = self._parser.copy() if unfinished else self._parser
        for item in unfinished:
            parser.read(item)
        return parser.cause()

    def close(self) -> Cause | None:
        self.feed(b"\n")
        return self.cause()


def analyse(stream: BinaryIO, patterns: Patterns) -> Cause | None:
    """The cause in a saved log, which may be gzipped or in UTF-16. Raises OSError if it cannot be read."""
    analyser = Analyser(patterns)
    for chunk in read_chunks(stream):
        analyser.feed(chunk)
    return analyser.close()
