"""Finds the cells that can use one engine under `share_engine`, and plans one load for each group."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from matrixrun.cell.driver import BUILT_IN, driver_of, loads_model
from matrixrun.cell.model_driver import ModelDriver
from matrixrun.cell.workload.rows import with_cwd
from matrixrun.core.cell import Cell, digest
from matrixrun.core.config import CellConfig
from matrixrun.core.machine import Node
from matrixrun.core.plural import plural
from matrixrun.results.rule_status import RuleStatus, active_rules
from matrixrun.runner.estimates import Estimator
from matrixrun.scheduler.demand import estimate_load_seconds, needs_whole_gpus, why_no_room
from matrixrun.scheduler.job import Job
from matrixrun.scheduler.turns import combined_demand

# These keys say what is sent to an engine, and how the attempt is timed, retried and judged.
_NOT_OF_THE_ENGINE = ("workload", "gates", "baseline", "compare", "timeout", "retry", "estimate")
# A cell without a history is expected to take at least this part of its estimate on an engine that is loaded.
_MIN_WORKLOAD_SHARE = 0.1


def engine_id(config: CellConfig, cwd: Path) -> str:
    """Return a digest that is equal for the cells that can use one engine."""
    return digest([_engine_keys(config), _engine_settings(config, cwd)])


class EngineGroups:
    """Collects the cells of a plan that set `share_engine`, in the order of the matrix."""

    def __init__(self, cwd: Path, nodes: Sequence[Node], estimator: Estimator, repeat: int) -> None:
        self._cwd, self._nodes, self._estimator, self._repeat = cwd, nodes, estimator, repeat
        self._members: dict[str, list[str]] = defaultdict(list)  # The keys of the cells, by engine id.
        self._load_seconds: dict[str, float] = {}  # By key, for a cell whose estimate includes a load.
        # What the workloads decide about each engine, by the digest of the other keys and the engine's id.
        self._settings: dict[str, dict[str, Mapping[str, object]]] = defaultdict(dict)
        self._left_out: dict[str, list[str]] = defaultdict(list)  # The ids of the cells, by reason.

    def add(self, cell: Cell, config: CellConfig, job: Job, rules: list[RuleStatus]) -> None:
        if not config.share_engine:
            return
        if reason := _why_not_shared(config, job, rules):
            self._left_out[reason].append(cell.id)
            return
        keys, settings = _engine_keys(config), _engine_settings(config, self._cwd)
        engine = digest([keys, settings])
        self._members[engine].append(cell.key)
        self._settings[digest(keys)][engine] = settings
        # The history has each cell's own time on the engine, and only the first one's includes the load.
        if not self._estimator.has_history(cell):
            self._load_seconds[cell.key] = estimate_load_seconds(config) * self._repeat

    def apply(self, jobs: Sequence[Job]) -> list[Job]:
        """Return the jobs, with those of one engine taking turns in a place that suits them all."""
        by_key = {job.key: job for job in jobs}
        order = 0
        for engine, keys in self._members.items():
            if len(keys) == 1:
                continue
            demand = combined_demand([by_key[key].demand for key in keys])
            if reason := why_no_room(demand, self._nodes):
                self._left_out[f"an engine for all of them {reason}"] += keys
                continue
            for position, key in enumerate(keys):
                job, order = by_key[key], order + 1
                saved = self._load_seconds.get(key, 0.0) if position else 0.0
                by_key[key] = replace(
                    job,
                    demand=demand,
                    estimate=max(job.estimate - saved, job.estimate * _MIN_WORKLOAD_SHARE),
                    turns=f"engine of {keys[0]}",
                    engine=engine,
                    order=order,
                )
        return list(by_key.values())

    def warnings(self) -> Iterator[str]:
        """Yield a sentence for each reason that the run loads more engines than `share_engine` asks for."""
        for reason, cells in self._left_out.items():
            yield f"share_engine has no effect on {plural(len(cells), 'cell')}, such as {cells[0]}: {reason}."
        further: dict[str, int] = defaultdict(int)  # The loads, by the settings that differ.
        for first, *others in (list(engines.values()) for engines in self._settings.values()):
            if others:
                names = [name for name in first if any(other[name] != first[name] for other in others)]
                further[" and ".join(names)] += len(others)
        for differing, loads in further.items():
            yield (
                f"share_engine needs {plural(loads, 'more load')}, because the engine depends on {differing}."
            )


def _why_not_shared(config: CellConfig, job: Job, rules: list[RuleStatus]) -> str | None:
    driver = driver_of(config.raw)
    if not loads_model(config):
        return "they load no model"
    # A user's driver that replaces `run` has its own way to send a workload, which `run_cells` would bypass.
    has_own_run = not driver.run.__module__.startswith("matrixrun.")
    if "share_engine" not in driver.supports or has_own_run:
        return f"the driver {config.driver} starts an engine for each cell"
    if job.demand.part_count > 1:
        return "a cell of several parts has an engine of its own"
    if "load_seconds" in config.gates or config.workload.checks.get("max_load_seconds"):
        return "they limit the time that the engine takes to load"
    if active_rules(rules, "xfail"):
        return "a rule expects them to fail, which would end the engine"
    return None


def _engine_keys(config: CellConfig) -> dict[str, object]:
    # No built-in driver reads `vars`, which suites use to vary a workload.
    ignored = (*_NOT_OF_THE_ENGINE, *(["vars"] if config.driver in BUILT_IN else []))
    return {key: value for key, value in config.raw.items() if key not in ignored}


def _engine_settings(config: CellConfig, cwd: Path) -> dict[str, object]:
    driver = driver_of(config.raw)
    settings = driver.engine_settings(with_cwd(config, cwd)) if isinstance(driver, ModelDriver) else {}
    # With `auto`, the group gets the largest budget of its cells. A stated budget must be kept.
    if isinstance(config.resources.gpu_memory, int):
        settings["whether a timed cell takes its GPUs whole"] = needs_whole_gpus(config)
    return settings
