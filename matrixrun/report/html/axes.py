"""Lists the axes of the page's grid, and each cell's place on them."""

from collections.abc import Mapping, Sequence
from typing import Any

from matrixrun.core.cell import lookup
from matrixrun.report.html.string_table import format_value
from matrixrun.results.run import CellRecord, Run

_UNSET = -1


class Axes:
    """The axes of all cells together. A cell that lacks an axis is placed by the value that it ran with."""

    def __init__(self, run: Run, records: Sequence[CellRecord]) -> None:
        keys = ["suite"] if len(run.started.suites) > 1 else []
        keys += [key for record in records for key in record.cell.axes]
        self._values: dict[str, dict[str, int]] = {key: {} for key in keys}
        self._places = {
            record.cell.key: [self._index(record, key) for key in self._values] for record in records
        }

    def place(self, record: CellRecord) -> list[int]:
        """Return the index of the cell's value on each axis."""
        return self._places[record.cell.key]

    def data(self) -> list[dict[str, Any]]:
        return [
            {"key": format_value(key, 100), "values": list(values)} for key, values in self._values.items()
        ]

    def first_shown(self) -> list[int]:
        """Return the two largest axes, preferring those with 2 to 50 values."""
        sizes = [len(values) for values in self._values.values()]
        return sorted(range(len(sizes)), key=lambda i: (sizes[i] < 2, sizes[i] > 50, -sizes[i]))[:2]

    def _index(self, record: CellRecord, key: str) -> int:
        axes, values = record.cell.axes, self._values[key]
        if (value := axes.get(key)) is None:
            value = _effective_value(record, key)
        if value is None and key not in axes:
            return _UNSET
        return values.setdefault(format_value(value, 80), len(values))


def _effective_value(record: CellRecord, key: str) -> Any:
    cell = record.cell
    if key == "suite" or key in cell.groups:
        return cell.value(key)
    value = lookup(cell.config_with(record.attempts[-1].workarounds if record.attempts else ()), key)
    # A whole section, such as `model` with no option chosen, is not a value of an axis.
    return None if isinstance(value, Mapping) else value
