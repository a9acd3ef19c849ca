"""Strips the prefixes that terminals, CI, Ray, torch and loggers add, and identifies each line's source."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from matrixrun.diagnose.json_records import unpack_json_record


class Level(IntEnum):
    NONE = 0
    INFO = 1
    WARNING = 2
    ERROR = 3


class LogSource(NamedTuple):
    """The process and logger that wrote a line. It separates interleaved tracebacks."""

    process: str
    logger: str
    level: Level
    from_worker: bool  # one of several processes that wait for each other


class Line(NamedTuple):
    source: LogSource
    indent: int
    text: str
    in_group: bool  # the line is inside an exception group's box


_ESCAPES = re.compile(
    # Pasting a log into a web page drops or replaces the escape character, so those forms match too.
    r"(?:\x1b|\^\[|␛|\ufffd|\\x1b|\\033|#033)\[[0-9;?]*[A-Za-z]|\[[0-9]{1,2}(?:;[0-9]{1,3}){0,4}m"
    r"|\x1b[\]_][^\x07\x1b]{0,2000}(?:\x07|\x1b\\)|[\x00-\x08\x0e-\x1f\ufeff]"
)
_PASTED_ESCAPE = re.compile(r"\[[0-9;]+m")
_REPEATED = re.compile(r" ?\[repeated \d+x across cluster\].*")

_BAR_END = re.compile(r"\[\d[\d:]{0,10}(?:<[\d:?]{1,10})?, [^\]]{0,200}\]")

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_TIME = rf"(?:(?:\d{{4}}[-/])?\d\d[-/]\d\d[T ])?{_CLOCK}(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
_LEVEL = r"(?:DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL)"
_FILE_LINE = r"[\w./-]+\.(?:py|cc|cpp|cu|h):\d+"
_PREFIX = re.compile(
    "(?:"
    + "|".join(
        (
            # Ray and vLLM: (Worker_TP0 pid=7), (MapWorker(MapBatches(f)) pid=7, ip=…)
            r" {0,8}\((?P<process>(?:[^\s()][^=]{0,200}?(?: rank=\d+)? )?pid=\d+[^()]{0,80})\)",
            # Ray and SGLang put these before a record's first line only, so they do not identify a source.
            r"\(raylet[^()]{0,40}\)",
            rf"\[{_TIME}\]",
            r" {0,8}\[(?P<rank>(?:rank|default)\d+)\]:",
            # A log collector's own level and time, which say nothing about the line.
            rf"{_LEVEL} \d{{4}}-\d\d-\d\dT{_CLOCK}Z",
            rf" {{0,8}}(?P<level>{_LEVEL}) {_TIME}(?: \[?(?P<logger>{_FILE_LINE})\])?",
            # glog, as torch and Ray write it
            rf"\[?(?P<level_glog>[IWEF])\d{{3,4}} {_CLOCK} +(?:\d+ )?"
            rf"(?P<logger_glog>{_FILE_LINE})\](?: \[\d+/\d+\w*\])?",
            rf"\[{_TIME} (?P<level_ray>[IWEC]) \d+ \d+\](?: \(\w+\))?(?: {_FILE_LINE}:)?",
            # GitHub Actions through `gh`, the kubelet's files, and plain times
            rf"(?:\A[^\t]{{1,200}}\t[^\t]{{1,200}}\t(?=\d{{4}}-))?"
            rf"{_TIME}(?: std(?:out|err) [FP](?= |$)| \|(?= |$))?",
            rf"\A\[{_FILE_LINE}\]",  # The end of vLLM's prefix, on a partly copied first line.
            r"##\[error\]",
            rf" {{0,4}}\| (?=\[{_TIME}\])",  # text copied from Buildkite's web page
            rf"(?:[A-Z][a-z]{{2}} [ \d]\d {_CLOCK} )?[\w.-]{{1,64}} [\w.@-]{{1,64}}\[\d+\]:",  # journald
            r"(?P<service>\[pod/[^\]]{1,200}\]|[a-z][\w.-]{0,80} +\|(?= |$))",  # kubectl, docker compose
        )
    )
    + ") ?"
)
# Python's logging in any format puts the level near the start of a record's first line.
_LOG_RECORD = re.compile(rf"(?:[^\s'\"]{{1,40}}\s+){{0,4}}?(?:\[[\w-]+\])?[\[|]?({_LEVEL})(?:[\]:|\s]|$)")
_GROUP_MARGIN = re.compile(r" {1,40}(?:\|(?: |$)|\+ (?=Exception Group)|\+-[-+ \d.]*$)")
_FRONT_END = re.compile(r"(?i)API_?Server|MainProcess")
_LEVELS = {"": Level.NONE, "D": Level.INFO, "I": Level.INFO, "W": Level.WARNING}  # by first letter
_FRAME = re.compile(r'File "[^"]+", line \d+, in \S+$')
_PROCESS_OR_LEVEL = re.compile(rf"\([^()]*pid=\d|\[rank\d|{_LEVEL} {_TIME}")
_MAX_PREFIXES = 12
_MAX_LEARNED = 8
_MAX_PREFIX_LENGTH = 250


@dataclass
class PrefixParser:
    """Strips the common prefixes, and learns others from the text before a traceback's frames."""

    _learned: tuple[re.Pattern[str], ...] = ()

    def parse(self, data: bytes) -> Iterator[Line]:
        """Yield the parsed line. A JSON log record may yield several."""
        text = data.decode("utf-8", "replace")
        for part in unpack_json_record(text) if text.startswith('{"') else (text,):
            yield self._parse_line(part)

    def _parse_line(self, text: str) -> Line:
        text = text.rstrip()
        if not text.isprintable() or _PASTED_ESCAPE.search(text):
            text = _ESCAPES.sub("", text).rstrip()
        if "[repeated " in text:
            text = _REPEATED.sub("", text)
        if "it/s" in text or "s/it" in text or "B/s]" in text:
            text = _after_progress_bars(text)
        fields: dict[str, str] = {}
        position = self._skip_prefixes(text, 0, fields)
        if (prefix := _unknown_prefix(text, position)) is not None:
            pattern = re.sub(r"\d+", r"\\d+", re.escape(prefix))
            self._learned = (re.compile(f"{pattern} ?"), *self._learned[: _MAX_LEARNED - 1])
            position = self._skip_prefixes(text, position, fields)
        group = _GROUP_MARGIN.match(text, position)
        body = text[group.end() if group else position :]
        stripped = body.lstrip()
        return Line(_log_source(**fields), len(body) - len(stripped), stripped, group is not None)

    def _skip_prefixes(self, text: str, position: int, fields: dict[str, str]) -> int:
        for _ in range(_MAX_PREFIXES):
            if match := _PREFIX.match(text, position):
                # The last process named wins: it is the innermost, or it finished a shared line.
                if match.lastgroup:
                    fields.update(_prefix_fields(match[0]))
            elif any(match := pattern.match(text, position) for pattern in self._learned) and match:
                if level := re.search(rf"\b{_LEVEL}\b", match[0]):
                    fields["level"] = level[0]
            else:
                break
            position = match.end()
        return position


def _after_progress_bars(text: str) -> str:
    """Return what was printed behind a progress bar, which leaves its line open. Keep any other line."""
    end = max((bar.end() for bar in _BAR_END.finditer(text)), default=0)
    holds_error = "Error" in text[:end] or "Traceback" in text[:end]
    return text if holds_error else text[end:] or text


def _unknown_prefix(text: str, position: int) -> str | None:
    """Return the text before `File "...` if this line is a traceback frame with an unknown prefix."""
    end = text.find('File "', position, position + _MAX_PREFIX_LENGTH)
    prefix = text[position : max(position, end)].rstrip()
    # pytest, exception groups and loguru put these markers before a frame. They are not prefixes.
    is_marker = prefix.strip() in ("", "E", "|") or text.startswith("> File", position)
    if is_marker or not _FRAME.match(text, end):
        return None
    known = _PROCESS_OR_LEVEL.search(prefix)
    return (prefix[: known.start()].rstrip() if known else prefix) or None


@lru_cache(maxsize=256)
def _prefix_fields(prefix: str) -> dict[str, str]:
    match = _PREFIX.match(prefix)
    groups = match.groupdict() if match else {}
    return {name.partition("_")[0]: value for name, value in groups.items() if value}


def log_level(line: Line) -> Level:
    """Return the level in the line's prefix, or else the level of the log record that it starts."""
    if line.source.level or not (record := _LOG_RECORD.match(line.text)):
        return line.source.level
    return _LEVELS.get(record[1][0], Level.ERROR)


@lru_cache(maxsize=1024)
def _log_source(
    service: str = "", process: str = "", rank: str = "", logger: str = "", level: str = ""
) -> LogSource:
    from_worker = bool(rank or (process and not _FRONT_END.match(process)))
    return LogSource(service + process + rank, logger, _LEVELS.get(level[:1], Level.ERROR), from_worker)
