"""Parses `gates`: the limits on a cell's metrics."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from matrixrun.core.config import CellConfig
from matrixrun.core.errors import ConfigError, spelling_hint
from matrixrun.core.quantity import parse_duration, parse_size
from matrixrun.core.units import format_size

ACCURACY = "accuracy"
LIMITS = ("min", "max", "max_drop", "max_rise")
REQUEST_TIME_PATTERN = r"(ttft|tpot|itl|latency)_(mean|p\d+)"
_SHARES = (ACCURACY, "error_rate")
_IN_SECONDS = re.compile(rf"{REQUEST_TIME_PATTERN}|.*_seconds")
_IN_BYTES = re.compile(r".*(memory|bytes)")
_NOT_IN_SECONDS = re.compile(r".*(_per_second|_rate|_ms)|accuracy")
_TIME_WORDS = frozenset(
    {"ttft", "tpot", "itl", "latency", "duration", "time", "second", "seconds", "ms"}
    | {"throughput", "goodput", "speed"}
)


@dataclass(frozen=True)
class Limit:
    """One bound of a gate."""

    name: str  # One of LIMITS.
    amount: float  # In the metric's unit, or a share of the baseline's value.
    is_share: bool = False

    @property
    def needs_baseline(self) -> bool:
        return self.name in ("max_drop", "max_rise")

    @property
    def sign(self) -> int:
        """1 if the limit is on how high the metric may be, and -1 if it is on how low."""
        return 1 if self.name in ("max", "max_rise") else -1

    def bound(self, baseline: float) -> float:
        """Return the worst value that the limit allows."""
        margin = self.amount * abs(baseline) if self.is_share else self.amount
        return baseline + self.sign * margin if self.needs_baseline else self.amount

    def is_passed_by(self, value: float, baseline: float = 0.0) -> bool:
        """Whether the value lies beyond the limit. A value that only rounding puts there does not."""
        bound = self.bound(baseline)
        return self.sign * (value - bound) > 0 and not math.isclose(value, bound, rel_tol=1e-12)

    def describe(self, metric: str) -> str:
        amount = f"{self.amount * 100:g}%" if self.is_share else format_metric(metric, self.amount)
        return f"{self.name} {amount}"


@dataclass(frozen=True)
class Gate:
    """The limits on one metric. A gate with no limit only requires that the metric is measured."""

    metric: str
    limits: tuple[Limit, ...] = ()
    is_timing: bool = False  # Whether the metric is a time or a speed, and so varies from run to run.

    @property
    def fixed(self) -> list[Limit]:
        return [limit for limit in self.limits if not limit.needs_baseline]

    @property
    def relative(self) -> list[Limit]:
        return [limit for limit in self.limits if limit.needs_baseline]

    @property
    def has_paired_test(self) -> bool:
        """Whether a drop is judged by the rows that changed. A `max_drop` takes the place of that test."""
        return self.metric == ACCURACY and all(limit.name != "max_drop" for limit in self.limits)


def parse_gates(config: CellConfig) -> list[Gate]:
    """Return the cell's gates. Raise ConfigError, with the key at fault as its place."""
    return list(_parse_entries(config.gates, ""))


def is_timed(config: CellConfig) -> bool:
    """Whether the cell has a gate on a time or a speed."""
    return bool(config.gates) and any(gate.is_timing for gate in parse_gates(config))


def is_timing(metric: str) -> bool:
    return not _TIME_WORDS.isdisjoint(re.split(r"[^a-z]+", metric.lower()))


def metric_unit(metric: str) -> Literal["s", "B", ""]:
    """Return the unit that the metric's name gives, if any."""
    return "s" if _IN_SECONDS.fullmatch(metric) else "B" if _IN_BYTES.fullmatch(metric) else ""


def format_metric(metric: str, value: float) -> str:
    unit = metric_unit(metric)
    if unit == "B" and math.isfinite(value) and abs(value) >= 2**20:
        return format_size(value)
    number = f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.5g}"
    return f"{number} s" if unit == "s" else number


def _parse_entries(entries: Mapping[str, Any], prefix: str) -> Iterator[Gate]:
    for name, entry in entries.items():
        metric = prefix + name
        if entry is None:
            continue
        if not isinstance(entry, Mapping):
            hint = f"write gates.{metric}: {{min: {entry}}}, or one of {', '.join(LIMITS[1:])}"
            if name in LIMITS:
                hint = f"write gates.METRIC.{name}"
            raise _error(metric, f"it must be a mapping of limits, not {entry!r}", hint)
        # A metric's name may have dots, such as `eval.loss`, at which its key is split.
        inner = {
            key: value for key, value in entry.items() if isinstance(value, Mapping) if key not in LIMITS
        }
        yield from _parse_entries(inner, f"{metric}.")
        if len(inner) < len(entry) or not entry:
            yield _parse_gate(metric, {key: value for key, value in entry.items() if key not in inner})


def _parse_gate(metric: str, entry: Mapping[str, Any]) -> Gate:
    for name in entry:
        if name not in LIMITS:
            raise _error(f"{metric}.{name}", f"there is no limit named {name!r}", spelling_hint(name, LIMITS))
    written = {name: entry[name] for name in LIMITS if entry.get(name) is not None}
    limits = {name: _parse_limit(metric, name, value) for name, value in written.items()}
    if "min" in limits and "max" in limits and limits["min"].amount > limits["max"].amount:
        raise _error(f"{metric}.min", "it is above the max, so no value could pass")
    has_duration = any(parse_duration(str(value)) is not None for value in written.values())
    return Gate(metric, tuple(limits.values()), is_timing(metric) or has_duration)


def _parse_limit(metric: str, name: str, written: Any) -> Limit:
    key, text = f"{metric}.{name}", str(written).strip()
    is_percent = text.endswith("%")
    amount = _parse_number(text.removesuffix("%")) if is_percent else _parse_amount(metric, text)
    if amount is None:
        raise _error(key, f"it must be a number in the metric's unit, or a percentage, not {written!r}")
    limit = Limit(name, amount / 100 if is_percent else amount, is_percent and name not in ("min", "max"))
    if limit.needs_baseline and amount < 0:
        raise _error(key, f"it must not be negative, and is {text}")
    if is_percent and not limit.is_share and (is_timing(metric) or _IN_BYTES.fullmatch(metric)):
        hint = "a percentage of the baseline's value goes under max_drop or max_rise"
        raise _error(key, f"{metric} is not a share, so it cannot be {text}", hint)
    if metric in _SHARES and not limit.is_share and not 0 <= limit.amount <= 1:
        raise _error(key, f"{metric} goes from 0 to 1, so it cannot be {text}", "write 0.8 for 80%")
    return limit


def _parse_amount(metric: str, text: str) -> float | None:
    if (number := _parse_number(text)) is not None:
        return number
    if _IN_BYTES.fullmatch(metric):
        return parse_size(text)
    if _NOT_IN_SECONDS.fullmatch(metric):
        return None
    seconds = parse_duration(text)
    return parse_size(text) if seconds is None and text.endswith("B") and not is_timing(metric) else seconds


def _parse_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _error(key: str, problem: str, hint: str | None = None) -> ConfigError:
    return ConfigError(f"gates.{key}", problem, hint)
