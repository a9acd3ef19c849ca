"""Finds the first commit or release at which a cell fails as it does at the bad end."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from matrixrun.cluster.local_machine import choose_device
from matrixrun.config.escaping import text_override
from matrixrun.core.cell import Cell, digest
from matrixrun.core.config import CellConfig
from matrixrun.core.gates import parse_gates
from matrixrun.core.plural import plural
from matrixrun.core.pytest_result import PLANNED
from matrixrun.matrix.ids import format_id
from matrixrun.matrix.model_sizes import with_model_sizes
from matrixrun.matrix.pytest_collection import AXIS
from matrixrun.node.checkouts import read_checkout
from matrixrun.node.environments import base_interpreter
from matrixrun.node.folders import remove_tree
from matrixrun.report.terminal.lines import relative_to_cwd
from matrixrun.runner.debug import picked_cell
from matrixrun.runner.request import RunRequest
from matrixrun.storage.history.fingerprints import Fingerprints
from matrixrun.triage.bisect.bisection import Bisection
from matrixrun.triage.bisect.points import Point, commit_points, package_points, points_within, release_points
from matrixrun.triage.bisect.processes import Stopped
from matrixrun.triage.bisect.releases import Index
from matrixrun.triage.bisect.repository import find_root
from matrixrun.triage.bisect.result import BisectResult
from matrixrun.triage.bisect.search import Found, WrongEnd
from matrixrun.triage.bisect.slots import count_slots
from matrixrun.triage.bisect.state import open_state, write_state
from matrixrun.triage.bisect.trial import TrialSpec
from matrixrun.triage.bisect.workspace import Workspace, plan_workspace
from matrixrun.triage.trials import open_cluster


@dataclass(frozen=True, kw_only=True)
class Range:
    """What is searched, as the flags give it."""

    good: str
    bad: str
    repo: Path | None = None
    package: str | None = None

    @property
    def lists_packages(self) -> bool:
        return not (self.repo or self.package) and "==" in self.good


def bisect(
    request: RunRequest, searched: Range, jobs: int | None, log: Callable[[str], None]
) -> BisectResult:
    """Run or continue the bisection. Raises Stopped after a signal."""
    settings, cwd = request.settings, request.cwd
    cell, slots = _cell_and_slots(request)
    index, root = _index(cell, cwd), None
    if searched.package:
        points = release_points(index, searched.package, searched.good, searched.bad)
    elif searched.lists_packages:
        points = package_points(searched.good, searched.bad)
    else:
        where = f"--repo {searched.repo}" if searched.repo else "bisect"
        root = find_root(cwd / (searched.repo or ""), where)
        points = commit_points(root, searched.good, searched.bad, log)
    with open_state(settings.reports.dir, cwd, _question(request, cell, points)) as (folder, state):
        workspace = plan_workspace(root, cell, request, digest(str(folder))) if root else None
        key, overrides = _named_in_trials(cell)
        spec = TrialSpec(
            overrides=(*request.overrides, *overrides),
            multirun=request.multirun,
            config_dirs=tuple(map(str, request.config_dirs)),
            cell=key,
            workspace=workspace,
            baseline=None if cell.sibling else cell.gate_baseline,
            point=points[0],
        )
        bisection = Bisection(
            points=points, spec=spec, state=state, folder=folder, cwd=cwd, slots=jobs or slots, log=log
        )
        unit = "commit" if root else "release" if searched.package else "changed package"
        log(f"Bisecting {cell.key} over {plural(len(points) - 1, unit)}.")
        log(f"Files: {relative_to_cwd(folder)}")
        for text in _describe_workspace(workspace) if workspace else ():
            log(text)
        if state.trials:
            log(f"Going on after {plural(len(state.trials), 'trial')}.")
        try:
            ending = _search(bisection, cell, index if searched.lists_packages else None)
        except Stopped:
            log(f"Stopped after {plural(len(state.trials), 'trial')}. The same command goes on from here.")
            raise
        finally:
            if workspace:
                remove_tree(workspace.scratch)
        state.finished = True
        write_state(folder, state)
    return BisectResult(bisection, ending, root)


def _cell_and_slots(request: RunRequest) -> tuple[Cell, int]:
    with open_cluster(request) as cluster:
        nodes = cluster.nodes
    device = choose_device(request.settings, nodes)
    matrix = replace(request.matrix(device), cwd=request.cwd)
    key = picked_cell(matrix, request, "bisect").key
    matrix = with_model_sizes(matrix.subset([key]), request.cwd, for_run=True)
    cell = matrix.cells[0]
    return cell, count_slots(matrix, cell, replace(request.settings, device=device), nodes)


def _named_in_trials(cell: Cell) -> tuple[str, list[str]]:
    """Return the cell's key in a trial, and the overrides that give it that key.

    A collected pytest test is named, since other points have other tests or cannot import its file.
    """
    pytest = CellConfig(cell.config).pytest
    if not (planned := pytest.raw.get(PLANNED)):
        return cell.key, []
    point = format_id({name: value for name, value in cell.axes.items() if name != AXIS})
    values = {AXIS: str(pytest.test), "env.PYTHONHASHSEED": planned["hash_seed"]}
    return replace(cell, id=point).key, [text_override(key, text) for key, text in values.items()]


def _index(cell: Cell, cwd: Path) -> Index:
    config = CellConfig(cell.config)
    python, _ = base_interpreter(config.environment, str(cwd), os.environ)
    return Index(python, cwd, {**os.environ, **config.env})


def _question(request: RunRequest, cell: Cell, points: list[Point]) -> str:
    """Return a hash of all that the stored trials depend on. The history's key leaves out some of it."""
    config, settings = CellConfig(cell.config), request.settings
    ends = [(point.commit, point.packages) for point in (points[0], points[-1])]
    limits = [config.gates, config.baseline, config.timeout.raw, settings.repeat, settings.leaks]
    return digest([cell.key, Fingerprints().compute(cell), limits, ends])


def _describe_workspace(workspace: Workspace) -> list[str]:
    texts = [f"Each trial builds and installs {name} from its checkout." for name in workspace.installed]
    texts += [f"Each trial imports from its checkout of {folder}." for folder in workspace.imported]
    if (checkout := read_checkout(workspace.root)) and checkout.modified:
        texts.append(f"The trials do not have the uncommitted changes to tracked files of {workspace.root}.")
    return texts


def _search(bisection: Bisection, cell: Cell, index: Index | None) -> Found | WrongEnd:
    """Search the points. With `index`, go on among the releases of the package that is found."""
    if _lacks_baseline(cell) and not bisection.use_good_end_as_baseline():
        return WrongEnd(0)
    ending = bisection.search()
    if index and isinstance(ending, Found) and len(ending.candidates) == 1:
        at, points = ending.candidates[0], bisection.points
        if within := points_within(index, points[at - 1], points[at]):
            bisection.log(f"It is {points[at].package}, which passed over {plural(len(within), 'release')}.")
            bisection.points = [*points[:at], *within, *points[at:]]
            return bisection.search()
    return ending


def _lacks_baseline(cell: Cell) -> bool:
    config, baseline = CellConfig(cell.config), cell.gate_baseline
    if baseline and (baseline.cell or baseline.is_self or baseline.measurements):
        return False
    return config.workload.is_scored or any(gate.relative for gate in parse_gates(config))
