"""Judges one error or line by itself: how it was printed, and how much it tells."""

import re

from matrixrun.cause.patterns import QUOTED, Patterns
from matrixrun.cause.prefixes import Level, Line
from matrixrun.cause.ranking import Error, Form, Weight
from matrixrun.cause.tracebacks import Heading, Link, Raised

_HANDLED = (Level.INFO, Level.WARNING)

# Code catches these to learn that something is absent, and then raises the error that explains it.
_LOOKUPS = {"KeyError", "AttributeError", "Empty", "IndexError"}
# These only end a loop, so even a wrapper that is raised meanwhile says more.
_ENDS_OF_LOOPS = {"StopIteration", "StopAsyncIteration"}
# A client's own exception says what a bare status code only hints at.
_STATUSES = {"HTTPError", "HTTPStatusError"}

# A wrapper that repeats a message, though not its type, tells more than the deaths that follow it.
_RELAYED = re.compile(r"with error '[^']")
_BACKGROUND = re.compile(
    r"Exception in (?:thread|callback)|exception was never retrieved|future: <|handle: <"
)
_ABOUT_FAILURE = re.compile(r"(?i)fail|error|exception|retry|could ?n[o']t|cannot|unable|ignor|falling back")
_RECOVERING = re.compile(r"(?i)\b(?:retrying|will retry|ignoring|falling back|continuing)\b")
_NO_PROGRESS = re.compile(
    r"(?i)error|exception|fail|warn|shut(?:ting )?down|terminat|abort|exit|kill|signal|waiting|no available"
    r"|^frame #|^@|^File |^Thread 0x|^[^a-z0-9]*$|NCCL|\" 5\d\d |throughput: 0\.0 |CUDA_|TORCH|^Extension mod"
)


def form_of(line: Line, raised: Raised, *, in_report: bool) -> Form:
    heading = raised.heading
    if line.speaker.level in _HANDLED:
        return Form.HANDLED
    if not raised.traced:
        return Form.MENTION
    if in_report or (line.grouped and "ExceptionGroup" not in raised.type):
        return Form.REPORTED
    if _BACKGROUND.search(heading.text):
        return Form.BACKGROUND
    if line.speaker.level is Level.ERROR:
        return Form.LOGGED
    if heading.level is Level.ERROR:
        return Form.UNCAUGHT if raised.from_the_top else Form.LOGGED
    if heading.level is Level.WARNING and raised.files and not raised.from_the_top:
        return Form.HANDLED
    if _warns_of_failure(heading) and not (line.speaker.ranked and raised.from_the_top):
        return Form.DOUBTFUL
    return Form.UNCAUGHT


def weight_of(patterns: Patterns, text: str) -> Weight:
    if patterns.is_noise(text):
        return Weight.NOISE
    if patterns.wraps(text):
        return Weight.SYMPTOM if _RELAYED.search(text) and not QUOTED.search(text, 1) else Weight.WRAPPER
    return Weight.SYMPTOM if patterns.is_symptom(text) else Weight.ROOT


def is_progress(line: Line, level: Level) -> bool:
    """Whether a line is a program's ordinary output, and no part of its failing or waiting."""
    return level <= Level.INFO and not line.indent and not _NO_PROGRESS.search(line.text, 0, 500)


def _warns_of_failure(heading: Heading) -> bool:
    if heading.level in _HANDLED:
        return _ABOUT_FAILURE.search(heading.text) is not None
    return _RECOVERING.search(heading.text) is not None


def inherited_kind(inner: Error, outer: Error) -> str:
    """An error of no particular kind takes that of the error around it, unless that only reports a death."""
    telling = outer.cause.kind not in ("crash", "assertion")
    return outer.cause.kind if inner.cause.kind == "bug" and telling else inner.cause.kind


def gives_way(root: Error, outer: Error, link: Link) -> bool:
    """Whether the later exception of a chain says more than the earlier."""
    if root.weight <= Weight.WRAPPER:
        return outer.weight > root.weight or outer.cause.kind != "crash"
    if link is Link.CONTEXT and root.cause.type in _ENDS_OF_LOOPS:
        return True
    if link is Link.CONTEXT and root.cause.type in _LOOKUPS:
        return outer.weight is not Weight.WRAPPER
    if not root.cause.message and root.cause.type == outer.cause.type:
        return bool(outer.cause.message)
    return root.cause.type in _STATUSES and outer.weight is Weight.ROOT
