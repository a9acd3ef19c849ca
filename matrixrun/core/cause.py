"""The root cause of a failed attempt."""

from dataclasses import dataclass

KINDS = (
    "oom",
    "network",
    "port",
    "distributed",
    "compile",
    "cuda",
    "dependency",
    "config",
    "access",
    "resources",
    "crash",
    "hang",
    "assertion",
    "mismatch",
    "regression",
    "bug",
)


@dataclass(frozen=True, kw_only=True)
class Cause:
    """The error that started a failure. Run folders and history store these field names."""

    type: str  # the exception's class, or a signal's name
    message: str
    code: str | None = None  # the failing source line
    line: int | None = None  # the line number in the log, from 1
    kind: str  # one of KINDS
    part: str | None = None  # of an attempt of several parts, the one that had it: "ROLE on NODE"

    def __str__(self) -> str:
        if self.message:
            return f"{self.type}: {self.message}"
        return f"{self.type} at `{self.code}`" if self.code else self.type
