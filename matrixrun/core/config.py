"""The keys of a cell, as typed and read-only views of its config dict.

A field here is the only declaration of a key. Its validation, default, help, JSON Schema and row in
docs/suites.md all come from it. The dict remains the form that is stored and that drivers receive.

A view reads each value from the dict when it is used. Making one therefore copies nothing, which matters
in a run of 100,000 cells.
"""

# ruff: noqa: RUF009  (`_key` and `_section` return dataclass fields)

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from matrixrun.core.cell import assign
from matrixrun.core.engine_spelling import standard_arguments
from matrixrun.core.key_types import (
    Argument,
    AsTyped,
    Baseline,
    Command,
    Cores,
    Count,
    CountOrZero,
    DriverName,
    FileBytes,
    FunctionName,
    GpuBudget,
    MemoryBytes,
    NodeCount,
    Replicas,
    RetryKind,
    Seconds,
)
from matrixrun.core.settings import Device


@dataclass(frozen=True)
class Section:
    """A view of one mapping in a config. Subclasses add the keys, and inherit its init, repr and equality."""

    raw: Mapping[str, Any]  # The mapping itself, with any entries that are not keys.


class _Entry:
    """A descriptor that reads a field from `raw`. A config stored before the key existed gets the default."""

    def __init__(self, default: Any, convert: Callable[[Any], Any] | None) -> None:
        self.default = default
        self.convert = convert

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, section: Section | None, owner: type) -> Any:
        if section is None:
            return self
        value = section.raw.get(self.name, self.default)
        if self.convert is not None:
            value = self.convert(value)
        # As with `cached_property`, later reads skip this method. A GPU budget reads over 100 values.
        section.__dict__[self.name] = value
        return value


def _key(
    default: Any,
    help: str,
    wildcard: Literal["", "*", "**"] = "",
    convert: Callable[[Any], Any] | None = None,
) -> Any:
    """Declare a key. With the wildcard `*` it holds entries of any name, and with `**` they may nest."""
    return field(default=_Entry(default, convert), metadata={"help": help, "wildcard": wildcard})


def _section(section_type: type[Section]) -> Any:
    return field(default=_Entry({}, section_type))


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ModelConfig(Section):
    """The model, and the sizes from which its memory is estimated."""

    id: str | None = _key(None, "A Hugging Face id or a folder.")
    revision: str | None = _key(None, "A branch, tag or commit of the model.")
    heads: Count | None = _key(None, "Attention heads, which `parallel.tp` must divide.")
    kv_heads: Count | None = _key(None, "Key-value heads.")
    layers: Count | None = _key(None, "Hidden layers.")
    head_dim: Count | None = _key(None, "The size of one head.")
    weights: FileBytes | None = _key(None, "The size of the weights as stored.")
    dtype: str | None = _key(None, "The type of the weights as stored, such as `bfloat16`.")
    needs_gpu: bool = _key(False, "Whether the model is too large to run on a CPU.")


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ParallelConfig(Section):
    """How the model is split and copied."""

    tp: Count = _key(1, "Tensor parallel size.")
    pp: Count = _key(1, "Pipeline parallel size.")
    dp: Count = _key(1, "Data parallel size: the copies of the model inside one engine.")
    nodes: NodeCount = _key(1, "The nodes that the cell spans, with one part on each.")
    replicas: Replicas = _key(1, "Copies of the engine, or `{min, max}`, which reserves resources for `max`.")

    @property
    def world_size(self) -> int:
        """The number of ranks that one copy of the model is split over."""
        return self.tp * self.pp

    @property
    def max_replicas(self) -> int:
        return self.replicas if isinstance(self.replicas, int) else self.replicas["max"]


@dataclass(frozen=True, init=False, repr=False, eq=False)
class WorkloadConfig(Section):
    """What is sent to the model, and how its answers are checked."""

    task: str = _key("generate", "What is asked of the model.")
    rows: Count | None = _key(None, "How many rows are sent.")
    data: AsTyped = _key(None, "The rows, or where they come from.", wildcard="**")
    columns: Mapping[str, str] = _key(
        {}, "The column of the data that holds `prompt`, `expected` or another key of a row.", wildcard="*"
    )
    template: str | None = _key(None, "The prompt, in which `{name}` stands for a column of the data.")
    few_shot: Mapping[str, AsTyped] = _key(
        {}, "Solved examples before each prompt: how many `rows`, and from which `data`.", wildcard="**"
    )
    score: str | None = _key(
        None,
        "How answers are scored for the metric `accuracy`: `exact`, `contains`, `number`, `choice`,"
        " `tool_call` or `module:function`.",
    )
    sampling: Mapping[str, Argument] = _key({}, "Sampling parameters. Greedy by default.", wildcard="**")
    phases: Sequence[Argument] = _key([], "Phases that run in turn on one engine.")
    checks: Mapping[str, Argument] = _key({}, "Checks on the answers.", wildcard="**")
    load: Mapping[str, Argument] = _key(
        {}, "The `concurrency` or `rate` at which a server's latency is measured.", wildcard="**"
    )
    lm_eval: Mapping[str, Argument] = _key(
        {}, "The `tasks` and options of lm-evaluation-harness, run against the server.", wildcard="**"
    )

    @property
    def is_scored(self) -> bool:
        return bool(self.score or self.lm_eval)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ServerConfig(Section):
    """The server of the `openai` driver."""

    url: str | None = _key(None, "A server that is running, such as `http://127.0.0.1:8000/v1`.")
    command: Command | None = _key(None, "An argument list that starts a server on the port `{port}`.")
    ready: str | None = _key(None, "The path that answers 200 once the server is up. Unset: `/v1/models`.")
    ready_timeout: Seconds | None = _key(None, "The longest wait for that. Unset: only `timeout.*` ends it.")
    api_key: str | None = _key(None, "The key that is sent with each request. It is a secret.")


@dataclass(frozen=True, init=False, repr=False, eq=False)
class PytestConfig(Section):
    """Which tests the `pytest` driver collects and runs."""

    tests: Sequence[str] = _key(
        [], "Folders, files or node ids for pytest to collect. Unset: what plain `pytest` would."
    )
    args: Sequence[str] = _key([], "Further arguments of pytest, such as `[-m, gpu]`.")
    per: Literal["test", "file"] = _key("test", "Whether a cell is one `test` or one `file`.")
    test: str | None = _key(
        None, "The test or file that the cell runs. Unset: an axis of all that are collected."
    )


@dataclass(frozen=True, init=False, repr=False, eq=False)
class EnvironmentConfig(Section):
    """The Python environment that the cell runs in."""

    python: str | None = _key(None, "The interpreter. Unset: matrixrun's own.")
    packages: Mapping[str, str] = _key({}, "Versions of packages to build an environment from.", wildcard="*")
    overlay: Mapping[str, str] = _key(
        {}, "Versions of packages to install over that environment, which keeps its others.", wildcard="*"
    )
    paths: Sequence[str] | None = _key(
        None, "Folders that are importable on the nodes. Unset: the working folder."
    )
    preload: Sequence[str] = _key([], "Modules that a warm start imports in advance.")

    @property
    def import_folders(self) -> Sequence[str]:
        return ["."] if self.paths is None else self.paths


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ResourcesConfig(Section):
    """What the cell reserves: its GPUs in all, and the rest on each of its nodes."""

    gpus: CountOrZero | None = _key(None, "GPUs. Unset: tp × pp × dp × replicas for a model, else 0.")
    gpu_memory: GpuBudget | None = _key(None, "Memory per GPU, or `auto`. With it, cells share a GPU.")
    gpu_type: str | None = _key(None, "The type of GPU, such as `H100` or `MI300X`. Unset: any.")
    cpus: Cores | None = _key(None, "Host cores. Fractions are allowed.")
    memory: MemoryBytes | None = _key(None, "Host memory.")


@dataclass(frozen=True, init=False, repr=False, eq=False)
class TimeoutConfig(Section):
    """The time limits of one attempt."""

    total: Seconds | None = _key(1800, "The longest that an attempt may take. 0 turns it off.")
    silence: Seconds | None = _key(600, "The longest time without output or progress. 0 turns it off.")
    grace: Seconds | None = _key(15, "How long the other ranks may go on after one has died. 0 turns it off.")


@dataclass(frozen=True, init=False, repr=False, eq=False)
class RetryConfig(Section):
    """When a failed attempt is retried."""

    attempts: Count = _key(3, "The maximum number of attempts, including the first.")
    kinds: Sequence[RetryKind] | None = _key(
        None, "The kinds of cause to retry, or `[any]`. Unset: those that a retry can fix."
    )
    backoff: Seconds = _key(1.0, "The wait before the first retry.")


@dataclass(frozen=True, init=False, repr=False, eq=False)
class CellConfig(Section):
    """A view of a whole config, made with `CellConfig(cell.config)`."""

    driver: DriverName = _key(
        None,
        "How the cell is run. Unset: `command`, `python` or `pytest` if `command`, `function` or "
        "`pytest.tests` is set, else `vllm`.",
    )
    model: ModelConfig = _section(ModelConfig)
    parallel: ParallelConfig = _section(ParallelConfig)
    engine: Mapping[str, Argument] = _key(
        {}, "Keyword arguments of the engine.", wildcard="**", convert=standard_arguments
    )
    ray_data: Mapping[str, Argument] = _key({}, "Arguments of Ray Data's processor.", wildcard="**")
    server: ServerConfig = _section(ServerConfig)
    vars: Mapping[str, AsTyped] = _key({}, "Your own values.", wildcard="**")
    env: Mapping[str, str] = _key({}, "Environment variables.", wildcard="*")
    workload: WorkloadConfig = _section(WorkloadConfig)
    compare: Mapping[str, AsTyped] = _key(
        {}, "Axes that must not change the answer, each with its baseline value.", wildcard="*"
    )
    gates: Mapping[str, AsTyped] = _key(
        {},
        "Limits on each metric: `min`, `max`, and against the baseline `max_drop` and `max_rise`.",
        wildcard="**",
    )
    baseline: Baseline = _key(
        None,
        "A run's folder, a file that `accept` wrote, or the axes of a sibling. Unset: `baselines/SUITE.json`,"
        " if it exists.",
        wildcard="*",
    )
    command: Command | None = _key(None, "An argument list, run without a shell from the working folder.")
    function: FunctionName | None = _key(None, "`module:name`, called with the cell's config.")
    roles: Mapping[str, AsTyped] = _key(
        {},
        "For each role, the keys that differ in its parts, and whether it is a `companion`.",
        wildcard="**",
    )
    pytest: PytestConfig = _section(PytestConfig)
    environment: EnvironmentConfig = _section(EnvironmentConfig)
    start: Literal["warm", "cold"] = _key(
        "warm", "`warm` forks with the imports done; `cold` starts a new interpreter."
    )
    compile_cache: Literal["seeded", "private", "shared"] = _key(
        "seeded",
        "`seeded` starts an attempt with what passing attempts have compiled, and `private` with an empty"
        " cache. `shared` is `seeded`, but a failure also deletes what the attempt started with.",
    )
    share_engine: bool = _key(
        False, "Whether cells that differ only in their workload and gates may use one engine in turn."
    )
    resources: ResourcesConfig = _section(ResourcesConfig)
    estimate: Seconds | None = _key(None, "The expected duration, used until the history has one.")
    timeout: TimeoutConfig = _section(TimeoutConfig)
    retry: RetryConfig = _section(RetryConfig)

    @property
    def device(self) -> Device:
        """The run's device. It is a key of the run, and is copied into every config."""
        device: Device = self.raw["device"]
        return device

    def with_value(self, key: str, value: Any) -> "CellConfig":
        """Return a copy with one dotted key set. Unchanged parts are shared with the original."""
        return CellConfig(assign(self.raw, key, value))
