"""A value as it was written, with the place where it was written."""

from dataclasses import dataclass
from typing import Any, NoReturn

from matrixrun.core.errors import ConfigError


class Bare(str):
    """A scalar without quotes. Its key decides whether `2.10` or `no` is text, a number or a switch."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Node:
    """`value` is None, text (maybe Bare), a list of nodes or a dict of them.

    `where` is `file:line` or a command-line argument. In a mapping, it is the line of the value's key.
    `blank` tells `key:` from `key: null`. `merged` marks what a `<<` key brought, which may be overridden.
    `comment` is what follows an unquoted `reason` after ` #`.
    """

    value: Any
    where: str
    blank: bool = False
    merged: bool = False
    comment: str = ""

    @classmethod
    def of(cls, value: Any, where: str) -> "Node":
        """The node that reads back as this JSON value."""
        if isinstance(value, dict):
            return cls({str(name): cls.of(each, where) for name, each in value.items()}, where)
        if isinstance(value, list):
            return cls([cls.of(each, where) for each in value], where)
        if isinstance(value, int | float):
            return cls(Bare(str(value).lower()), where)
        return cls(value, where)

    def fail(self, problem: str, hint: str | None = None) -> NoReturn:
        raise ConfigError(self.where, problem, hint)

    def entries(self, what: str) -> dict[str, "Node"]:
        """The mapping that this must be. An empty section has no entries."""
        if self.value is None or self.value == []:
            return {}
        if not isinstance(self.value, dict):
            glued = isinstance(self.value, Bare) and any(mark in self.value for mark in ":=")
            hint = "write `key: value`, with a space after the colon" if glued else None
            self.fail(f"{what} must be a mapping of keys to values, not {self.shown}", hint)
        return self.value

    def items(self) -> list["Node"]:
        """The list that this is. One value stands for a list of one."""
        if self.value is None:
            return []
        return self.value if isinstance(self.value, list) else [self]

    @property
    def shown(self) -> str:
        if isinstance(self.value, str):
            return repr(self.value if len(self.value) <= 60 else f"{self.value[:60]}...")
        if self.value is None:
            return "an empty value"
        return "a list" if isinstance(self.value, list) else "a mapping"
