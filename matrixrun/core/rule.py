"""Rules, which mark known issues."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Action = Literal["xfail", "skip", "flaky", "workaround"]


@dataclass(frozen=True, kw_only=True)
class Rule:
    """A known issue: which cells it affects, with which error, and what to do about it."""

    name: str
    issue: str
    link: str
    reason: str
    origin: str  # The `file:line` or argument that defines the rule.
    when: tuple[Mapping[str, Any], ...] = ()  # Conditions by dotted key. Any one may match. Empty: all cells.
    versions: Mapping[str, str] = field(default_factory=dict)
    error: str | None = None
    kind: str | None = None
    action: Action = "xfail"
    strict: bool = True
    expires: str | None = None  # An ISO date.
    enabled: bool = True
    set: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.name}: {self.reason} ({self.link})"
