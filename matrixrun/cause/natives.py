"""Errors that come with no Python traceback: signals, deaths, C++ and Rust, loaders and shells."""

import re
import signal
from typing import NamedTuple

from matrixrun.cause.ranking import Weight


class Native(NamedTuple):
    type: str
    message: str
    weight: Weight = Weight.ROOT
    ranked: bool = False  # it tells of a worker, whoever printed it


_SIGNAL_WORDS = {
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "Aborted": "SIGABRT",
    "Killed": "SIGKILL",
}
_WORD = "|".join(_SIGNAL_WORDS)
_SIGNAL_WEIGHTS = {
    "SIGABRT": Weight.SYMPTOM,  # the reason is printed before it
    "SIGKILL": Weight.KILL,
    **dict.fromkeys(("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGPIPE"), Weight.NOISE),
}
_NAMED_SIGNAL = re.compile(
    r"(?:with signal|by signal|died with <Signals\.|[Ss]ignal \d+ \() ?(SIG[A-Z]+)"
    r"|(?:exit ?code|exit status|return ?code|Failed core proc\(s\): \{.*')[:= ]+\(?-(\d\d?)\b"
)
_FAULT_HANDLER = re.compile(rf"Fatal Python error: (?:({_WORD})|.+)")
_RECEIVED = re.compile(
    r"\*\*\* (SIG[A-Z]+)(?: \(@\w+\))? received|Caught signal (\d+) \("
    r"|!+ Segfault encountered"
)
_SHELL = re.compile(
    rf"(?:\S+: line \d+: +\d+ |\[\d+\]\+? +(?:\d+ )?)({_WORD})\b"
    rf"|({_WORD})(?: +\(core dumped\).*)?$"
)
_DEATH = re.compile(
    r"(?i:worker|proc|rank|engine|actor).{0,100}? "
    r"(?:died(?: unexpectedly|,? (?:with )?exit code| or was killed)"
    r"|terminated with (?:signal|exit code))"
    r"|failed \(exitcode: -?\d+\)"
)
_THROWN = re.compile(r"terminate called after throwing an instance of '([^']+)'")
_WHAT = re.compile(r"(?:Unhandled exception: (\S+)\. )?what\(\): +(.+)")
_MESSAGES = [
    (type, re.compile(pattern))
    for type, pattern in (
        ("DistBackendError", r"watchdog thread terminated with exception: (.+)"),
        ("DistBackendError", r"(Watchdog caught collective operation timeout.*)"),
        ("OutOfMemoryError", r"(\d+ Workers \(tasks / actors\) killed due to memory pressure.*)"),
        ("OutOfMemoryError", r"(Detected \d+ oom[-_]kill event.*|Out of memory: Killed process.*)"),
        ("WatchdogTimeout", r"(Watchdog timeout \(.*)"),
        ("CheckFailed", r"(Check failed: .+)"),
        # The C library's quotes. A kernel's assertion has others, and Python then raises it as a CUDA error.
        ("CheckFailed", r"^\S+: \S+:\d+: .*(Assertion `.+' failed)"),
        ("Panic", r"^(thread '.{0,100}' (?:\(\d+\) )?panicked at .+)"),
        ("LLVMError", r"^LLVM ERROR: (.+)"),
        ("CUDAError", r"^(?:Failed: )?((?:CUDA|Cuda|HIP) error\b.+)"),
        ("LoaderError", r"^\S+: ((?:symbol lookup error|error while loading shared libraries): .+)"),
        ("ModuleNotFoundError", r"^\S*python[\d.]*: (No module named .+)"),
        ("FileNotFoundError", r"^\S*python[\d.]*: (can't open file .+)"),
        ("CommandNotFound", r"^\S+: (?:line \d+: )?(\S+: command not found)$"),
        ("UsageError", r"^[\w.-]+(?: [\w.-]+){0,2}: error: ((?:unrecognized |the following )?argument.+)"),
    )
]
# A script goes on after these, unless it was told not to.
SURVIVABLE = ("CommandNotFound", "Panic", "CUDAError")
# One search rules out nearly every line.
_HINT = re.compile(
    r"rror|ERROR|SIG|ignal|fault|died|illed|ailed|terminate|what\(|Watchdog|panicked|core dumped|^Aborted"
    r"|oom[-_]kill|not found|No module|can't open"
)


def find_native(text: str) -> Native | None:
    """The error that a line reports. One with no message is completed by a later `what():`."""
    if not _HINT.search(text):
        return None
    if match := _FAULT_HANDLER.search(text):
        return _signal(_SIGNAL_WORDS[match[1]], match[0]) if match[1] else Native("FatalError", match[0])
    if match := _RECEIVED.search(text):
        return _signal(match[1] or _signal_name(match[2] or "11"), text)
    if match := _SHELL.match(text):
        native = _signal(_SIGNAL_WORDS[match[1] or match[2]], text)
        # Servers kill their own tree when a part of it fails.
        return native._replace(weight=Weight.SYMPTOM) if native.type == "SIGKILL" else native
    if match := _THROWN.search(text):
        return Native(match[1].rpartition("::")[2], "", Weight.SYMPTOM)
    if match := _WHAT.search(text):
        return Native(_demangle(match[1]) if match[1] else "", match[2])
    for type, pattern in _MESSAGES:
        if match := pattern.search(text):
            return Native(type, match[1])
    if _DEATH.search(text):
        death = named_signal(text) or Native("WorkerDied", text, Weight.SYMPTOM)
        return death._replace(ranked=True)
    return named_signal(text) if text.startswith("traceback : Signal") else None


def named_signal(text: str) -> Native | None:
    """The signal behind a report that a process ended."""
    match = _NAMED_SIGNAL.search(text)
    return _signal(match[1] or _signal_name(match[2]), text) if match else None


def _signal(name: str, message: str) -> Native:
    return Native(name, message, _SIGNAL_WEIGHTS.get(name, Weight.ROOT))


def _signal_name(number: str) -> str:
    try:
        return signal.Signals(int(number)).name
    except ValueError:
        return f"SIG{number}"


def _demangle(name: str) -> str:
    """The class in a C++ type's mangled name, which gives each part after its length."""
    part, at = name, 0
    while size := re.compile(r"\d{1,3}").search(name, at):
        at = size.end() + int(size[0])
        part = name[size.end() : at]
    return part or name
