"""Recognises errors that have no Python traceback: signals, dead workers, C++, Rust, loaders and shells."""

import re
import signal
from typing import NamedTuple

from matrixrun.diagnose.patterns import ErrorPatterns
from matrixrun.diagnose.prefixes import Level
from matrixrun.diagnose.ranking import Specificity


class NativeError(NamedTuple):
    type: str
    message: str
    specificity: Specificity = Specificity.ROOT
    from_worker: bool = False  # the error is about a worker, even if another process printed it
    fatal: bool = True


_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "Aborted": "SIGABRT",
    "Killed": "SIGKILL",
}
_DESCRIPTION = "|".join(_SIGNALS)
_SIGNAL_SPECIFICITY = {
    "SIGABRT": Specificity.SYMPTOM,  # a program prints its reason before it aborts
    "SIGKILL": Specificity.KILL,
    **dict.fromkeys(("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGPIPE"), Specificity.NOISE),
}
_NAMED_SIGNAL = re.compile(
    r"(?:with signal|by signal|died with <Signals\.|[Ss]ignal \d+ \() ?(SIG[A-Z]+)"
    r"|(?:exit ?code|exit status|return ?code|Failed core proc\(s\): \{.*')[:= ]+\(?-(\d\d?)\b"
)
_FAULT_HANDLER = re.compile(rf"Fatal Python error: (?:({_DESCRIPTION})|.+)")
_SIGNAL_RECEIVED = re.compile(
    r"\*\*\* (SIG[A-Z]+)(?: \(@\w+\))? received|Caught signal (\d+) \("
    r"|!+ Segfault encountered"
)
_SHELL_REPORT = re.compile(
    rf"(?:\S+: line \d+: +\d+ |srun: error: \S+ tasks? [\d,-]+: |\[\d+\]\+? +(?:\d+ )?)({_DESCRIPTION})\b"
    rf"|({_DESCRIPTION})(?: +\(core dumped\).*)?$"
)
_WORKER_DIED = re.compile(
    r"(?i:worker|proc|rank|engine|actor).{0,100}? "
    r"(?:died(?: unexpectedly|,? (?:with )?exit code| or was killed)"
    r"|terminated with (?:signal|exit code))"
    r"|failed \(exitcode: -?\d+\)"
)
_CPP_TERMINATE = re.compile(r"terminate called after throwing an instance of '([^']+)'")
_CPP_WHAT = re.compile(r"(?:Unhandled exception: (\S+)\. )?what\(\): +(.+)")
# This one search rejects nearly every line before the slower patterns run.
_PREFILTER = re.compile(r"rror|SIG|ignal|fault|died|illed|ailed|terminate|what\(|core dumped|^Aborted")


def find_native_error(patterns: ErrorPatterns, text: str, level: Level) -> NativeError | None:
    """Return the error on this line. A C++ exception has no message until its `what():` line."""
    # A record below ERROR may quote an error that the program handles, or a user's prompt.
    may_be_error = level in (Level.NONE, Level.ERROR)
    for entry in patterns.messages:
        applies = entry.text in text and (may_be_error or entry.effect == "waiting")
        if applies and (message := entry.message_in(text)):
            return NativeError(entry.type, message, fatal=entry.effect == "fatal")
    return _find_crash(text) if may_be_error else None


def _find_crash(text: str) -> NativeError | None:
    if not _PREFILTER.search(text):
        return None
    if match := _FAULT_HANDLER.search(text):
        name = _SIGNALS.get(match[1])
        return _signal_error(name, match[0]) if name else NativeError("FatalError", match[0])
    if match := _SIGNAL_RECEIVED.search(text):
        return _signal_error(match[1] or _signal_name(match[2] or "11"), text)
    if match := _SHELL_REPORT.match(text):
        native = _signal_error(_SIGNALS[match[1] or match[2]], text)
        # A server kills its own process tree when one process fails, so the kill is only a symptom.
        return native._replace(specificity=Specificity.SYMPTOM) if native.type == "SIGKILL" else native
    if match := _CPP_TERMINATE.search(text):
        return NativeError(match[1].rpartition("::")[2], "", Specificity.SYMPTOM)
    if match := _CPP_WHAT.search(text):
        return NativeError(_demangle(match[1]) if match[1] else "", match[2])
    if _WORKER_DIED.search(text):
        death = find_signal(text) or NativeError("WorkerDied", text, Specificity.SYMPTOM)
        return death._replace(from_worker=True)
    return find_signal(text) if text.startswith("traceback : Signal") else None


def find_signal(text: str) -> NativeError | None:
    """Return the signal named in a message about a process's exit, if there is one."""
    match = _NAMED_SIGNAL.search(text)
    return _signal_error(match[1] or _signal_name(match[2]), text) if match else None


def _signal_error(name: str, message: str) -> NativeError:
    return NativeError(name, message, _SIGNAL_SPECIFICITY.get(name, Specificity.ROOT))


def _signal_name(number: str) -> str:
    try:
        return signal.Signals(int(number)).name
    except ValueError:
        return f"SIG{number}"


def _demangle(name: str) -> str:
    """Return the class in a mangled C++ name, where each part follows its length."""
    part, end = name, 0
    while size := re.compile(r"\d{1,3}").search(name, end):
        end = size.end() + int(size[0])
        part = name[size.end() : end]
    return part or name
