"""Reads `metrics.json`, in which a cell of any driver adds metrics of its own."""

import json
import math
import sys
from collections.abc import Container, Mapping
from pathlib import Path

from matrixrun.core.files import open_regular_file

FILE = "metrics.json"
_MAX_BYTES = 2**20
# The planner reads these from history, and a short attempt may end before the node has sampled them.
_RESERVED = ("peak_memory", "peak_gpu_memory")


def read_metrics(out: Path, measured: Container[str]) -> dict[str, float]:
    """Return the file's metrics, or none if there is no file. Raise ValueError if it cannot be used."""
    try:
        with open_regular_file(out / FILE) as file:
            content = file.read(_MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise ValueError(f"{FILE} cannot be read: {error.strerror}") from None
    if len(content) > _MAX_BYTES:
        raise ValueError(f"{FILE} is larger than 1 MiB")
    try:
        metrics = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{FILE} is not JSON: {error}") from None
    if not isinstance(metrics, dict):
        raise ValueError(f'{FILE} must hold one flat object of numbers, such as {{"loss": 0.5}}')
    for name, value in metrics.items():
        if not (type(value) is float or (type(value) is int and abs(value) < sys.float_info.max)):
            raise ValueError(f"{FILE} must hold only numbers, and {name!r} is {json.dumps(value):.80}")
        if name in measured or name in _RESERVED:
            raise ValueError(f"{FILE} has {name!r}, which matrixrun measures itself; give it another name")
    return metrics


def describe_conflicts(by_part: Mapping[str, Mapping[str, float]]) -> dict[str, str]:
    """Return a sentence for each metric to which the files of two parts give different values."""
    first: dict[str, tuple[str, float]] = {}
    conflicts: dict[str, str] = {}
    for part, metrics in by_part.items():
        for name, value in metrics.items():
            first_part, first_value = first.setdefault(name, (part, value))
            if value != first_value and not (math.isnan(value) and math.isnan(first_value)):
                conflicts.setdefault(name, f"{name} is {first_value} in {first_part}, and {value} in {part}")
    return conflicts
