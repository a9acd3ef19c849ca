"""Finds an `engine.*` argument that vLLM would not take, without starting it."""

from collections.abc import Sequence
from dataclasses import dataclass

from matrixrun.cell.drivers.vllm.installed_arguments import InstalledVllm, find_vllm
from matrixrun.cell.drivers.vllm.tool_calls import SERVER_ARGUMENTS
from matrixrun.core.cause import Cause
from matrixrun.core.close_match import closest
from matrixrun.core.config import CellConfig
from matrixrun.core.engine_spelling import expected_form

# This is no trait, because a user's subclass would inherit it, and may read arguments of its own.
CHECKED_DRIVERS = ("vllm", "vllm_serve", "ray_data")
# `releases.adapt_engine` translates these for a vLLM that lacks them.
_TRANSLATED = frozenset({"runner", "kv_cache_memory_bytes"})
_MIN_SIMILARITY = 0.85


@dataclass(frozen=True)
class ArgumentMistake:
    key: str
    problem: str
    hint: str

    def cause(self) -> Cause:
        return Cause(type="UnknownArgument", message=f"{self.problem}; {self.hint}", kind="config")


def find_unreadable(config: CellConfig) -> ArgumentMistake | None:
    """Return the first argument whose text is neither the number nor the JSON that it should be."""
    if config.driver not in (*CHECKED_DRIVERS, "transformers"):
        return None
    for name, value in config.engine.items():
        if isinstance(value, str) and (form := expected_form(name, value)):
            return ArgumentMistake(f"engine.{name}", f"engine.{name} cannot be {value!r}", f"write {form}")
    return None


def argument_names(config: CellConfig) -> tuple[str, ...]:
    """Return the names that are checked: those of the arguments, and of the keys directly inside them."""
    if config.driver not in CHECKED_DRIVERS:
        return ()
    names = []
    parses_tool_calls = config.driver == "vllm" and config.workload.task == "chat"
    for name, value in config.engine.items():
        if parses_tool_calls and name in SERVER_ARGUMENTS:
            continue
        # The server is given no flag for these values.
        if not (config.driver == "vllm_serve" and value in (None, [])):
            names += [name, *(f"{name}.{inner}" for inner in (value if isinstance(value, dict) else ()))]
    return tuple(names)


def find_unknown(driver: str, names: Sequence[str], import_path: Sequence[str]) -> ArgumentMistake | None:
    """Return the first of `argument_names` that the vLLM in these folders would refuse or drop."""
    vllm = find_vllm(tuple(import_path)) if names else None
    if vllm is None or not (known := _known_names(vllm, driver)):
        return None
    for name in names:
        argument, _, inner = name.partition(".")
        unknown = _check_inner(vllm, argument, inner) if inner else _check(vllm, driver, argument, known)
        if unknown:
            return unknown
    return None


def _known_names(vllm: InstalledVllm, driver: str) -> frozenset[str]:
    if driver == "vllm_serve":
        return vllm.flags
    # Ray Data takes `task_type` out of the arguments.
    return vllm.keywords if driver == "vllm" else vllm.async_keywords and vllm.async_keywords | {"task_type"}


def _check(vllm: InstalledVllm, driver: str, name: str, known: frozenset[str]) -> ArgumentMistake | None:
    if name in known or name in _TRANSLATED:
        return None
    # argparse accepts the start of a flag, if only one flag starts so.
    if driver == "vllm_serve" and sum(flag.startswith(name) for flag in known) == 1:
        return None
    for other in CHECKED_DRIVERS:
        if name in _known_names(vllm, other):
            return _unknown(name, f"the driver {other} takes it, but {driver} does not")
    if near := closest(name, known):
        return _unknown(name, f"did you mean 'engine.{near}'?")
    if vllm.has_platform_plugin:
        return None
    return _unknown(name, f"`vllm serve --help=all` lists those of the vLLM in {vllm.package}")


def _check_inner(vllm: InstalledVllm, argument: str, name: str) -> ArgumentMistake | None:
    """Refuse only a typo. `vllm.LLM` drops an unknown key here, so a suite may mix releases' keys."""
    known = vllm.inner_names(argument) if argument.endswith("_config") else frozenset()
    if name not in known and (near := closest(name, known, min_similarity=_MIN_SIMILARITY)):
        return _unknown(f"{argument}.{name}", f"did you mean 'engine.{argument}.{near}'?")
    return None


def _unknown(name: str, hint: str) -> ArgumentMistake:
    return ArgumentMistake(f"engine.{name}", f"the installed vLLM has no argument engine.{name}", hint)
