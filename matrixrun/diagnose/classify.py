"""Classifies a single error or line: how it was printed, and how much it explains."""

import re

from matrixrun.diagnose.patterns import QUOTED_ERROR, ErrorPatterns
from matrixrun.diagnose.prefixes import Level, Line
from matrixrun.diagnose.ranking import LogError, PrintedAs, Specificity
from matrixrun.diagnose.tracebacks import ChainLink, ParsedException, Preamble

_BELOW_ERROR = (Level.INFO, Level.WARNING)

# Code catches these to learn that something is absent, and then raises the error that explains it.
_LOOKUP_ERRORS = {"KeyError", "AttributeError", "Empty", "IndexError"}
# Exceptions that only end a loop. Even a wrapper that is raised while handling one explains more.
_STOP_ITERATIONS = {"StopIteration", "StopAsyncIteration"}
# A client library's own exception explains more than the bare HTTP status behind it.
_HTTP_ERRORS = {"HTTPError", "HTTPStatusError"}

# A wrapper that quotes a message without its type still explains more than the crashes that follow it.
_RELAYED = re.compile(r"with error '[^']")
_BACKGROUND = re.compile(
    r"Exception in (?:thread|callback)|exception was never retrieved|future: <|handle: <"
)
_ABOUT_FAILURE = re.compile(r"(?i)fail|error|exception|retry|could ?n[o']t|cannot|unable|ignor|falling back")
_RECOVERING = re.compile(
    r"(?i)\b(?:retrying|will retry|ignor(?:e|ed|ing)|skipping|fall(?:ing)? ?back|continuing|non-?fatal)\b"
)
# A program that catches an error prints it after words such as "Error:" or "Failed to load the model:".
_CAUGHT = re.compile(
    r"(?i)[^\"{]{0,100}?(?<![\w'=-])(?:error|exception|fatal|failed|failure)"
    r"(?: (?:occurred|encountered|while|during|when|in|on|at|to|for|with|\w+ing)\b[^:\"{]{0,120})?"
    r" *:\s+(?:\W*[a-z]|-?\d+ \()"
)
_NO_PROGRESS = re.compile(
    r"(?i)error|exception|fail|warn|shut(?:ting )?down|terminat|abort|exit|kill|signal|waiting|no available"
    r"|^frame #|^@|^File |^Thread 0x|^[^a-z0-9]*$|NCCL|\" 5\d\d |throughput: 0\.0 |CUDA_|TORCH|^Extension mod"
    r"|\[0x[0-9a-f]+\]$|^#\d+ +0x"
)


def get_printed_as(line: Line, exception: ParsedException, *, in_pytest_failures: bool) -> PrintedAs:
    preamble = exception.preamble
    if line.source.level in _BELOW_ERROR:
        return PrintedAs.HANDLED
    if not exception.has_traceback:
        return PrintedAs.MENTION
    if in_pytest_failures or (line.in_group and "ExceptionGroup" not in exception.type):
        return PrintedAs.REPORTED
    if _BACKGROUND.search(preamble.text):
        return PrintedAs.BACKGROUND
    if line.source.level is Level.ERROR:
        return PrintedAs.LOGGED
    if preamble.level is Level.ERROR:
        return PrintedAs.UNCAUGHT if exception.from_entry_point else PrintedAs.LOGGED
    if preamble.level is Level.WARNING and exception.files and not exception.from_entry_point:
        return PrintedAs.HANDLED
    if _warns_of_failure(preamble) and not (line.source.from_worker and exception.from_entry_point):
        return PrintedAs.MAYBE_HANDLED
    return PrintedAs.UNCAUGHT


def get_specificity(patterns: ErrorPatterns, text: str) -> Specificity:
    if patterns.is_noise(text):
        return Specificity.NOISE
    if patterns.matches_wrapper(text):
        quotes_message = _RELAYED.search(text) and not QUOTED_ERROR.search(text, 1)
        return Specificity.SYMPTOM if quotes_message else Specificity.WRAPPER
    return Specificity.SYMPTOM if patterns.is_symptom(text) else Specificity.ROOT


def reports_error(text: str, level: Level) -> bool:
    """Whether a line reports an error that was caught, and does not say that the program goes on."""
    if level in _BELOW_ERROR or _RECOVERING.search(text):
        return False
    return level is Level.ERROR or _CAUGHT.match(text) is not None


def is_progress(line: Line, level: Level) -> bool:
    """Whether a line is ordinary output, and not a sign that the program is failing or waiting."""
    return level <= Level.INFO and not line.indent and not _NO_PROGRESS.search(line.text, 0, 500)


def _warns_of_failure(preamble: Preamble) -> bool:
    if preamble.level in _BELOW_ERROR:
        return _ABOUT_FAILURE.search(preamble.text) is not None
    return _RECOVERING.search(preamble.text) is not None


def inherit_kind(inner: LogError, outer: LogError) -> str:
    """Return the inner error's kind. A plain `bug` takes the outer error's kind if that is specific."""
    is_specific = outer.cause.kind not in ("crash", "assertion")
    return outer.cause.kind if inner.cause.kind == "bug" and is_specific else inner.cause.kind


def prefer_outer(root: LogError, outer: LogError, link: ChainLink) -> bool:
    """Whether the later exception of a chain explains more than the earlier one."""
    if root.specificity <= Specificity.WRAPPER:
        return outer.specificity > root.specificity or outer.cause.kind != "crash"
    if link is ChainLink.CONTEXT and root.cause.type in _STOP_ITERATIONS:
        return True
    if link is ChainLink.CONTEXT and root.cause.type in _LOOKUP_ERRORS:
        return outer.specificity is not Specificity.WRAPPER
    if not root.cause.message and root.cause.type == outer.cause.type:
        return bool(outer.cause.message)
    return root.cause.type in _HTTP_ERRORS and outer.specificity is Specificity.ROOT
