"""Parses `workload.checks`: which checks exist, which are enabled, and with what argument."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from matrixrun.cell.mistakes import WorkloadError, texts_of, whole
from matrixrun.cell.workload.rows import POOLING, TASKS
from matrixrun.core.quantity import parse_duration, parse_size

_T = TypeVar("_T")
_Parser = Callable[[str, Any], _T]  # Takes a config key and its value. Raises WorkloadError.
_GENERATING_TASKS = tuple(task for task in TASKS if task not in POOLING)
_TEXT_TASKS = (*_GENERATING_TASKS, "classify")
_FINISH_REASONS = ("stop", "length")
_ON_BY_DEFAULT = dict.fromkeys(("count", "non_empty", "expected", "structure", "finite", "adapters"), True)


def parse_checks(workload: Mapping[str, Any]) -> dict[str, Any]:
    """Return each enabled check's argument by name, in the order in which the checks run."""
    configured, task = workload["checks"], workload["task"]
    for name in configured:
        if name not in _CHECKS:
            raise WorkloadError(f"workload.checks.{name}", f"there is no check named {name!r}", name, _CHECKS)
    settings = {}
    for name, (parse, tasks) in _CHECKS.items():
        key = f"workload.checks.{name}"
        setting = configured.get(name, _ON_BY_DEFAULT.get(name) if task in tasks else None)
        if setting is None or setting is False:
            continue
        if task not in tasks:
            raise WorkloadError(key, f"it is for the task {' or '.join(tasks)}, not {task}")
        settings[name] = parse(key, setting)
    return settings


def parse_structured_outputs(sampling: Mapping[str, Any]) -> dict[str, Any]:
    """Parse `structured_outputs` into the constraints that the `structure` check enforces."""
    key, structure = "workload.sampling.structured_outputs", sampling.get("structured_outputs") or {}
    if not isinstance(structure, Mapping):
        raise WorkloadError(key, f"it must be a mapping, such as {{choice: [a, b]}}, not {structure!r}")
    parsers: dict[str, _Parser[Any]] = {
        "json": _parse_schema,
        "json_object": lambda key, _: _parse_schema(key, {"type": "object"}),
        "regex": _parse_regex,
        "choice": _parse_choices,
    }
    return {name: parse(key, structure[name]) for name, parse in parsers.items() if structure.get(name)}


def _parse_flag(key: str, setting: Any) -> bool:
    if setting is not True:
        raise WorkloadError(key, f"it must be true or false, not {setting!r}")
    return True


def _parse_texts(key: str, setting: Any) -> tuple[str, ...]:
    if texts := texts_of(key, "it", setting):
        return texts
    raise WorkloadError(key, "the list is empty, so this check could never fail")


def _parse_choices(key: str, setting: Any) -> tuple[str, ...]:
    if not (isinstance(setting, list) and all(isinstance(choice, str) for choice in setting)):
        raise WorkloadError(key, f"choice must be a list of texts, in quotes if necessary, not {setting!r}")
    return tuple(setting)


def _parse_regex(key: str, setting: Any) -> re.Pattern[str]:
    if not (isinstance(setting, str) and setting):
        raise WorkloadError(
            key, f"a regular expression must be text, in quotes if necessary, not {setting!r}"
        )
    try:
        return re.compile(setting)
    except (re.error, OverflowError, RecursionError) as error:
        raise WorkloadError(key, f"{setting!r} is not a regular expression: {error}") from None


def _parse_schema(key: str, setting: Any) -> Any:
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    try:
        schema = json.loads(setting) if isinstance(setting, str) else {} if setting is True else setting
        if not isinstance(schema, dict):
            raise ValueError(f"expected a mapping, found {schema!r}")
        validator_class = validators.validator_for(schema, Draft202012Validator)
        validator_class.check_schema(schema)
    except (ValueError, SchemaError) as error:
        raise WorkloadError(key, f"this is not a JSON Schema: {getattr(error, 'message', error)}") from None
    # With an empty registry, a `$ref` to a URL is not fetched.
    return validator_class(schema, registry=Registry())


def _parse_finish_reasons(key: str, setting: Any) -> tuple[str, ...]:
    for reason in (reasons := _parse_texts(key, setting)):
        if reason not in _FINISH_REASONS:
            raise WorkloadError(key, f"there is no finish reason {reason!r}", reason, _FINISH_REASONS)
    return reasons


def _parse_function(key: str, setting: Any) -> str:
    if not (isinstance(setting, str) and re.fullmatch(r"[\w.]+:[\w.]+", setting)):
        raise WorkloadError(key, f"it must be written module:name, not {setting!r}")
    return setting


def _integer_parser(minimum: int, default: int | None = None) -> _Parser[int]:
    return lambda key, setting: whole(key, "it", default if setting is True and default else setting, minimum)


def _fraction_parser(default: float) -> _Parser[float]:
    def parse_setting(key: str, setting: Any) -> float:
        if setting is True:
            return default
        if not (isinstance(setting, int | float) and 0 < setting <= 1):
            raise WorkloadError(key, f"it must be a number above 0 and up to 1, not {setting!r}")
        return float(setting)

    return parse_setting


def _quantity_parser(
    description: str, parse: Callable[[str], float | None], above: int = 0
) -> _Parser[float]:
    def parse_setting(key: str, setting: Any) -> float:
        amount = parse(setting) if isinstance(setting, str) else setting
        if amount is None or type(amount) not in (int, float) or not above < amount < math.inf:
            raise WorkloadError(key, f"it must be {description}, not {setting!r}")
        return amount

    return parse_setting


MIN_COSINE = 0.999
_parse_memory = _quantity_parser("a size such as 20GiB", parse_size, above=1024)
# Each check's parser, and the tasks that it applies to.
_CHECKS: dict[str, tuple[_Parser[Any], tuple[str, ...]]] = {
    "count": (_parse_flag, TASKS),
    "finite": (_parse_flag, POOLING),
    "dimensions": (_integer_parser(1), POOLING),
    "non_empty": (_parse_flag, _GENERATING_TASKS),
    "structure": (_parse_flag, _GENERATING_TASKS),
    "expected": (_parse_flag, _TEXT_TASKS),
    "contains": (_parse_texts, _TEXT_TASKS),
    "regex": (_parse_regex, _TEXT_TASKS),
    "json_schema": (_parse_schema, _GENERATING_TASKS),
    "finish_reason": (_parse_finish_reasons, _GENERATING_TASKS),
    "no_repetition": (_integer_parser(2, default=4), _GENERATING_TASKS),
    "adapters": (_fraction_parser(0.5), TASKS),
    "function": (_parse_function, TASKS),
    "min_tokens_per_second": (_quantity_parser("a number above 0", lambda text: None), TASKS),
    "max_load_seconds": (_quantity_parser("a duration such as 90s", parse_duration), TASKS),
    "max_peak_memory": (_parse_memory, TASKS),
    "max_peak_gpu_memory": (_parse_memory, TASKS),
    "exact": (_parse_flag, TASKS),
    "top_n": (_integer_parser(1), _GENERATING_TASKS),
    "cosine": (_fraction_parser(MIN_COSINE), POOLING),
}
