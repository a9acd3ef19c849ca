"""From a user's words to the cells that they mean."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from matrixrun.config.load import LoadedConfig, load
from matrixrun.config.search_path import conf_dirs
from matrixrun.core.settings import Device, Settings
from matrixrun.matrix.expand import Matrix, expand, find_origin
from matrixrun.matrix.filters import select
from matrixrun.runner.validation import CellValidator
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
        return conf_dirs(self.config_dirs, self.cwd)

    @property
    def arguments(self) -> tuple[str, ...]:
        """What makes these cells again. A folder holds one run, so `reports.dir` is left out."""
        overrides = [each for each in self.overrides if not each.lstrip("+").startswith("reports.dir=")]
        folders = [f"--config-dir={folder}" for folder in self.config_dirs]
        return (*overrides, *(["-m"] if self.multirun else []), *folders)

    def matrix(self, device: Device) -> Matrix:
        matrix = select(expand(self.loaded, device), self.only, self.cells)
        validator = CellValidator(self.cwd, partial(find_origin, self.loaded))
        for cell in matrix.cells:
            validator.validate_cell(cell)
        return matrix
