"""Parsed values that remember the file and line, or the argument, that they came from."""

from dataclasses import dataclass
from typing import Any, NoReturn

from matrixrun.core.errors import ConfigError


class Unquoted(str):
    """An unquoted scalar. The type of its key decides whether `2.10` or `no` is text, a number or a bool."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class SourceValue:
    """A value as it was written, with its location for error messages. As in YAML, it is called a node."""

    value: Any  # None, a str, or a list or dict of `SourceValue`s.
    where: str  # `file:line` or a command-line argument. In a mapping, the line of the value's key.
    blank: bool = False  # True for `key:`, and false for `key: null`.
    is_merged: bool = False  # Whether a `<<` merge key supplied it, so that it may be overridden.
    # The ` #` comment after a rule's unquoted `reason`, kept to warn that YAML has cut the reason short.
    comment: str = ""

    @classmethod
    def from_json(cls, value: Any, where: str) -> "SourceValue":
        """Wrap a JSON value so that reading the result gives that value back."""
        if isinstance(value, dict):
            return cls({str(name): cls.from_json(item, where) for name, item in value.items()}, where)
        if isinstance(value, list):
            return cls([cls.from_json(item, where) for item in value], where)
        if isinstance(value, int | float):
            return cls(Unquoted(str(value).lower()), where)
        return cls(value, where)

    def fail(self, problem: str, hint: str | None = None) -> NoReturn:
        raise ConfigError(self.where, problem, hint)

    def entries(self, what: str) -> dict[str, "SourceValue"]:
        """Return the value as a mapping, or fail. `what` names it in the error."""
        if self.value is None or self.value == []:
            return {}
        if not isinstance(self.value, dict):
            lacks_space = isinstance(self.value, Unquoted) and any(char in self.value for char in ":=")
            hint = "write `key: value`, with a space after the colon" if lacks_space else None
            self.fail(f"{what} must be a mapping of keys to values, not {self.display}", hint)
        return self.value

    def items(self) -> list["SourceValue"]:
        """Return the value as a list. A single value counts as a list of one."""
        if self.value is None:
            return []
        return self.value if isinstance(self.value, list) else [self]

    @property
    def display(self) -> str:
        """The value as an error message shows it."""
        if isinstance(self.value, str):
            return repr(self.value if len(self.value) <= 60 else f"{self.value[:60]}...")
        if self.value is None:
            return "an empty value"
        return "a list" if isinstance(self.value, list) else "a mapping"
