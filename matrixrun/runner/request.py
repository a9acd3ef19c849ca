"""From a user's words to the cells that they mean."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from matrixrun.cell.driver import BadDriver, driver_of, driver_traits
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.config.load import LoadedConfig, load
from matrixrun.config.search_path import conf_dirs
from matrixrun.core.cell import digest
from matrixrun.core.errors import ConfigError, spelling_hint
from matrixrun.core.settings import Device, Settings
from matrixrun.matrix.expand import Matrix, expand, find_origin
from matrixrun.matrix.filters import select
from matrixrun.storage.history.records import History
from matrixrun.storage.history.store import history_path, load_history


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    overrides: Sequence[str] = ()
    multirun: bool = False
    config_dirs: Sequence[Path] = ()
    only: Sequence[str] = ()
    cells: Sequence[str] = ()
    cwd: Path = field(default_factory=Path.cwd)

    @cached_property
    def request(self) -> LoadedConfig:
        return load(self.overrides, multirun=self.multirun, config_dirs=self.config_dirs, cwd=self.cwd)

    @property
    def settings(self) -> Settings:
        return self.request.settings

    @cached_property
    def history(self) -> History:
        return load_history(history_path(self.settings, self.cwd))

    @property
    def conf_dirs(self) -> list[Path]:
        return conf_dirs(self.config_dirs, self.cwd)

    @property
    def arguments(self) -> tuple[str, ...]:
        """What makes these cells again. A folder holds one run, so `reports.dir` is left out."""
        overrides = [each for each in self.overrides if not each.lstrip("+").startswith("reports.dir=")]
        folders = [f"--config-dir={folder}" for folder in self.config_dirs]
        return (*overrides, *(["-m"] if self.multirun else []), *folders)

    def matrix(self, device: Device) -> Matrix:
        matrix = select(expand(self.request, device), self.only, self.cells)
        self._validate_workloads(matrix)
        self._ask_drivers(matrix)
        return matrix

    def _ask_drivers(self, matrix: Matrix) -> None:
        for cell in matrix.cells:
            try:
                driver_of(cell.config).validate(dict(cell.config))
            except BadDriver as error:
                raise ConfigError(find_origin(self.request, cell, "driver"), str(error)) from error
            except WorkloadError as error:
                hint = spelling_hint(error.name, error.known) if error.known else None
                raise ConfigError(find_origin(self.request, cell, error.key), str(error), hint) from None

    def _validate_workloads(self, matrix: Matrix) -> None:
        seen: set[object] = set()
        for cell in (cell for cell in matrix.cells if driver_traits(cell.config["driver"]).needs_model):
            driver, workload = cell.config["driver"], cell.config["workload"]
            # Cells mostly share one workload object, and hashing it for each would double a plan's time.
            if (driver, id(workload)) in seen:
                continue
            content = digest([driver, workload])
            if content not in seen:
                from matrixrun.results.checks.evaluate import validate_workload

                if mistake := validate_workload(cell.config):
                    key, problem, hint = mistake
                    raise ConfigError(find_origin(self.request, cell, key), f"{key}: {problem}", hint)
            seen |= {(driver, id(workload)), content}


def override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
