"""Every key of a cell and of a run, in one table."""

# ruff: noqa: E501  (one row of the table a line)

import difflib
import functools
from dataclasses import dataclass
from typing import Any

from matrixrun.cause.cause import KINDS
from matrixrun.config.node import Node
from matrixrun.config.values import (
    ARGUMENT,
    AS_TYPED,
    BOOLEAN,
    COMMAND,
    COUNT,
    COVERAGE,
    DURATION,
    FILE,
    REPLICAS,
    SHARD,
    SIZE,
    TEXT,
    ValueType,
    choice,
    integer,
    list_of,
    number,
    optional,
    pattern,
    size,
)
from matrixrun.core.errors import ConfigError, nearest
from matrixrun.core.settings import Settings

CELL_GROUPS = ("model", "parallel", "engine", "workload")
GROUPS = (*CELL_GROUPS, "cluster")

# What each driver cannot do without. Those of other packages check their own needs.
DRIVERS: dict[str, str | None] = {
    "vllm": "model.id",
    "ray_data": "model.id",
    "vllm_serve": "model.id",
    "transformers": "model.id",
    "python": "function",
    "pytest": None,
    "command": "command",
}


@dataclass(frozen=True)
class Key:
    """A name that ends in `.*` is an open mapping of names, and in `.**` one whose values nest."""

    name: str
    type: ValueType
    default: Any
    help: str

    @property
    def stem(self) -> str:
        return self.name.rstrip(".*")

    @property
    def is_open(self) -> bool:
        return self.name.endswith("*")

    @property
    def is_nested(self) -> bool:
        return self.name.endswith("**")


@functools.cache
def _installed_drivers() -> frozenset[str]:
    from importlib.metadata import entry_points

    return frozenset(entry_points(group="matrixrun.drivers").names)


def _driver(node: Node, key: str) -> str:
    name: str = TEXT.read(node, key)
    if name not in DRIVERS and name not in _installed_drivers():
        node.fail(f"there is no driver {name!r}", nearest(name, {*DRIVERS, *_installed_drivers()}))
    return name


_DRIVER = ValueType(_driver, {"type": "string", "examples": list(DRIVERS)}, is_text=True)
_FUNCTION = pattern("module:name", r"[\w./-]+:[\w.]+")
_CORES = number("a number of cores above 0", lambda value: value > 0)
_SHARE = number("a share from 0 to below 1, such as 0.1", lambda value: 0 <= value < 1)
_RUN = Settings()

# fmt: off
CELL_KEYS = (
    Key("driver", optional(_DRIVER), None, "How the cell is run. Unset: `command`, `python` or `pytest` if `command`, `function` or `pytest.tests` is set, else `vllm`."),
    Key("model.id", optional(TEXT), None, "A Hugging Face id or a folder."),
    Key("model.revision", optional(TEXT), None, "A branch, tag or commit of the model."),
    Key("model.heads", optional(COUNT), None, "Attention heads, which `parallel.tp` must divide."),
    Key("model.kv_heads", optional(COUNT), None, "Key-value heads."),
    Key("model.layers", optional(COUNT), None, "Hidden layers."),
    Key("model.head_dim", optional(COUNT), None, "The size of one head."),
    Key("model.weights", optional(size(min_plain_bytes=1024)), None, "The size of the weights as stored."),
    Key("model.dtype", optional(TEXT), None, "The type of the weights as stored, such as `bfloat16`."),
    Key("model.needs_gpu", BOOLEAN, False, "Whether the model is too large to be worth a CPU."),
    Key("parallel.tp", COUNT, 1, "Tensor parallel size."),
    Key("parallel.pp", COUNT, 1, "Pipeline parallel size."),
    Key("parallel.replicas", REPLICAS, 1, "Copies of the engine, or `{min, max}`, which reserves the most."),
    Key("engine.**", ARGUMENT, {}, "Keyword arguments of the engine."),
    Key("ray_data.**", ARGUMENT, {}, "Arguments of Ray Data's processor."),
    Key("vars.**", AS_TYPED, {}, "Your own values."),
    Key("env.*", optional(TEXT), {}, "Environment variables."),
    Key("workload.task", TEXT, "generate", "What is asked of the model."),
    Key("workload.rows", optional(COUNT), None, "How list_of rows are sent."),
    Key("workload.data.**", AS_TYPED, None, "The rows, or where they come from."),
    Key("workload.sampling.**", ARGUMENT, {}, "Sampling parameters. Greedy by default."),
    Key("workload.phases", list_of(ARGUMENT), [], "Phases that run in turn on one engine."),
    Key("workload.checks.**", ARGUMENT, {}, "Checks on the answers."),
    Key("compare.*", AS_TYPED, {}, "Axes that must not change the answer, each with its baseline value."),
    Key("command", optional(COMMAND), None, "An argument list, run without a shell from the working folder."),
    Key("function", optional(_FUNCTION), None, "`module:name`, called with the cell's config."),
    Key("pytest.tests", list_of(TEXT), [], "Folders, files or node ids for pytest to collect. Unset: what plain `pytest` would."),
    Key("pytest.args", list_of(TEXT), [], "Further arguments of pytest, such as `[-m, gpu]`."),
    Key("pytest.per", choice("test", "file"), "test", "Whether a cell is one `test` or one `file`."),
    Key("pytest.test", optional(TEXT), None, "The test or file that the cell runs. Unset: an axis of all that are collected."),
    Key("environment.python", optional(TEXT), None, "The interpreter. Unset: matrixrun's own."),
    Key("environment.packages.*", optional(TEXT), {}, "Versions of packages to build an environment from."),
    Key("environment.paths", optional(list_of(TEXT)), None, "Folders that are importable on the nodes. Unset: the working folder."),
    Key("environment.preload", list_of(TEXT), [], "Modules that a warm start imports ahead."),
    Key("start", choice("warm", "cold"), "warm", "`warm` forks with the imports done; `cold` starts a new interpreter."),
    Key("compile_cache", choice("seeded", "private", "shared"), "seeded", "`seeded` starts an attempt with what passing attempts have compiled, and `private` with an empty cache. `shared` is `seeded`, but a failure also deletes what the attempt started with."),
    Key("resources.gpus", optional(integer(0)), None, "GPUs. Unset: tp × pp × replicas for a model driver, else 0."),
    Key("resources.gpu_memory", optional(size("auto")), None, "Memory per GPU, or `auto`. With it, cells share a GPU."),
    Key("resources.cpus", optional(_CORES), None, "Host cores. Fractions are allowed."),
    Key("resources.memory", optional(SIZE), None, "Host memory."),
    Key("estimate", optional(DURATION), None, "The expected duration, until history knows better."),
    Key("timeout.total", optional(DURATION), 1800, "The longest that an attempt may take. 0 turns it off."),
    Key("timeout.silence", optional(DURATION), 600, "The longest time without output or progress. 0 turns it off."),
    Key("timeout.grace", optional(DURATION), 15, "How long the rest may wait after a rank died. 0 turns it off."),
    Key("retry.attempts", COUNT, 3, "The most attempts, the first included."),
    Key("retry.kinds", optional(list_of(choice(*KINDS, "any"))), None, "The kinds of cause worth another attempt, or `[any]`. Unset: those that a retry can mend."),
    Key("retry.backoff", DURATION, 1.0, "The wait before the first retry."),
)

RUN_KEYS = (
    Key("device", optional(choice("cuda", "cpu")), _RUN.device, "`cuda` or `cpu`. Unset: detected."),
    Key("cluster.address", optional(TEXT), _RUN.cluster.address, "A Ray cluster. Unset: a private embedded Ray."),
    Key("cluster.nodes", optional(COUNT), _RUN.cluster.nodes, "Nodes. Unset: detected, like the next four."),
    Key("cluster.gpus", optional(integer(0)), _RUN.cluster.gpus, "GPUs per node."),
    Key("cluster.gpu_memory", optional(SIZE), _RUN.cluster.gpu_memory, "Memory per GPU."),
    Key("cluster.cpus", optional(_CORES), _RUN.cluster.cpus, "Cores per node."),
    Key("cluster.memory", optional(SIZE), _RUN.cluster.memory, "Host memory per node."),
    Key("cluster.headroom", _SHARE, _RUN.cluster.headroom, "The share of a shared GPU that is kept free."),
    Key("cluster.max_per_gpu", COUNT, _RUN.cluster.max_per_gpu, "The most cells on one GPU."),
    Key("cluster.lease_timeout", DURATION, _RUN.cluster.lease_timeout, "How long to wait for GPUs that others hold."),
    Key("reports.dir", optional(TEXT), _RUN.reports.dir, "The run's folder, new or empty. Unset: a new one under `reports/`."),
    Key("reports.log_cap", size(min_plain_bytes=1024), _RUN.reports.log_cap, "The most that is kept of one attempt's log."),
    Key("unfit", choice("skip", "fail"), _RUN.unfit, "`skip` or `fail` a cell that cannot run on this hardware."),
    Key("leaks", choice("report", "fail"), _RUN.leaks, "`report` what a cell leaves behind, or `fail` the cell."),
    Key("compile_cache_size", size(min_plain_bytes=1024), _RUN.compile_cache_size, "The most that the compile cache may take on a node. The least recently used entries are deleted first."),
    Key("max_failures", optional(COUNT), _RUN.max_failures, "Stop after this list_of red cells."),
    Key("budget", optional(DURATION), _RUN.budget, "A time limit for the run."),
    Key("repeat", COUNT, _RUN.repeat, "Run each cell this list_of times."),
    Key("history", optional(FILE), _RUN.history, "The file in which runs remember durations, memory and verdicts. `null` turns it off."),
    Key("coverage", optional(COVERAGE), _RUN.coverage, "`pairwise`, or a strength such as 3: run only enough cells to cover each such combination of values. Unset or `full`: all."),
    Key("shard", optional(SHARD), _RUN.shard, "`2/4` runs the second of four parts of the cells."),
)
# fmt: on

# The planner must see these, so they have one spelling.
_ELSEWHERE = {
    "engine.tensor_parallel_size": "parallel.tp",
    "engine.pipeline_parallel_size": "parallel.pp",
    "engine.data_parallel_size": "parallel.replicas",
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


def find(name: str) -> Key | None:
    """The row of the table that a dotted key falls under."""
    parts = name.split(".")
    for length in (1, 2):
        if key := KEYS.get(".".join(parts[:length])):
            return key if all(parts) and (key.is_open or len(parts) == length) else None
    return None


def require(name: str, where: str, also: tuple[str, ...] = ()) -> Key:
    """`also` are further names that would be right in this place, for the hint."""
    if other := _ELSEWHERE.get(name.replace("-", "_")):
        raise ConfigError(where, f"{name} is set by matrixrun, which plans with it", f"set {other} instead")
    key = find(name)
    if key is None and name in SECTIONS:
        raise ConfigError(where, f"{name} holds several keys, and is no value itself", _suggest(name, also))
    if key is None:
        raise ConfigError(where, f"unknown key {name!r}", _suggest(name, also))
    return key


def _suggest(name: str, also: tuple[str, ...]) -> str:
    head, _, rest = name.partition(".")
    if head == "hydra":
        return "matrixrun is its own launcher; see reports.dir and cluster.address"
    if name.startswith("parallel.replicas."):
        return "give both at once: parallel.replicas={min:1,max:2}"
    if (parent := KEYS.get(head)) and not parent.is_open:
        return f"{head} is one value and has no keys"
    if name in SECTIONS:
        return nearest("", (known for known in KEYS if known.startswith(f"{name}.")))
    if other := _ELSEWHERE.get(f"engine.{name.rpartition('.')[2]}"):
        return f"did you mean {other!r}?"
    endings = [known for known in KEYS if known.endswith(f".{name}")]
    tails = {key.stem: name.split(".")[key.stem.count(".") + 1 :] for key in CELL_KEYS if key.is_open}
    opened = [".".join((stem, *tail)) for stem, tail in tails.items() if tail]
    # Whole names are compared only among likely ones: a long tail that is shared would decide otherwise.
    stems = difflib.get_close_matches(head, ROOTS, n=1)
    likely = [known for known in (*KEYS, *opened) if known.partition(".")[0] in stems and rest]
    near = endings or difflib.get_close_matches(name, likely or [*KEYS, *GROUPS, *also], n=1)
    if near:
        return f"did you mean {near[0]!r}?"
    if head in SECTIONS:
        return _suggest(head, also)
    return f"write vars.{name} for a value of your own, or engine.{name} for an argument of the engine"
