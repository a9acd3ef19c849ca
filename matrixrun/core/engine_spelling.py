"""Reads `engine.*` as `vllm serve` reads its flags, so that all spellings of an argument mean the same.

A config keeps an argument as it was written, because cell ids and history keys depend on that. Whatever
acts on an argument reads its standard form, which is the keyword argument of `vllm.LLM`.
"""

import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from matrixrun.core.nested import value_at

PREFIX = "engine."

# vLLM's short flags, and the abbreviation that its log recommends.
_ALIASES = {
    "O": "optimization_level",
    "ac": "attention_config",
    "asc": "api_server_count",
    "cc": "compilation_config",
    "dc": "diffusion_config",
    "dcp": "decode_context_parallel_size",
    "dp": "data_parallel_size",
    "ep": "enable_expert_parallel",
    "kv_cache_memory": "kv_cache_memory_bytes",
    "pcp": "prefill_context_parallel_size",
    "q": "quantization",
    "sc": "speculative_config",
}
# These patterns tell an argument's type from its name, since the runner may have no vLLM to ask.
_NUMBER_NAME = re.compile(r"(max|num)_\w+|\w+_(size|bytes|gb|mb|tokens|threshold|utilization|level)|seed")
_MAPPING_NAME = re.compile(r"\w+_(config|kwargs|overrides)|limit_mm_per_prompt|default_mm_loras")
_TEXT_NAME = re.compile(r"(\w+_)?(model|revision|name|id|path|dir)")
_LIST_NAMES = frozenset(
    """allowed_media_domains collect_detailed_traces cpu_offload_params cudagraph_capture_sizes device_ids
    kv_cache_dtype_skip_layers logits_processors lora_modules lora_target_modules numa_bind_cpus
    numa_bind_nodes offload_params sleep_preserve_parameter_names""".split()  # noqa: SIM905
)
# A lower-case suffix is a power of 1000, and an upper-case one a power of 1024, which takes no fraction.
_SUFFIXED = r"\d{1,20}(?:(?:\.\d{1,20})?[kmgt]|[KMGT])"
_BARE_SUFFIXED = re.compile(rf'"(?:[^"\\]|\\.)*"|(?<![\w.])({_SUFFIXED})\b')


@functools.lru_cache(maxsize=4096)
def standard_name(name: str) -> str:
    """Return the name that all spellings of an argument share: `x_y` for `x-y`, `--x-y` and `no-x-y`."""
    name = _with_underscores(name).removeprefix("no_")
    return _ALIASES.get(name, name)


@functools.lru_cache(maxsize=4096)
def standard_key(key: str) -> str:
    """Like `standard_name`, for any dotted key. As in vLLM, names inside an argument keep dashes."""
    if not key.startswith(PREFIX):
        return key
    name, dot, inner = key.removeprefix(PREFIX).partition(".")
    return PREFIX + standard_name(name) + dot + inner


def standard_arguments(engine: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's `engine` as keyword arguments."""
    # Most entries need nothing, and planning reads those of every cell several times.
    return dict(
        [
            entry if type(entry[1]) not in (str, dict) and _is_plain(entry[0]) else standard_entry(*entry)
            for entry in engine.items()
        ]
    )


def standard_entry(name: str, value: Any) -> tuple[str, Any]:
    """Return one entry of `engine` as a keyword argument. Text that cannot be read is left as it is."""
    # Only a switch has these forms. `no_repeat_ngram_size` and SGLang's `ep` keep their names.
    if (_is_negated(name) or _with_underscores(name) == "ep") and not isinstance(value, bool | None):
        return _with_underscores(name), value
    if _is_negated(name):
        value = None if value is None else not value
    name = standard_name(name)
    value = _standard_value(name, value)
    return name, [value] if name in _LIST_NAMES and not isinstance(value, list | None) else value


def find_spelling(engine: Mapping[str, Any], name: str) -> str | None:
    """Return the name under which `engine` holds an argument."""
    if name in engine:
        return name
    wanted = standard_name(name)
    return next((written for written in engine if standard_name(written) == wanted), None)


def prepare_assignment(
    engine: Mapping[str, Any], path: Sequence[str]
) -> tuple[Mapping[str, Any], Sequence[str]]:
    """Return the `engine` and the path within it to assign to, so that an argument is held only once."""
    name, *inner = path
    if (written := find_spelling(engine, name)) is None:
        return engine, path
    if not inner:
        return {other: value for other, value in engine.items() if other != written or other == name}, path
    # JSON text becomes a mapping, so that assigning one of its keys keeps the others.
    if isinstance(engine[written], str) and (mapping := parse_json(engine[written])):
        engine = {**engine, written: mapping}
    return engine, (written, *inner)


def written_path(config: Mapping[str, Any], path: Sequence[str]) -> Sequence[str]:
    """Return a path into a config, with an engine argument spelt as that config spells it."""
    if path[0] != "engine" or len(path) == 1 or not isinstance(engine := config.get("engine"), Mapping):
        return path
    return ("engine", find_spelling(engine, path[1]) or path[1], *path[2:])


def spelt_as_in(keys: Iterable[str], key: str) -> str:
    """Return the one of `keys` that can stand for this key with the same value, or else the key itself."""
    if not key.startswith(PREFIX):
        return key
    meaning = _meaning(key)
    return next((other for other in keys if _meaning(other) == meaning), key)


def _meaning(key: str) -> tuple[str, bool]:
    return standard_key(key), _is_negated(key.removeprefix(PREFIX))


def argument_value(engine: Mapping[str, Any], key: str, resolve: Callable[[Any], Any] | None = None) -> Any:
    """Return the standard value of a dotted key in any spelling. `resolve` is applied to what was written."""
    name, *inner = key.removeprefix(PREFIX).split(".")
    if (written := find_spelling(engine, name)) is None:
        return None
    _, value = standard_entry(written, resolve(engine[written]) if resolve else engine[written])
    value = value_at(value, inner)
    return not value if _is_negated(name) and isinstance(value, bool) else value


def condition_value(key: str, expected: Any) -> Any:
    """Return a value from a condition on a dotted key, in the form that `argument_value` returns."""
    name, *inner = key.removeprefix(PREFIX).split(".")
    if inner:
        return _expand_numbers(inner[-1], expected)
    return _standard_value(standard_name(name), expected)


def expected_form(name: str, text: str) -> str | None:
    """Describe the right form, if a keyword argument is text only because it could not be read."""
    if _MAPPING_NAME.fullmatch(name) and text.lstrip().startswith("{"):
        return 'a mapping, or JSON with its names in double quotes, such as {"method": "ngram"}'
    if _NUMBER_NAME.fullmatch(name) and re.match(r"\s*\d", text):
        return "a number. A lower-case k, m or g counts in thousands (25.6k), and K, M or G in 1024s (32K)"
    return None


def parse_json(text: str) -> dict[str, Any] | None:
    """Parse a JSON object, in which a number may have a suffix. Return None for any other text."""
    if not text.lstrip().startswith("{"):
        return None
    plain = _BARE_SUFFIXED.sub(lambda match: str(_parse_suffixed(match[1])) if match[1] else match[0], text)
    try:
        parsed: dict[str, Any] = json.loads(plain)
    except (ValueError, RecursionError):
        return None
    return parsed


def _with_underscores(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


@functools.lru_cache(maxsize=4096)
def _is_negated(name: str) -> bool:
    return _with_underscores(name).startswith("no_")


@functools.lru_cache(maxsize=4096)
def _is_plain(name: str) -> bool:
    return name == standard_name(name) and name not in _LIST_NAMES


def _standard_value(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return _expand_numbers(name, value) if isinstance(value, dict) else value
    if value == "None":
        return None
    if (mapping := parse_json(value)) is not None:
        return mapping
    if not _NUMBER_NAME.fullmatch(name):
        return value
    text = value.strip()
    if name == "max_model_len" and text.lower() == "auto":
        return -1
    if re.fullmatch(r"-?\d{1,40}(\.\d+)?", text):
        return float(text) if "." in text else int(text)
    return _parse_suffixed(text) if re.fullmatch(_SUFFIXED, text) else value


def _expand_numbers(name: str, value: Any) -> Any:
    """Read the suffixed numbers inside an argument, as vLLM does for `--kv-transfer-config.size 80g`."""
    if isinstance(value, dict):
        return {inner: _expand_numbers(inner, item) for inner, item in value.items()}
    if isinstance(value, str) and re.fullmatch(_SUFFIXED, value) and not _TEXT_NAME.fullmatch(name):
        return _parse_suffixed(value)
    return value


def _parse_suffixed(text: str) -> int:
    number, suffix = text[:-1], text[-1]
    power = "kmgt".index(suffix.lower()) + 1
    return int(float(number) * 1000**power) if suffix.islower() else int(int(number) * 1024**power)
