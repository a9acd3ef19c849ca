"""Loads a project's rules, each with the cells that it covers."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matrixrun.config import search_path
from matrixrun.config.repository import ConfigFile, open_repository
from matrixrun.config.rules import RawRule, read_raw_rules, read_rule
from matrixrun.config.suite import split_rules
from matrixrun.core.accelerators import ACCELERATORS
from matrixrun.core.cell import Cell
from matrixrun.core.errors import ConfigError
from matrixrun.core.rule import Rule
from matrixrun.core.settings import Device
from matrixrun.matrix.expand import Matrix, find_origin
from matrixrun.matrix.ids import format_term
from matrixrun.runner.applicability import without_baseline
from matrixrun.runner.request import RunRequest
from matrixrun.storage.history.store import history_path
from matrixrun.triage.known_issues.typos import find_key_typos

_DEVICES: tuple[Device, ...] = ("cpu", "cuda")


@dataclass
class RuleCoverage:
    """A rule, with the suites that share it and the cells that it covers."""

    rule: Rule
    suites: dict[str, None] = field(default_factory=dict)
    cells: list[Cell] = field(default_factory=list)


@dataclass(frozen=True)
class Inventory:
    """The suites and rules that were loaded, and the errors found in them."""

    suites: Sequence[str]
    rules: Sequence[RuleCoverage]  # a cell is listed once for each device
    raw_rules: Sequence[RawRule]
    errors: Sequence[ConfigError]
    typos: Sequence[ConfigError]
    histories: Mapping[str, Path | None]  # by suite
    complete: bool  # every suite was loaded, with no overrides or filters
    packaged: bool  # the project has no suites or rules, so the packaged ones were loaded


def rule_coverage(matrices: Iterable[Matrix]) -> list[RuleCoverage]:
    """Return each rule with its suites and cells, in order of precedence."""
    by_key: dict[tuple[str, str], RuleCoverage] = {}
    for matrix in matrices:
        for suite in matrix.suites:
            for rule in suite.rules:
                by_key.setdefault(rule_key(rule), RuleCoverage(rule)).suites[suite.name] = None
        for cell in matrix.cells:
            for rule in cell.rules:
                by_key.setdefault(rule_key(rule), RuleCoverage(rule, {cell.suite: None})).cells.append(cell)
    return list(by_key.values())


def rule_key(rule: Rule) -> tuple[str, str]:
    """Identify a rule. Two suites may use one name, and interpolation may vary a rule between cells."""
    return rule.origin, rule.name


def _devices(request: RunRequest) -> list[Device]:
    """Return the devices to expand a suite for. Each takes time, so a rare one must be named by a rule."""
    conditions = repr(
        [raw.fields.get("when") for source in request.loaded.suites for raw in source.raw_rules]
    )
    return [*_DEVICES, *(name for name in ACCELERATORS if name not in _DEVICES and repr(name) in conditions)]


def load_inventory(request: RunRequest) -> Inventory:
    """Load the selected suites, or else all of them. An error in one does not stop the others."""
    project = _project_suites(request)
    repository = open_repository(request.overrides, request.config_dirs, request.cwd)
    is_selected = _selects_cells(request)
    names = project or repository.names("suite")
    matrices, raw_rules, errors = list[Matrix](), list[RawRule](), list[ConfigError]()
    histories: dict[str, Path | None] = {}
    typos: list[ConfigError] = []
    requests = [request] if is_selected else [_with_suites(request, [name]) for name in names]
    for current in requests:
        try:
            devices = [current.settings.device] if current.settings.device else _devices(current)
            expanded = [current.matrix(device) for device in devices]
            matrices += expanded
            for matrix in expanded:
                for cell in without_baseline(matrix.cells)[:1]:
                    problem = f"the baseline of the cell {cell.id} is not in the suite: {cell.baseline}"
                    typos.append(ConfigError(find_origin(current.loaded, cell, "compare"), problem))
            for source in current.loaded.suites:
                typos += find_key_typos(source, [cell for matrix in expanded for cell in matrix.cells])
                raw_rules += source.raw_rules
                histories[source.name] = history_path(current.settings, current.cwd)
        except ConfigError as error:
            if is_selected and not _is_file_error(error, request):
                raise
            errors.append(error)
    rules = rule_coverage(matrices)
    files = [] if is_selected else repository.project_rule_files()
    packaged = not (project or files or is_selected)
    if packaged:
        files = list(
            search_path.find_yaml_files([search_path.PACKAGED_DIR / "conf" / "known_issues"]).values()
        )
    known = {rule_key(coverage.rule) for coverage in rules}
    for file in files:
        try:
            in_file = []
            for included in repository.includes([ConfigFile("known_issues", file)]):
                entries, _ = split_rules(included.fragment)
                defined, _ = read_raw_rules(entries)
                in_file += defined
            unused = [raw for raw in in_file if (raw.where, raw.name) not in known]
            rules += [RuleCoverage(read_rule(raw, lambda name: True, repository.keys).rule) for raw in unused]
            raw_rules += unused
        except ConfigError as error:
            errors.append(error)
    return Inventory(
        suites=list({suite.name: None for matrix in matrices for suite in matrix.suites}),
        rules=rules,
        raw_rules=list({(raw.where, raw.name): raw for raw in raw_rules}.values()),
        errors=list({str(error): error for error in errors}.values()),
        typos=list({str(error): error for error in typos}.values()),
        histories=histories,
        complete=not (errors or request.overrides or request.only or request.cells),
        packaged=packaged,
    )


def select_project_suites(request: RunRequest) -> RunRequest:
    """Return the request with all of the project's suites, unless it selects cells itself."""
    names = _project_suites(request)
    return _with_suites(request, names) if names and not _selects_cells(request) else request


def _project_suites(request: RunRequest) -> list[str]:
    *project_dirs, _packaged_dir = search_path.suite_dirs(request.config_dirs, request.cwd)
    return list(search_path.find_yaml_files(project_dirs))


def _selects_cells(request: RunRequest) -> bool:
    keys = {override.lstrip("+").partition("=")[0] for override in request.overrides}
    return bool(keys & {"suite", "command", "function", "model", "model.id"})


def _with_suites(request: RunRequest, names: Sequence[str]) -> RunRequest:
    quoted = ",".join(format_term("", name)[1:] for name in names)
    overrides = [f"suite={quoted}", *request.overrides]
    return dataclasses.replace(request, overrides=overrides, multirun=request.multirun or len(names) > 1)


def _is_file_error(error: ConfigError, request: RunRequest) -> bool:
    file, _, line = error.where.rpartition(":")
    path = file if line.isdigit() else error.where
    return path.lower().endswith(search_path.SUFFIXES) and error.where not in request.overrides
