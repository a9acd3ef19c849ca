"""One record of the data, with its columns as they were written."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from matrixrun.cell.mistakes import WorkloadError

# Braces around anything but a name stay as they are, so a template may show JSON.
_PLACEHOLDER = re.compile(r"\{(\{[^\W\d][\w .-]*\})\}|\{([^\W\d][\w .-]*)\}")
_MAX_LISTED_COLUMNS = 20


class Record:
    """Gives a record's values, and keeps track of the columns that nothing has read."""

    def __init__(self, key: str, place: str, values: Mapping[str, Any]) -> None:
        self.key, self.place, self.values = key, place, values
        self.unread = dict.fromkeys(values)

    def has(self, name: str) -> bool:
        return self._path(name) is not None

    def peek(self, name: str) -> Any:
        """Return a column's value, or None if there is none. `a.b` is the entry b of the column a."""
        value: Any = self.values
        for part in (path := self._path(name)) or ():
            value = value[part]
        return value if path else None

    def read(self, name: str) -> Any:
        if path := self._path(name):
            self.unread.pop(path[0], None)
        return self.peek(name)

    def read_first(self, *names: str) -> Any:
        """Read the first of these columns that holds something."""
        for name in names:
            if name in self.values and not is_blank(value := self.read(name)):
                return value
        return None

    def error(self, problem: str) -> WorkloadError:
        return WorkloadError(self.key, f"{self.place} {problem}")

    def lacks(self, key: str, name: str) -> WorkloadError:
        columns = [str(column) for column in self.values][:_MAX_LISTED_COLUMNS]
        problem = f"{self.place} has no column {name!r}; it has {', '.join(columns)}"
        return WorkloadError(key, problem, name, columns)

    def _path(self, name: str) -> list[str] | None:
        # The names in the header of a table are read in lower case.
        for whole in (name, name.lower()):
            if whole in self.values:
                return [whole]
        value: Any = self.values
        for part in (parts := name.split(".")):
            if not (isinstance(value, Mapping) and part in value):
                return None
            value = value[part]
        return parts


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def template_columns(template: str) -> list[str]:
    return [name for _, name in _PLACEHOLDER.findall(template) if name]


def template_opening(template: str) -> str:
    """Return the first line of the text that comes before any column."""
    return _PLACEHOLDER.split(template)[0].strip().partition("\n")[0]


def fill_template(template: str, record: Record, known: Mapping[str, Any]) -> str:
    """Replace each `{name}` with the value in `known`, or else with that column. `{{name}}` is no column."""

    def replace(placeholder: re.Match[str]) -> str:
        escaped, name = placeholder.groups()
        if escaped:
            return str(escaped)
        if name not in known and not record.has(name):
            raise record.lacks("workload.template", name)
        value = known[name] if name in known else record.read(name)
        return lettered(record, value) if isinstance(value, list) else "" if value is None else str(value)

    return _PLACEHOLDER.sub(replace, template)


def lettered(record: Record, choices: Sequence[Any]) -> str:
    """Return the choices on lines that start with A, B, C and so on."""
    if len(choices) > len(string.ascii_uppercase):
        raise record.error(f"has {len(choices)} choices, which is more than there are letters")
    return "\n".join(
        f"{letter}. {text}" for letter, text in zip(string.ascii_uppercase, choices, strict=False)
    )
