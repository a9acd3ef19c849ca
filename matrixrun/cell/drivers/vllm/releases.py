"""Translates settings for older releases of vLLM, back to 0.8.5.

Suites and drivers use the names of the newest release. Each constant is the first release with a feature.
"""

import functools
import importlib.util
import itertools
import math
import os
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matrixrun.core.config import CellConfig

Release = tuple[int, ...]

NEGATED_FLAGS: Release = (0, 9)
RUNNER: Release = (0, 10, 1)
SKIP_MM_PROFILING: Release = (0, 10, 1)
KV_CACHE_BYTES: Release = (0, 10, 2)
RETURN_TOKEN_IDS: Release = (0, 10, 2)
STRUCTURED_OUTPUTS: Release = (0, 11)
NOBIND: Release = (0, 11, 1)
KV_CACHE_BYTES_ON_CPU: Release = (0, 20)

# vLLM calls itself 0.1.devN when it is built from a checkout without tags, however new the code is.
_UNTAGGED: Release = (0, 2)
_BIND_VARIABLE = "VLLM_CPU_OMP_THREADS_BIND"
_CACHE_VARIABLE = "VLLM_CPU_KVCACHE_SPACE"
# Flags of `vllm serve` that have no `--no-` form: in any release, and also before NEGATED_FLAGS.
_NEVER_NEGATED = ("disable_log_stats", "aggregate_engine_logging")
_NEGATED_LATER = (
    "disable_cascade_attn",
    "disable_sliding_window",
    "enable_sleep_mode",
    "enforce_eager",
    "skip_tokenizer_init",
    "trust_remote_code",
)
# Optional arguments that hold an engine to its GPU budget, and what happens without them.
_BUDGET_ARGUMENTS = {
    "skip_mm_profiling": (SKIP_MM_PROFILING, "it may exceed its budget while it profiles its encoder"),
    "kv_cache_memory_bytes": (KV_CACHE_BYTES, "it counts the memory of other cells on its GPU as its own"),
}


@functools.cache
def installed_release() -> Release | None:
    """Return the release that `import vllm` would load, or None if it has no number.

    vLLM is not imported, because a cold `vllm_serve` cell leaves that to the server's process.
    """
    spec = importlib.util.find_spec("vllm")
    if not spec or not spec.origin or not (path := Path(spec.origin).with_name("_version.py")).exists():
        return None
    parts = runpy.run_path(str(path))["__version_tuple__"]
    release = tuple(itertools.takewhile(lambda part: isinstance(part, int), parts))
    return release if release >= _UNTAGGED else None


def lacks(feature: Release) -> bool:
    """Return whether the installed vLLM is older than a feature. One without a number counts as newest."""
    release = installed_release()
    return release is not None and release < feature


def adapt_engine(arguments: Mapping[str, Any], config: CellConfig) -> dict[str, Any]:
    """Return engine arguments for the installed release, and set the variables that replace any of them.

    An argument that the cell states and that has no equivalent is kept, so that vLLM refuses it.
    """
    arguments = dict(arguments)
    if lacks(RUNNER) and arguments.get("runner") in ("pooling", "generate"):
        task = config.workload.task if arguments.pop("runner") == "pooling" else "generate"
        arguments.setdefault("task", task)
    for name, (feature, consequence) in _BUDGET_ARGUMENTS.items():
        if name in arguments and name not in config.engine and lacks(feature):
            print(f"This vLLM has no {name}, so {consequence}.")
            del arguments[name]
    if config.device == "cpu":
        _adapt_cpu(arguments, config)
    return arguments


def _adapt_cpu(arguments: dict[str, Any], config: CellConfig) -> None:
    # From 0.10.2 to 0.19 a CPU engine accepts the argument and ignores it.
    if lacks(KV_CACHE_BYTES_ON_CPU) and (size := arguments.pop("kv_cache_memory_bytes", None)):
        space = os.environ.setdefault(_CACHE_VARIABLE, str(math.ceil(size / 2**30)))
        print(f"This vLLM takes no kv_cache_memory_bytes on a CPU, so it gets {_CACHE_VARIABLE}={space}.")
    if lacks(NOBIND) and os.environ.get(_BIND_VARIABLE) == "nobind":
        os.environ[_BIND_VARIABLE] = binding = "|".join(["all"] * config.parallel.world_size)
        print(f"This vLLM has no `nobind`, so it gets {_BIND_VARIABLE}={binding}.")


def can_negate(name: str) -> bool:
    """Return whether `vllm serve` takes `--no-NAME`. A flag without that form is off by default."""
    return name not in _NEVER_NEGATED and not (name in _NEGATED_LATER and lacks(NEGATED_FLAGS))


def guided_fields(structure: Mapping[str, Any]) -> dict[str, Any]:
    """Return the request fields that stood for `structured_outputs` before vLLM had it."""
    fields = {f"guided_{name}": value for name, value in structure.items() if name != "json_object"}
    if structure.get("json_object"):
        fields["response_format"] = {"type": "json_object"}
    return fields
