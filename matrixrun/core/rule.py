"""Rules, which mark known issues."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Action = Literal["xfail", "skip", "flaky", "workaround"]
# unknown: the answer depends on the node. dormant: the rule is for other hardware or versions.
State = Literal["active", "unknown", "dormant", "expired"]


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


@dataclass(frozen=True, kw_only=True)
class RuleResult:
    """How a rule was evaluated for an attempt or a comparison.

    The dispatcher records this from the real text. It cannot be computed again from the journal, where
    secrets in the rule, the config and the cause are masked.
    """

    rule: str
    state: State
    why: str = ""  # Why the rule is not active.
    matched: bool = False  # Whether the cause is the one that the rule describes.


def is_regex(error: str) -> bool:
    """Whether a pattern for errors is a `/regex/`, and not plain text."""
    return len(error) > 2 and error[0] == error[-1] == "/"
