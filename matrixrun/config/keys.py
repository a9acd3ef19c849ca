"""The table of every key of a cell and of a run, derived from the fields that declare them in `core`."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from matrixrun.cell.driver import BUILT_IN, driver_names
from matrixrun.config import value_types
from matrixrun.config.source_value import SourceValue
from matrixrun.config.value_types import TEXT, ValueType, choice, list_of, optional
from matrixrun.core.cause import KINDS
from matrixrun.core.close_match import closest
from matrixrun.core.config import CellConfig
from matrixrun.core.engine_spelling import standard_key
from matrixrun.core.errors import ConfigError, spelling_hint
from matrixrun.core.pytest_marks import MARKS, is_mark_key
from matrixrun.core.roles import COMPANION
from matrixrun.core.settings import Settings

CELL_GROUPS = ("model", "parallel", "engine", "workload", "server")
GROUPS = (*CELL_GROUPS, "cluster")
# What a role can change. The other keys concern the whole cell: its model, its workload and its verdict.
ROLE_ROOTS = (
    *("command", "function", "parallel", "engine", "server", "env", "vars", "environment", "resources"),
    *("start", "compile_cache", "timeout"),
)
# A role's name goes into the names of files and of environment variables.
_ROLE_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}")
HYDRA_HINT = "matrixrun is its own launcher; see reports.dir and cluster.address"


@dataclass(frozen=True)
class Key:
    """One config key."""

    name: str  # Ends in `.*` if the key holds entries of any name, and in `.**` if those may nest.
    type: ValueType
    default: Any
    help: str

    @property
    def stem(self) -> str:
        """The name without its wildcard."""
        return self.name.rstrip(".*")

    @property
    def is_open(self) -> bool:
        return self.name.endswith("*")

    @property
    def is_nested(self) -> bool:
        return self.name.endswith("**")


def _read_driver(node: SourceValue, key: str) -> str:
    name: str = TEXT.read(node, key)
    if name not in BUILT_IN and name not in driver_names():
        node.fail(f"there is no driver {name!r}", spelling_hint(name, driver_names()))
    return name


# The readers that the annotations in core/key_types.py name.
_READERS = {
    "count": value_types.COUNT,
    "count_or_zero": value_types.integer(0),
    # A plan holds an object for each GPU of each node.
    "node_count": value_types.integer(1, 4096),
    "gpus_per_node": value_types.integer(0, 128),
    "cores": value_types.number("a number of cores above 0", lambda value: value > 0),
    "fraction": value_types.number("a share from 0 to below 1, such as 0.1", lambda value: 0 <= value < 1),
    "duration": value_types.DURATION,
    "memory_size": value_types.SIZE,
    "file_size": value_types.size(min_plain_bytes=1024),
    "gpu_budget": value_types.size("auto"),
    "replicas": value_types.REPLICAS,
    "argument": value_types.ARGUMENT,
    "as_typed": value_types.AS_TYPED,
    # The driver may be left unset in a suite, though a resolved config always has one.
    "driver": optional(ValueType(_read_driver, {"type": "string", "examples": list(BUILT_IN)}, is_text=True)),
    "command": value_types.COMMAND,
    "function": value_types.FUNCTION,
    "retry_kind": choice(*(kind for kind in KINDS if kind != "regression"), "any"),
    "file": value_types.FILE,
    "baseline": optional(value_types.FILE),  # Its entries are read as the values of their axes.
    "coverage": value_types.COVERAGE,
    "shard": value_types.SHARD,
}


def _value_type(annotation: Any) -> ValueType:
    """Return how to read the values of a field with this annotation."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _READERS[arguments[1]]
    if origin is Literal:
        return choice(*arguments)
    if origin in (Union, UnionType):
        return optional(_value_type(arguments[0]))
    if origin is Sequence:
        return list_of(_value_type(arguments[0]))
    if origin is Mapping:  # The type is that of one entry. Null is allowed, and removes the entry.
        return optional(TEXT) if arguments[1] is str else _value_type(arguments[1])
    return {str: TEXT, bool: value_types.BOOLEAN}[annotation]


def declared_keys(defaults: Any, prefix: str = "") -> Iterator[Key]:
    """Yield a key for each field that has help text. `defaults` is a dataclass with nothing set."""
    for field in dataclasses.fields(defaults):
        name, default = prefix + field.name, getattr(defaults, field.name)
        if dataclasses.is_dataclass(default):
            yield from declared_keys(default, f"{name}.")
        elif "help" in field.metadata:
            if wildcard := field.metadata.get("wildcard"):
                name += f".{wildcard}"
            yield Key(name, _value_type(field.type), default, field.metadata["help"])


CELL_KEYS = tuple(declared_keys(CellConfig({})))
RUN_KEYS = tuple(declared_keys(Settings()))

# The planner needs these values, so each has only one spelling, which is on the right.
_RESERVED_KEYS = {
    "engine.tensor_parallel_size": "parallel.tp",
    "engine.pipeline_parallel_size": "parallel.pp",
    "engine.data_parallel_size": "parallel.dp",
    "engine.tp": "parallel.tp",
    "engine.pp": "parallel.pp",
    "engine.replicas": "parallel.replicas",
    "engine.model": "model",
    "ray_data.concurrency": "parallel.replicas",
    "env.CUDA_VISIBLE_DEVICES": "resources.gpus",
}

KEYS = {key.stem: key for key in (*CELL_KEYS, *RUN_KEYS)}
SECTIONS = frozenset(name.partition(".")[0] for name in KEYS if "." in name)
ROOTS = frozenset(name.partition(".")[0] for name in KEYS)
RUN_ROOTS = frozenset(key.name.partition(".")[0] for key in RUN_KEYS)


COMPANION_KEY = Key(
    COMPANION, value_types.BOOLEAN, False, "Whether the role only serves the others, and ends when they pass."
)


class RoleKey(NamedTuple):
    """A dotted name under `roles`."""

    role: str
    inner: str  # The key that the role sets, or "" for the role itself.


def split_role_key(name: str) -> RoleKey | None:
    if not name.startswith("roles."):
        return None
    role, _, inner = name.removeprefix("roles.").partition(".")
    return RoleKey(role, inner)


def _find_in_role(role: str, inner: str) -> Key | None:
    if not _ROLE_NAME.fullmatch(role):
        return None
    if not inner:
        return KEYS["roles"]
    key = COMPANION_KEY if inner == COMPANION else inner.partition(".")[0] in ROLE_ROOTS and find(inner)
    return dataclasses.replace(key, name=f"roles.{role}.{key.name}") if key else None


def _require_role_key(role: str, inner: str, where: str) -> None:
    if not _ROLE_NAME.fullmatch(role):
        hint = "use up to 40 lower-case letters, digits and underscores, starting with a letter"
        raise ConfigError(where, f"{role!r} cannot be the name of a role", hint)
    if inner not in ("", COMPANION):
        root = inner.partition(".")[0]
        if root in ROLE_ROOTS or root not in ROOTS:
            require(inner, where, (COMPANION,))
        else:
            hint = f"a role can set {', '.join(ROLE_ROOTS)} and {COMPANION}"
            raise ConfigError(where, f"{inner} is the same for all roles, so {role} cannot set it", hint)


def find(name: str) -> Key | None:
    """Return the key that a dotted name is, or is an entry of."""
    if role_key := split_role_key(name):
        return _find_in_role(*role_key)
    parts = name.split(".")
    for length in (1, 2):
        if key := KEYS.get(".".join(parts[:length])):
            return key if all(parts) and (key.is_open or len(parts) == length) else None
    return None


def require(name: str, where: str, extra_names: tuple[str, ...] = ()) -> Key:
    """Like `find`, but fail with a hint. `extra_names` are also valid here, and may be suggested."""
    if role_key := split_role_key(name):
        _require_role_key(*role_key, where)
    if replacement := _RESERVED_KEYS.get(standard_key(name).replace("-", "_")):
        problem = f"{name} is set by matrixrun, which needs it for planning"
        raise ConfigError(where, problem, f"set {replacement} instead")
    key = find(name)
    if key is None:
        problem = f"{name} is a section, not a single key" if name in SECTIONS else f"unknown key {name!r}"
        raise ConfigError(where, problem, _suggest(name, extra_names))
    return key


def _suggest(name: str, extra_names: tuple[str, ...]) -> str:
    """Return a hint for a name that is not a key."""
    root = name.partition(".")[0]
    if root == "hydra":
        return HYDRA_HINT
    if name == MARKS or is_mark_key(name):
        return f"{MARKS}.NAME is read from the tests, and can be used only in conditions and in ${{...}}"
    if name.startswith("parallel.replicas."):
        return "give both at once: parallel.replicas={min:1,max:2}"
    if (parent := KEYS.get(root)) and not parent.is_open:
        return f"{root} is one value and has no keys"
    if name in SECTIONS:
        return spelling_hint("", (known for known in KEYS if known.startswith(f"{name}.")))
    if replacement := _RESERVED_KEYS.get(standard_key(f"engine.{name.rpartition('.')[2]}")):
        return f"did you mean {replacement!r}?"
    same_ending = [known for known in KEYS if known.endswith(f".{name}")]
    tails = {key.stem: name.split(".")[key.stem.count(".") + 1 :] for key in CELL_KEYS if key.is_open}
    open_names = [".".join((stem, *tail)) for stem, tail in tails.items() if tail]
    if near := next(iter(same_ending), None) or closest(name, [*KEYS, *GROUPS, *open_names, *extra_names]):
        return f"did you mean {near!r}?"
    if root in SECTIONS:
        return _suggest(root, extra_names)
    return f"write vars.{name} for a value of your own, or engine.{name} for an argument of the engine"
