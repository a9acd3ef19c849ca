"""Parses `workload.checks`: which checks exist, which are enabled, and with what argument."""

# ruff: noqa: RUF009  (`_check` returns a dataclass field)

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, TypeVar

from matrixrun.cell.mistakes import WorkloadError, texts_of, whole
from matrixrun.cell.workload.rows import POOLING, TASKS
from matrixrun.core.config import WorkloadConfig
from matrixrun.core.quantity import parse_duration, parse_size

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

_T = TypeVar("_T")
_Parser = Callable[[str, Any], _T]  # Takes a config key and its value. Raises WorkloadError.
_GENERATING_TASKS = tuple(task for task in TASKS if task not in POOLING)
_TEXT_TASKS = (*_GENERATING_TASKS, "classify")
_FINISH_REASONS = ("stop", "length", "tool_calls")
# With a scorer, an answer that these checks would fail is one wrong answer, so they are off by default.
_REPLACED_BY_SCORE = ("non_empty", "expected", "tool_calls")
MIN_COSINE = 0.999
COMPARISON_CHECKS = ("exact", "top_n", "cosine", "prompt_logprobs")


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


def _parse_schema(key: str, setting: Any) -> "Validator":
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    try:
        if setting is True:
            setting = {}
        schema = json.loads(setting) if isinstance(setting, str) else setting
        if not isinstance(schema, dict):
            raise ValueError(f"expected a mapping, found {schema!r}")
        validator_class = validators.validator_for(schema, Draft202012Validator)
        validator_class.check_schema(schema)
    except (ValueError, SchemaError) as error:
        raise WorkloadError(key, f"this is not a JSON Schema: {getattr(error, 'message', error)}") from None
    # With an empty registry, a `$ref` to a URL is not fetched.
    validator: Validator = validator_class(schema, registry=Registry())
    return validator


def _parse_finish_reasons(key: str, setting: Any) -> tuple[str, ...]:
    for reason in (reasons := _parse_texts(key, setting)):
        if reason not in _FINISH_REASONS:
            raise WorkloadError(key, f"there is no finish reason {reason!r}", reason, _FINISH_REASONS)
    return reasons


def _parse_function(key: str, setting: Any) -> str:
    if not (isinstance(setting, str) and re.fullmatch(r"[\w.]+:[\w.]+", setting)):
        raise WorkloadError(key, f"it must be written module:name, not {setting!r}")
    return setting


def _integer_parser(minimum: int) -> _Parser[int]:
    return lambda key, setting: whole(key, "it", setting, minimum)


def _parse_fraction(key: str, setting: Any) -> float:
    if not (isinstance(setting, int | float) and 0 < setting <= 1):
        raise WorkloadError(key, f"it must be a number above 0 and up to 1, not {setting!r}")
    return float(setting)


def _quantity_parser(
    description: str, parse: Callable[[str], float | None] = lambda text: None, above: int = 0
) -> _Parser[float]:
    def parse_setting(key: str, setting: Any) -> float:
        amount = parse(setting) if isinstance(setting, str) else setting
        if amount is None or type(amount) not in (int, float) or not above < amount < math.inf:
            raise WorkloadError(key, f"it must be {description}, not {setting!r}")
        return amount

    return parse_setting


_parse_memory = _quantity_parser("a size such as 20GiB", parse_size, above=1024)
_parse_difference = _quantity_parser("true, or a difference above 0")


def _check(
    parse: _Parser[Any], tasks: tuple[str, ...] = TASKS, *, on_by_default: bool = False, if_true: Any = True
) -> Any:
    """Declare a check: its argument's parser, the tasks that it applies to, and what `true` stands for."""
    metadata = {"parse": parse, "tasks": tasks, "on_by_default": on_by_default, "if_true": if_true}
    return field(default=None, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Checks:
    """The argument of each check, or None if it is off. The checks run in the order of these fields."""

    count: bool | None = _check(_parse_flag, on_by_default=True)
    finite: bool | None = _check(_parse_flag, POOLING, on_by_default=True)
    dimensions: int | None = _check(_integer_parser(1), POOLING)
    non_empty: bool | None = _check(_parse_flag, _GENERATING_TASKS, on_by_default=True)
    structure: bool | None = _check(_parse_flag, _GENERATING_TASKS, on_by_default=True)
    tool_calls: bool | None = _check(_parse_flag, ("chat",), on_by_default=True)
    expected: bool | None = _check(_parse_flag, _TEXT_TASKS, on_by_default=True)
    contains: tuple[str, ...] | None = _check(_parse_texts, _TEXT_TASKS)
    regex: re.Pattern[str] | None = _check(_parse_regex, _TEXT_TASKS)
    json_schema: "Validator | None" = _check(_parse_schema, _GENERATING_TASKS)
    finish_reason: tuple[str, ...] | None = _check(_parse_finish_reasons, _GENERATING_TASKS)
    no_repetition: int | None = _check(_integer_parser(2), _GENERATING_TASKS, if_true=4)
    adapters: float | None = _check(_parse_fraction, on_by_default=True, if_true=0.5)
    function: str | None = _check(_parse_function)
    min_tokens_per_second: float | None = _check(_quantity_parser("a number above 0"))
    max_load_seconds: float | None = _check(_quantity_parser("a duration such as 90s", parse_duration))
    max_peak_memory: float | None = _check(_parse_memory)
    max_peak_gpu_memory: float | None = _check(_parse_memory)
    # These last checks set how the answers are compared with those of a baseline cell.
    exact: bool | None = _check(_parse_flag)
    top_n: int | None = _check(_integer_parser(1), _GENERATING_TASKS)
    cosine: float | None = _check(_parse_fraction, POOLING, if_true=MIN_COSINE)
    prompt_logprobs: float | None = _check(_parse_difference, _GENERATING_TASKS, if_true=0.2)

    def enabled(self) -> dict[str, Any]:
        """Return the argument of each check that is on, by the check's name."""
        return {name: argument for name, argument in vars(self).items() if argument is not None}


@dataclass(frozen=True)
class Structure:
    """The parts of a request's `structured_outputs` that the check `structure` enforces."""

    schema: "Validator | None"
    regex: re.Pattern[str] | None
    choices: tuple[str, ...] | None

    def __bool__(self) -> bool:
        return bool(self.schema or self.regex or self.choices)


def parse_checks(workload: WorkloadConfig) -> Checks:
    declared = {check.name: check.metadata for check in fields(Checks)}
    for name in workload.checks:
        if name not in declared:
            raise WorkloadError(
                f"workload.checks.{name}", f"there is no check named {name!r}", name, declared
            )
    arguments = {}
    for name, check in declared.items():
        key, applies = f"workload.checks.{name}", workload.task in check["tasks"]
        is_on = applies and check["on_by_default"] and name not in _unsuited_checks(workload)
        setting = workload.checks.get(name, is_on)
        if setting is None or setting is False:
            continue
        if not applies:
            raise WorkloadError(key, f"it is for the task {' or '.join(check['tasks'])}, not {workload.task}")
        arguments[name] = check["parse"](key, check["if_true"] if setting is True else setting)
    return Checks(**arguments)


def _unsuited_checks(workload: WorkloadConfig) -> tuple[str, ...]:
    """Return the checks that are on by default, but that a healthy model would fail on this workload."""
    if workload.score:
        return _REPLACED_BY_SCORE
    # A model may continue random tokens with white space, and a load sends enough rows for that to happen.
    is_random = isinstance(workload.data, Mapping) and workload.data.get("generator") == "tokens"
    return ("non_empty",) if is_random and workload.load else ()


def parse_structure(structured_outputs: Any) -> Structure:
    key, structure = "workload.sampling.structured_outputs", structured_outputs or {}
    if not isinstance(structure, Mapping):
        raise WorkloadError(key, f"it must be a mapping, such as {{choice: [a, b]}}, not {structure!r}")
    schema = structure.get("json") or ({"type": "object"} if structure.get("json_object") else None)
    regex, choices = structure.get("regex"), structure.get("choice")
    return Structure(
        schema=_parse_schema(key, schema) if schema else None,
        regex=_parse_regex(key, regex) if regex else None,
        choices=_parse_choices(key, choices) if choices else None,
    )
