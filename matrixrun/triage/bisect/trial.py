"""Runs one trial: some copies of a cell at one point.

A run has one working folder, and its runner may import the user's code from there. Each trial is therefore a
process of its own, `python -m matrixrun.triage.bisect.trial`, which reads a `TrialSpec` from standard input.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from matrixrun.cluster.local_machine import choose_device
from matrixrun.core.baseline import GateBaseline
from matrixrun.core.cell import Cell, Config, assign
from matrixrun.core.config import CellConfig
from matrixrun.core.errors import ConfigError, ExitCode, RunError
from matrixrun.core.masking import Secrets
from matrixrun.runner.request import RunRequest
from matrixrun.storage import codec
from matrixrun.triage.bisect.points import Point
from matrixrun.triage.bisect.workspace import Workspace
from matrixrun.triage.trials import TrialRunner, open_cluster, signal_exit_code

ERROR_PREFIX = "matrixrun: "


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    """All that a trial's process is told."""

    overrides: tuple[str, ...]
    multirun: bool
    config_dirs: tuple[str, ...]
    cell: str  # The key of the cell.
    workspace: Workspace | None = None
    baseline: GateBaseline | None = None  # If set, the gates use this at every point.
    point: Point
    tries: int = 1
    until_failure: bool = True
    folder: str = ""

    @property
    def keys(self) -> list[str]:
        """The keys of the cell's copies."""
        return [self.cell + suffix for suffix in _suffixes(self.tries)]


def _suffixes(tries: int) -> list[str]:
    return ["", *(f",try={number}" for number in range(2, tries + 1))]


def copies_of(cells: Sequence[Cell], tries: int) -> Iterator[Cell]:
    """Yield a copy of the cells for each try. Each copy is compared with the baselines of its own try."""
    for suffix in _suffixes(tries):
        for cell in cells:
            gates = cell.gate_baseline
            yield replace(
                cell,
                id=cell.id + suffix,
                baseline=cell.baseline and cell.baseline + suffix,
                gate_baseline=gates and replace(gates, cell=gates.cell and gates.cell + suffix),
            )


def run_trial(spec: TrialSpec) -> ExitCode:
    workspace, commit = spec.workspace, spec.point.commit
    with contextlib.ExitStack() as stack:
        config_dirs = list(spec.config_dirs)
        if workspace and commit:
            os.chdir(stack.enter_context(workspace.checked_out(commit)))
            os.environ["PWD"] = str(Path.cwd())
            config_dirs = [workspace.moved_path(folder, commit) for folder in config_dirs]
        request = RunRequest(
            overrides=spec.overrides,
            multirun=spec.multirun,
            config_dirs=list(map(Path, config_dirs)),
            cells=[spec.cell],
        )
        cluster = stack.enter_context(open_cluster(request))
        matrix = request.matrix(choose_device(request.settings, cluster.nodes))
        main = next(cell for cell in matrix.cells if cell.key == spec.cell)
        cells = [_at_point(cell, main, spec) for cell in matrix.cells]
        runner = TrialRunner(cluster, request.settings, matrix.suites, request.arguments)
        run = runner.run(
            list(copies_of(cells, spec.tries)),
            Path(spec.folder),
            sys.stdout,
            max_failures=1 if spec.until_failure else None,
            leaks=request.settings.leaks,
        )
    return signal_exit_code(run) or ExitCode.OK


def _at_point(cell: Cell, bisected: Cell, spec: TrialSpec) -> Cell:
    """Return the cell as it runs at the point. It has no retry or rule that could hide its failure."""
    config = assign(cell.config, "retry.attempts", 1)
    # The tries of a flaky failure must be independent, so each has an engine of its own.
    config = assign(config, "share_engine", False)
    if spec.workspace and spec.point.commit:
        config = spec.workspace.relocate(config, spec.point.commit)
    # A baseline cell that has another version of a package is there to keep that version.
    own, theirs = _named_versions(cell.config), _named_versions(bisected.config)
    changed = {name: text for name, text in spec.point.packages.items() if own.get(name) == theirs.get(name)}
    if changed:
        overlay = _by_name(CellConfig(config).environment.overlay)
        config = assign(config, "environment.overlay", {**overlay, **changed})
    return replace(
        cell,
        config=config,
        rules=tuple(rule for rule in cell.rules if rule.action not in ("xfail", "flaky")),
        gate_baseline=spec.baseline if spec.baseline and cell is bisected else cell.gate_baseline,
    )


def _named_versions(config: Config) -> dict[str, str]:
    environment = CellConfig(config).environment
    return _by_name({**environment.packages, **environment.overlay})


def _by_name(packages: Mapping[str, str]) -> dict[str, str]:
    return {canonicalize_name(name): text for name, text in packages.items()}


def _stop_at_end_of_input(descriptor: int) -> None:
    """Stop the run when the bisection closes the pipe, as it also does by being killed."""
    os.read(descriptor, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> ExitCode:
    spec: TrialSpec = codec.convert(TrialSpec, codec.loads(sys.stdin.buffer.readline()))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(ExitCode.TERMINATED))
    threading.Thread(target=_stop_at_end_of_input, args=[os.dup(0)], daemon=True).start()
    try:
        return run_trial(spec)
    except (ConfigError, RunError) as error:
        print(ERROR_PREFIX + " ".join(Secrets(spec.overrides).mask(str(error)).split()))
        return ExitCode.USAGE if isinstance(error, ConfigError) else ExitCode.BROKEN


if __name__ == "__main__":
    sys.exit(main())
