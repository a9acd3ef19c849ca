"""Reads `workload.checks`: which checks there are, which are on, and with what argument."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from matrixrun.cell.mistakes import WorkloadError, texts_of, whole
from matrixrun.cell.rows import POOLING, TASKS
from matrixrun.core.quantity import parse_duration, parse_size

_GENERATING = tuple(task for task in TASKS if task not in POOLING)
_WITH_TEXT = (*_GENERATING, "classify")
_FINISH_REASONS = ("stop", "length")
_DEFAULTS = dict.fromkeys(("count", "non_empty", "expected", "structure", "finite", "adapters"), True)


def settings_of(workload: Mapping[str, Any]) -> dict[str, Any]:
    """The argument of each check that is on, in the order in which they are made."""
    stated, task = workload["checks"], workload["task"]
    for name in stated:
        if name not in _CHECKS:
            raise WorkloadError(f"workload.checks.{name}", f"there is no check named {name!r}", name, _CHECKS)
    settings = {}
    for name, (read, tasks) in _CHECKS.items():
        key = f"workload.checks.{name}"
        setting = stated.get(name, _DEFAULTS.get(name) if task in tasks else None)
        if setting is None or setting is False:
            continue
        if task not in tasks:
            raise WorkloadError(key, f"it is for the task {' or '.join(tasks)}, not {task}")
        settings[name] = read(key, setting)
    return settings


def structure_of(sampling: Mapping[str, Any]) -> dict[str, Any]:
    """What `structured_outputs` promises, as the settings of the checks that hold an answer to it."""
    key, structure = "workload.sampling.structured_outputs", sampling.get("structured_outputs") or {}
    if not isinstance(structure, Mapping):
        raise WorkloadError(key, f"it must be a mapping, such as {{choice: [a, b]}}, not {structure!r}")
    readers: dict[str, Callable[[str, Any], Any]] = {
        "json": _schema,
        "json_object": lambda key, _: _schema(key, {"type": "object"}),
        "regex": _regex,
        "choice": _choices,
    }
    return {name: read(key, structure[name]) for name, read in readers.items() if structure.get(name)}


def _switch(key: str, setting: Any) -> bool:
    if setting is not True:
        raise WorkloadError(key, f"it must be true or false, not {setting!r}")
    return True


def _texts(key: str, setting: Any) -> tuple[str, ...]:
    if texts := texts_of(key, "it", setting):
        return texts
    raise WorkloadError(key, "it names no text, so it could never fail")


def _choices(key: str, setting: Any) -> tuple[str, ...]:
    if not (isinstance(setting, list) and all(isinstance(each, str) for each in setting)):
        raise WorkloadError(key, f"choice must be a list of texts, in quotes if need be, not {setting!r}")
    return tuple(setting)


def _regex(key: str, setting: Any) -> re.Pattern[str]:
    if not (isinstance(setting, str) and setting):
        raise WorkloadError(key, f"a regular expression must be text, in quotes if need be, not {setting!r}")
    try:
        return re.compile(setting)
    except (re.error, OverflowError, RecursionError) as error:
        raise WorkloadError(key, f"{setting!r} is not a regular expression: {error}") from None


def _schema(key: str, setting: Any) -> Any:
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    try:
        schema = json.loads(setting) if isinstance(setting, str) else {} if setting is True else setting
        if not isinstance(schema, dict):
            raise ValueError(f"expected a mapping, found {schema!r}")
        kind = validators.validator_for(schema, Draft202012Validator)
        kind.check_schema(schema)
    except (ValueError, SchemaError) as error:
        raise WorkloadError(key, f"this is not a JSON Schema: {getattr(error, 'message', error)}") from None
    # With an empty registry, a `$ref` to a URL is not fetched.
    return kind(schema, registry=Registry())


def _reasons(key: str, setting: Any) -> tuple[str, ...]:
    for reason in (reasons := _texts(key, setting)):
        if reason not in _FINISH_REASONS:
            raise WorkloadError(key, f"there is no finish reason {reason!r}", reason, _FINISH_REASONS)
    return reasons


def _function(key: str, setting: Any) -> str:
    if not (isinstance(setting, str) and re.fullmatch(r"[\w.]+:[\w.]+", setting)):
        raise WorkloadError(key, f"it must be written module:name, not {setting!r}")
    return setting


def _count(least: int, default: int | None = None) -> Callable[[str, Any], int]:
    return lambda key, setting: whole(key, "it", default if setting is True and default else setting, least)


def _share(default: float) -> Callable[[str, Any], float]:
    def read(key: str, setting: Any) -> float:
        if setting is True:
            return default
        if not (isinstance(setting, int | float) and 0 < setting <= 1):
            raise WorkloadError(key, f"it must be a number above 0 and up to 1, not {setting!r}")
        return float(setting)

    return read


def _amount(what: str, parse: Callable[[str], float | None], above: int = 0) -> Callable[[str, Any], float]:
    def read(key: str, setting: Any) -> float:
        amount = parse(setting) if isinstance(setting, str) else setting
        if amount is None or type(amount) not in (int, float) or not above < amount < math.inf:
            raise WorkloadError(key, f"it must be {what}, not {setting!r}")
        return amount

    return read


LEAST_COSINE = 0.999
_SIZE = _amount("a size such as 20GiB", parse_size, above=1024)
_CHECKS: dict[str, tuple[Callable[[str, Any], Any], tuple[str, ...]]] = {
    "count": (_switch, TASKS),
    "finite": (_switch, POOLING),
    "dimensions": (_count(1), POOLING),
    "non_empty": (_switch, _GENERATING),
    "structure": (_switch, _GENERATING),
    "expected": (_switch, _WITH_TEXT),
    "contains": (_texts, _WITH_TEXT),
    "regex": (_regex, _WITH_TEXT),
    "json_schema": (_schema, _GENERATING),
    "finish_reason": (_reasons, _GENERATING),
    "no_repetition": (_count(2, default=4), _GENERATING),
    "adapters": (_share(0.5), TASKS),
    "function": (_function, TASKS),
    "min_tokens_per_second": (_amount("a number above 0", lambda text: None), TASKS),
    "max_load_seconds": (_amount("a duration such as 90s", parse_duration), TASKS),
    "max_peak_memory": (_SIZE, TASKS),
    "max_peak_gpu_memory": (_SIZE, TASKS),
    "exact": (_switch, TASKS),
    "top_n": (_count(1), _GENERATING),
    "cosine": (_share(LEAST_COSINE), POOLING),
}
