"""Takes off a line what terminals, CI systems, Ray, torch and loggers put first, and says who wrote it."""

import re
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple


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
_REPEATED = re.compile(r" ?\[repeated \d+x across cluster\].*")

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_TIME = rf"(?:(?:\d{{4}}[-/])?\d\d[-/]\d\d[T ])?{_CLOCK}(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
_LEVEL = r"(?:DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL)"
_SOURCE = r"[\w./-]+\.(?:py|cc|cpp|cu|h):\d+"
_PREFIX = re.compile(
    "(?:"
    + "|".join(
        (
            # Ray and vLLM: (Worker_TP0 pid=7), (MapWorker(MapBatches(f)) pid=7, ip=…), (raylet)
            r"\((?P<process>(?:[^\s()][^=]{0,200}?(?: rank=\d+)? )?pid=\d+[^()]{0,80}|raylet[^()]{0,40})\)",
            r"\[(?P<rank>(?:rank|default)\d+)\]:",
            # A log collector's own level and time, which say nothing about the line.
            rf"{_LEVEL} \d{{4}}-\d\d-\d\dT{_CLOCK}Z",
            rf"(?P<level>{_LEVEL}) {_TIME}(?: \[?(?P<source>{_SOURCE})\])?",
            # glog, as torch and Ray write it
            rf"\[?(?P<letter>[IWEF])\d{{3,4}} {_CLOCK} +(?:\d+ )?(?P<glog>{_SOURCE})\](?: \[\d+/\d+\w*\])?",
            rf"\[{_TIME} (?P<ray_letter>[IWEC]) \d+ \d+\](?: \(\w+\))?(?: {_SOURCE}:)?",
            # SGLang, and Buildkite's downloads
            rf"\[{_TIME}(?P<shard>(?: [A-Z_]{{2,8}}\d+)*)\]",
            # GitHub Actions through `gh`, the kubelet's files, and plain times
            rf"(?:[^\t]{{1,200}}\t[^\t]{{1,200}}\t)?{_TIME}(?: std(?:out|err) [FP](?= |$))?",
            r"##\[error\]",
            rf"(?:[A-Z][a-z]{{2}} [ \d]\d {_CLOCK} )?[\w.-]{{1,64}} [\w.@-]{{1,64}}\[\d+\]:",  # journald
            r"(?P<service>\[pod/[^\]]{1,200}\]|[a-z][\w.-]{0,80} +\|(?= |$))",  # kubectl, docker compose
        )
    )
    + ") ?"
)
# Python's logging, in whatever format: the level comes early, and only on a record's first line.
_RECORD = re.compile(rf"(?:[^\s'\"]{{1,40}}\s+){{0,4}}?[\[|]?({_LEVEL})(?:[\]:|\s]|$)")
_GROUP = re.compile(r" {1,40}(?:\|(?: |$)|\+ (?=Exception Group)|\+-[-+ \d.]*$)")
_FRONT_END = re.compile(r"(?i)API_?Server|MainProcess|raylet")
_LEVELS = {"D": Level.INFO, "I": Level.INFO, "W": Level.WARNING}
_MAX_PREFIXES = 12


def parse_line(data: bytes) -> Line:
    text = _ESCAPES.sub("", data.decode("utf-8", "replace")).rstrip()
    if "[repeated " in text:
        text = _REPEATED.sub("", text)
    process = rank = service = logger = level = ""
    at = 0
    for _ in range(_MAX_PREFIXES):
        if not (match := _PREFIX.match(text, at)):
            break
        at = match.end()
        if match.lastgroup:
            # The last process named wins: it is the innermost, or the one that finished a shared line.
            process = match["process"] or process
            rank = match["rank"] or match["shard"] or rank
            service = match["service"] or service
            logger = match["source"] or match["glog"] or logger
            level = match["level"] or match["letter"] or match["ray_letter"] or level
    group = _GROUP.match(text, at)
    body = text[group.end() if group else at :]
    stripped = body.lstrip()
    speaker = _speaker(service, process, rank, logger, level)
    return Line(speaker, len(body) - len(stripped), stripped, group is not None)


def level_of(line: Line) -> Level:
    """The level in a line's prefix, or else that of the log record which it begins."""
    if line.speaker.level or not (record := _RECORD.match(line.text)):
        return line.speaker.level
    return _level(record[1])


def _level(word: str) -> Level:
    return _LEVELS.get(word[0], Level.ERROR) if word else Level.NONE


@lru_cache(maxsize=1024)
def _speaker(service: str, process: str, rank: str, logger: str, level: str) -> Speaker:
    ranked = bool(rank or (process and not _FRONT_END.match(process)))
    return Speaker(service + process + rank, logger, _level(level), ranked)
