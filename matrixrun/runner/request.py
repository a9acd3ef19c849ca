"""Turns the overrides and filters of a command into validated cells."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from matrixrun.config.load import LoadedConfig, load
from matrixrun.config.overrides import override_key
from matrixrun.config.repository import open_repository
from matrixrun.config.search_path import conf_dirs
from matrixrun.core.errors import ConfigError
from matrixrun.core.settings import Device, Settings
from matrixrun.matrix.expand import Matrix, expand, find_origin
from matrixrun.matrix.filters import select
from matrixrun.runner.applicability import comparison_notices, gate_notices, require_applicable
from matrixrun.runner.gate_baselines import with_gate_baselines
from matrixrun.runner.validation import CellValidator
from matrixrun.storage.history.records import History
from matrixrun.storage.history.store import history_path, load_history


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """What the user asked for, on the command line or through `matrixrun.load`."""

    overrides: Sequence[str] = ()
    multirun: bool = False
    config_dirs: Sequence[Path] = ()
    only: Sequence[str] = ()  # The values of `--only`.
    cells: Sequence[str] = ()  # The values of `--cell`.
    cwd: Path = field(default_factory=Path.cwd)

    @cached_property
    def loaded(self) -> LoadedConfig:
        return load(self.overrides, multirun=self.multirun, config_dirs=self.config_dirs, cwd=self.cwd)

    @property
    def settings(self) -> Settings:
        return self.loaded.settings

    @cached_property
    def history(self) -> History:
        return load_history(history_path(self.settings, self.cwd))

    @property
    def conf_dirs(self) -> list[Path]:
        """The folders whose `causes` apply. `resume` needs them even if the config no longer loads."""
        try:
            return open_repository(self.overrides, self.config_dirs, self.cwd).conf_dirs
        except ConfigError:
            return conf_dirs(self.config_dirs, self.cwd)

    @property
    def arguments(self) -> tuple[str, ...]:
        """The arguments that expand to the same matrix, without `reports.dir`: a folder holds one run."""
        overrides = [override for override in self.overrides if override_key(override) != "reports.dir"]
        folders = [f"--config-dir={folder}" for folder in self.config_dirs]
        return (*overrides, *(["-m"] if self.multirun else []), *folders)

    def matrix(self, device: Device) -> Matrix:
        """Expand the suites for a device, apply the filters, and validate the cells that remain."""
        whole = expand(self.loaded, device)
        matrix = select(whole, self.only, self.cells)
        origin = partial(find_origin, self.loaded)
        validator = CellValidator(self.cwd, origin)
        for cell in matrix.cells:
            validator.validate_cell(cell)
        require_applicable(self.loaded, device, whole.cells)
        matrix = with_gate_baselines(matrix, whole, self.cwd, origin)
        notices = (*validator.notices, *comparison_notices(matrix.cells), *gate_notices(matrix.cells))
        return replace(matrix, notices=(*matrix.notices, *notices))
