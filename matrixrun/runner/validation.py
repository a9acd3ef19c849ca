"""Finds what is wrong with a finished cell before anything starts.

Each value's type was checked when it was read. This module checks what depends on several values, on the
workload's files or on the driver.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from matrixrun.cell.driver import BadDriver, driver_of, driver_traits
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.roles import cell_roles, leading_role
from matrixrun.cell.workload import data_sets
from matrixrun.cell.workload.rows import data_sources, refresh_copy, with_cwd
from matrixrun.core.accelerators import accelerator
from matrixrun.core.cell import Cell, digest, lookup
from matrixrun.core.config import CellConfig, WorkloadConfig
from matrixrun.core.errors import ConfigError, spelling_hint
from matrixrun.core.gates import parse_gates
from matrixrun.core.identity_cache import IdentityCache
from matrixrun.results.checks.settings import parse_checks
from matrixrun.results.checks.workload import Workload, parse_workload
from matrixrun.runner.role_checks import require_valid_roles


class _Needs(NamedTuple):
    """What a valid workload asks of the cells that have it."""

    features: dict[str, str]  # The config key that asks for each, by its name in a driver's `supports`.
    sampled_row: int | None  # The first row whose own parameters are not greedy.


class CellValidator:
    """Validates the cells of one request, and reads each distinct workload only once."""

    def __init__(self, cwd: Path, find_origin: Callable[[Cell, str], str]) -> None:
        self._cwd = cwd
        self._find_origin = find_origin  # Returns the `file:line` or argument that set a cell's key.
        self._valid_gates: set[str] = set()
        self._digest: IdentityCache[Mapping[str, Any], str] = IdentityCache(digest)
        self._valid_workloads: dict[str, _Needs] = {}
        self._refreshed: set[str] = set()
        self.notices: dict[str, None] = {}  # What the workloads leave out of their data, each once.

    def validate_cell(self, cell: Cell) -> None:
        """Raise ConfigError, at the place that set the key at fault, if the cell cannot be run or judged."""
        config = CellConfig(cell.config)
        try:
            if config.roles or config.parallel.nodes > 1 or cell.patches:
                config = self._validate_roles(cell, config)
            self._require_driver_key(cell, config)
            if config.gates or config.baseline:
                self._validate_gates(cell, config)
            self._require_server(cell, config)
            self._require_gpu_keys(cell, config)
            if config.compare:
                self._require_greedy_sampling(cell, config.workload)
            if driver_traits(config.driver).needs_model:
                workload_digest = self._digest(config.workload.raw)
                config = with_cwd(config, self._cwd)
                if workload_digest not in self._valid_workloads:
                    self._valid_workloads[workload_digest] = self._validate_workload(cell, config.workload)
                self._require_needs(cell, config, self._valid_workloads[workload_digest])
            elif config.compare:
                parse_checks(config.workload)
            driver_of(config.raw).validate(dict(config.raw))
        except BadDriver as error:
            raise self._error(cell, "driver", str(error)) from error
        except WorkloadError as error:
            hint = spelling_hint(error.name, error.known) if error.known else None
            raise self._error(cell, error.key, str(error), hint) from None

    def _validate_roles(self, cell: Cell, config: CellConfig) -> CellConfig:
        """Validate the roles, but for the leading one, whose config is returned and stands for the cell."""
        require_valid_roles(cell, config)
        roles = cell_roles(config)
        leading = leading_role(roles)
        for name, own, _ in roles:
            self._require_driver_key(cell, own, name if config.roles else None)
            if name != leading.name:
                self._require_gpu_keys(cell, own)
                driver_of(own.raw).validate(dict(with_cwd(own, self._cwd).raw))
        return leading.config

    def _require_driver_key(self, cell: Cell, config: CellConfig, role: str | None = None) -> None:
        required_key = driver_traits(config.driver).required_key
        if required_key and not lookup(config.raw, required_key):
            name = required_key.removesuffix(".id")
            problem = f"cell {cell.id} has no {name}, which the driver {config.driver} needs"
            hint = f"set `{name}`" + (", or a `command` or a `function`" if name == "model" else "")
            if role:
                hint = f"its role {role} runs that driver: {hint}"
            raise self._error(cell, "driver", problem, hint)

    def _require_server(self, cell: Cell, config: CellConfig) -> None:
        """Reject the keys that only a driver with a server reads."""
        supported = driver_traits(config.driver).supports
        for feature, key, values, drivers in (
            ("load", "workload.load", config.workload.load, "vllm_serve or openai"),
            ("lm_eval", "workload.lm_eval", config.workload.lm_eval, "vllm_serve or openai"),
            ("server", "server", config.server.raw, "openai"),
        ):
            if feature not in supported:
                for name in (name for name, value in values.items() if value is not None):
                    problem = f"{key}.{name}: the driver {config.driver} would ignore it"
                    raise self._error(cell, f"{key}.{name}", problem, f"set the driver to {drivers}")

    def _require_gpu_keys(self, cell: Cell, config: CellConfig) -> None:
        if (variable := accelerator(config.device).variable) in config.env:
            problem = f"env.{variable} is set by matrixrun, which assigns the GPUs of device={config.device}"
            raise self._error(cell, f"env.{variable}", problem, "set resources.gpus instead")

    def _validate_gates(self, cell: Cell, config: CellConfig) -> None:
        if isinstance(config.baseline, str) and "baseline" in cell.axes:
            hint = "give it one value under `set`, or choose it with `adjust`"
            raise self._error(cell, "baseline", "the path of a baseline cannot be an axis", hint)
        if (gates_digest := self._digest(config.gates)) not in self._valid_gates:
            try:
                parse_gates(config)
            except ConfigError as error:
                raise self._error(cell, error.where, f"{error.where}: {error.problem}", error.hint) from None
            self._valid_gates.add(gates_digest)

    def _require_greedy_sampling(self, cell: Cell, workload: WorkloadConfig) -> None:
        samplings = [("workload.sampling.temperature", workload.sampling)]
        for phase in workload.phases:
            if isinstance(phase, dict) and isinstance(phase.get("sampling"), dict):
                samplings.append(("workload.phases", {**workload.sampling, **phase["sampling"]}))
        for key, sampling in samplings:
            if not _is_greedy(sampling):
                temperature = sampling["temperature"]
                problem = f"cell {cell.id} has temperature {temperature}, but compare needs greedy sampling"
                hint = "set the temperature to 0, or drop the comparison with ~compare"
                raise self._error(cell, key, problem, hint)

    def _require_needs(self, cell: Cell, config: CellConfig, needs: _Needs) -> None:
        for feature, key in needs.features.items():
            if feature not in driver_traits(config.driver).supports:
                problem = f"{key}: the driver {config.driver} does not support {feature}"
                raise self._error(cell, key, problem, "the drivers vllm, vllm_serve and transformers do")
        if config.compare and needs.sampled_row:
            problem = f"row {needs.sampled_row} has its own temperature, but compare needs greedy sampling"
            raise self._error(cell, "workload.data", problem, "drop the comparison with ~compare")

    def _validate_workload(self, cell: Cell, config: WorkloadConfig) -> _Needs:
        """Parse the workload, and reject a check that was asked for but applies to no row."""
        for key, data in data_sources(config):
            if data_sets.needs_copy(data) and repr(data) not in self._refreshed:
                refresh_copy(key, data, self._cwd)
                self._refreshed.add(repr(data))
        workload = parse_workload(config)
        self.notices.update(dict.fromkeys(note for batch in workload.batches for note in batch.notes))
        rows, structures = workload.rows, workload.structures.values()
        for name, applies, hint in (
            (
                "expected",
                any(row.expected or row.expected_calls is not None for row in rows),
                "give rows `expected`, or use workload.checks.contains",
            ),
            ("adapters", any(row.adapter for row in rows), "give rows an `adapter`"),
            ("structure", any(structures), "set workload.sampling.structured_outputs"),
        ):
            if config.checks.get(name) and not applies:
                key = f"workload.checks.{name}"
                raise self._error(
                    cell, key, f"{key}: it applies to no row, so this check could never fail", hint
                )
        return _find_needs(workload)

    def _error(self, cell: Cell, key: str, problem: str, hint: str | None = None) -> ConfigError:
        roles = CellConfig(cell.config).roles
        in_roles = (
            f"roles.{name}.{key}" for name, changes in roles.items() if lookup(changes, key) is not None
        )
        return ConfigError(self._find_origin(cell, next(in_roles, key)), problem, hint)


def _find_needs(workload: Workload) -> _Needs:
    features, sampled_row = {}, None
    if workload.checks.prompt_logprobs:
        features["prompt_logprobs"] = "workload.checks.prompt_logprobs"
    for batch in workload.batches:
        for row in batch.rows:
            if batch.answer_count(row) > 1:
                features.setdefault("n", "workload.data" if "n" in row.sampling else "workload.sampling.n")
            if row.sampling and not _is_greedy(batch.sampling_for(row)):
                sampled_row = sampled_row or row.number
    return _Needs(features, sampled_row)


def _is_greedy(sampling: Mapping[str, Any]) -> bool:
    return not sampling.get("temperature") or sampling.get("top_k") == 1
