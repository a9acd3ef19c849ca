"""A known issue: which cells, which error, what to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Action = Literal["xfail", "skip", "flaky", "workaround"]


@dataclass(frozen=True, kw_only=True)
class Rule:
    """`when` is any of its mappings, of dotted keys; empty means every cell. `expires` is an ISO date."""

    name: str
    issue: str
    link: str
    reason: str
    origin: str
    when: tuple[Mapping[str, Any], ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    error: str | None = None
    kind: str | None = None
    action: Action = "xfail"
    strict: bool = True
    expires: str | None = None
    enabled: bool = True
    set: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.name}: {self.reason} ({self.link})"
