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
    "bug",
)


@dataclass(frozen=True, kw_only=True)
class Cause:
    """`code` is the failing source line. `line` counts the log's newlines, from 1."""

    type: str
    message: str
    code: str | None = None
    line: int | None = None
    kind: str

    def __str__(self) -> str:
        if self.message:
            return f"{self.type}: {self.message}"
        return f"{self.type} at `{self.code}`" if self.code else self.type
