"""Takes off a line what terminals, CI systems, Ray, torch and loggers put first, and says who wrote it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from matrixrun.cause.decoding import unpack_record


class Level(IntEnum):
    NONE = 0
    INFO = 1
    WARNING = 2
    ERROR = 3


class Speaker(NamedTuple):
    """Lines of one traceback have one speaker, whatever is printed between them."""

    process: str
    logger: str
    level: Level
    ranked: bool  # one of several processes that wait for each other


class Line(NamedTuple):
    speaker: Speaker
    indent: int
    text: str
    grouped: bool  # inside the drawing of an exception group


_ESCAPES = re.compile(
    # Also as they look once pasted into a page, which drops or pictures the escape character.
    r"(?:\x1b|\^\[|␛|\ufffd|\\x1b|\\033|#033)\[[0-9;?]*[A-Za-z]|\[[0-9]{1,2}(?:;[0-9]{1,3}){0,4}m"
    r"|\x1b[\]_][^\x07\x1b]{0,2000}(?:\x07|\x1b\\)|[\x00-\x08\x0e-\x1f\ufeff]"
)
_PASTED_ESCAPE = re.compile(r"\[[0-9;]+m")
_REPEATED = re.compile(r" ?\[repeated \d+x across cluster\].*")

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_TIME = rf"(?:(?:\d{{4}}[-/])?\d\d[-/]\d\d[T ])?{_CLOCK}(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
_LEVEL = r"(?:DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL)"
_SOURCE = r"[\w./-]+\.(?:py|cc|cpp|cu|h):\d+"
_PREFIX = re.compile(
    "(?:"
    + "|".join(
        (
            # Ray and vLLM: (Worker_TP0 pid=7), (MapWorker(MapBatches(f)) pid=7, ip=…)
            r" {0,8}\((?P<process>(?:[^\s()][^=]{0,200}?(?: rank=\d+)? )?pid=\d+[^()]{0,80})\)",
            # Ray and SGLang put these before a record's first line only, so they cannot name its speaker.
            r"\(raylet[^()]{0,40}\)",
            rf"\[{_TIME}\]",
            r" {0,8}\[(?P<rank>(?:rank|default)\d+)\]:",
            # A log collector's own level and time, which say nothing about the line.
            rf"{_LEVEL} \d{{4}}-\d\d-\d\dT{_CLOCK}Z",
            rf" {{0,8}}(?P<level>{_LEVEL}) {_TIME}(?: \[?(?P<logger>{_SOURCE})\])?",
            # glog, as torch and Ray write it
            rf"\[?(?P<level_glog>[IWEF])\d{{3,4}} {_CLOCK} +(?:\d+ )?"
            rf"(?P<logger_glog>{_SOURCE})\](?: \[\d+/\d+\w*\])?",
            rf"\[{_TIME} (?P<level_ray>[IWEC]) \d+ \d+\](?: \(\w+\))?(?: {_SOURCE}:)?",
            # GitHub Actions through `gh`, the kubelet's files, and plain times
            rf"(?:\A[^\t]{{1,200}}\t[^\t]{{1,200}}\t(?=\d{{4}}-))?"
            rf"{_TIME}(?: std(?:out|err) [FP](?= |$))?",
            rf"\A\[{_SOURCE}\]",  # What is left of vLLM's, on a first line that was copied in part.
            r"##\[error\]",
            rf" {{0,4}}\| (?=\[{_TIME}\])",  # Buildkite's page, copied
            rf"(?:[A-Z][a-z]{{2}} [ \d]\d {_CLOCK} )?[\w.-]{{1,64}} [\w.@-]{{1,64}}\[\d+\]:",  # journald
            r"(?P<service>\[pod/[^\]]{1,200}\]|[a-z][\w.-]{0,80} +\|(?= |$))",  # kubectl, docker compose
        )
    )
    + ") ?"
)
# Python's logging, in whatever format: the level comes early, and only on a record's first line.
_RECORD = re.compile(rf"(?:[^\s'\"]{{1,40}}\s+){{0,4}}?(?:\[[\w-]+\])?[\[|]?({_LEVEL})(?:[\]:|\s]|$)")
_GROUP = re.compile(r" {1,40}(?:\|(?: |$)|\+ (?=Exception Group)|\+-[-+ \d.]*$)")
_FRONT_END = re.compile(r"(?i)API_?Server|MainProcess")
_LEVELS = {"D": Level.INFO, "I": Level.INFO, "W": Level.WARNING}
_FRAME = re.compile(r'File "[^"]+", line \d+, in \S+$')
_PROCESS_OR_LEVEL = re.compile(rf"\([^()]*pid=\d|\[rank\d|{_LEVEL} {_TIME}")
_MAX_PREFIXES = 12
_MAX_LEARNT = 8
_MAX_LEAD = 250


@dataclass
class Prefixes:
    """Knows the common prefixes, and learns any other from what stands before a traceback's frames."""

    _learnt: tuple[re.Pattern[str], ...] = ()

    def parse(self, data: bytes) -> Iterator[Line]:
        """The line, or the lines of the log record that it holds as JSON."""
        text = data.decode("utf-8", "replace")
        for part in unpack_record(text) if text.startswith('{"') else (text,):
            yield self._parse(part)

    def _parse(self, text: str) -> Line:
        text = text.rstrip()
        if not text.isprintable() or _PASTED_ESCAPE.search(text):
            text = _ESCAPES.sub("", text).rstrip()
        if "[repeated " in text:
            text = _REPEATED.sub("", text)
        parts: dict[str, str] = {}
        at = self._skip(text, 0, parts)
        if (lead := _before_frame(text, at)) is not None:
            shape = re.sub(r"\d+", r"\\d+", re.escape(lead))
            self._learnt = (re.compile(f"{shape} ?"), *self._learnt[: _MAX_LEARNT - 1])
            at = self._skip(text, at, parts)
        group = _GROUP.match(text, at)
        body = text[group.end() if group else at :]
        stripped = body.lstrip()
        return Line(_speaker(**parts), len(body) - len(stripped), stripped, group is not None)

    def _skip(self, text: str, at: int, parts: dict[str, str]) -> int:
        for _ in range(_MAX_PREFIXES):
            if match := _PREFIX.match(text, at):
                # The last process named wins: it is the innermost, or the one that finished a shared line.
                if match.lastgroup:
                    parts.update(_parts(match[0]))
            elif match := next(filter(None, (shape.match(text, at) for shape in self._learnt)), None):
                if level := re.search(rf"\b{_LEVEL}\b", match[0]):
                    parts["level"] = level[0]
            else:
                break
            at = match.end()
        return at


def _before_frame(text: str, at: int) -> str | None:
    """An unknown prefix, if this line is a traceback's frame behind one."""
    end = text.find('File "', at, at + _MAX_LEAD)
    lead = text[at : max(at, end)].rstrip()
    is_marker = lead.strip() in ("", "E", "|") or text.startswith(
        "> File", at
    )  # pytest's, a group's, loguru's
    if is_marker or not _FRAME.match(text, end):
        return None
    known = _PROCESS_OR_LEVEL.search(lead)
    return (lead[: known.start()].rstrip() if known else lead) or None


@lru_cache(maxsize=256)
def _parts(prefix: str) -> dict[str, str]:
    match = _PREFIX.match(prefix)
    found = match.groupdict() if match else {}
    return {name.partition("_")[0]: value for name, value in found.items() if value}


def level_of(line: Line) -> Level:
    """The level in a line's prefix, or else that of the log record which it begins."""
    if line.speaker.level or not (record := _RECORD.match(line.text)):
        return line.speaker.level
    return _level(record[1])


def _level(word: str) -> Level:
    return _LEVELS.get(word[0], Level.ERROR) if word else Level.NONE


@lru_cache(maxsize=1024)
def _speaker(
    service: str = "", process: str = "", rank: str = "", logger: str = "", level: str = ""
) -> Speaker:
    ranked = bool(rank or (process and not _FRONT_END.match(process)))
    return Speaker(service + process + rank, logger, _level(level), ranked)
