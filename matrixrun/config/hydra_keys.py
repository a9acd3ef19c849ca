"""Reads the keys under `hydra`. Three of them act, and a few ask for what matrixrun does anyway."""

from collections.abc import Callable, Iterable

from matrixrun.config.keys import HYDRA_HINT
from matrixrun.config.layer import Assignment, is_hydra_key
from matrixrun.config.overrides import Override, parse_override
from matrixrun.config.plugins import SEARCHPATH
from matrixrun.config.value_types import TEXT, choice
from matrixrun.core.errors import did_you_mean

_MODE, _PARAMS = "hydra.mode", "hydra.sweeper.params."
# matrixrun sets up no logging for a cell, writes no `.hydra` folder, and stays in the working folder.
_WITHOUT_EFFECT = ("hydra.job_logging", "hydra.hydra_logging", "hydra.output_subdir", "hydra.verbose")
_HARMLESS_VALUES = {
    "hydra.job.chdir": (False,),
    "hydra.run.dir": (".", "./"),
    "hydra.sweeper.params": (None,),
}
_GROUPS_WITHOUT_EFFECT = ("job_logging", "hydra_logging", "help", "hydra_help", "output")


def check_choice(group: str, option: object) -> str | None:
    """Return why an option of one of Hydra's own groups, such as `hydra/launcher`, cannot be followed."""
    is_harmless = group.removeprefix("hydra/") in _GROUPS_WITHOUT_EFFECT or option in (None, "basic")
    return None if is_harmless else f"{group} cannot be changed: {HYDRA_HINT}"


def require_supported(assignments: Iterable[Assignment]) -> None:
    for assignment in assignments:
        key, node = assignment.key, assignment.node
        if key.startswith("hydra/"):
            if problem := check_choice(key, assignment.value):
                node.fail(problem)
        elif is_hydra_key(key) and not (
            key in (SEARCHPATH, _MODE)
            or key.startswith((_PARAMS, *_WITHOUT_EFFECT))
            or assignment.value in _HARMLESS_VALUES.get(key, ())
        ):
            hint = did_you_mean(key, [SEARCHPATH, _MODE, _PARAMS + key.rpartition(".")[2]])
            node.fail(f"{key} has no meaning here", hint or HYDRA_HINT)


def acts(key: str) -> bool:
    """Return whether a key of the run changes anything. Some of Hydra's are only accepted."""
    return not is_hydra_key(key) or key.startswith((SEARCHPATH, _MODE, _PARAMS))


def asks_for_multirun(assignments: Iterable[Assignment]) -> bool:
    modes = [item.node for item in assignments if item.key == _MODE and item.value is not None]
    return bool(modes) and choice("RUN", "MULTIRUN").read(modes[-1], _MODE) == "MULTIRUN"


def sweeper_params(assignments: Iterable[Assignment]) -> dict[str, Assignment]:
    """Return the entries of `hydra.sweeper.params` that are in force, by the key that they override."""
    found = {item.key.removeprefix(_PARAMS): item for item in assignments if item.key.startswith(_PARAMS)}
    return {key: item for key, item in found.items() if item.value is not None or key.startswith("~")}


def as_override(key: str, entry: Assignment, list_options: Callable[[str], Iterable[str]]) -> Override:
    """Return the override that an entry of `hydra.sweeper.params` stands for."""
    node = entry.node
    if isinstance(node.value, list):
        return Override(key.lstrip("+"), (node,), False, node.where, adds=key.startswith("+"))
    argument = key if node.value is None else f"{key}={TEXT.read(node, entry.key)}"
    return parse_override(argument, list_options, node.where)
