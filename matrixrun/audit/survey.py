"""A project's rules, each with the cells that it covers."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matrixrun.api.selection import Selection
from matrixrun.audit.spelling import misspelt_keys
from matrixrun.config import search
from matrixrun.config.library import Library
from matrixrun.config.rules import Draft, read_drafts, read_rule
from matrixrun.config.suite import split_rules
from matrixrun.core.cell import Cell
from matrixrun.core.errors import ConfigError
from matrixrun.core.rule import Rule
from matrixrun.core.settings import Device
from matrixrun.history.store import history_path
from matrixrun.matrix.expand import Matrix
from matrixrun.matrix.ids import term

_DEVICES: tuple[Device, ...] = ("cpu", "cuda")


@dataclass
class Coverage:
    """One rule, however many suites share it."""

    rule: Rule
    suites: dict[str, None] = field(default_factory=dict)
    cells: list[Cell] = field(default_factory=list)


@dataclass(frozen=True)
class Survey:
    """A cell is in it once for each device. `whole` says that every suite was read, and as it is written."""

    suites: Sequence[str]
    rules: Sequence[Coverage]
    drafts: Sequence[Draft]
    errors: Sequence[ConfigError]
    misspelt: Sequence[ConfigError]
    histories: Mapping[str, Path | None]
    whole: bool
    packaged: bool


def coverage_of(matrices: Iterable[Matrix]) -> list[Coverage]:
    """In order of precedence."""
    found: dict[tuple[str, str], Coverage] = {}
    for matrix in matrices:
        for suite in matrix.suites:
            for rule in suite.rules:
                found.setdefault(identity(rule), Coverage(rule)).suites[suite.name] = None
        for cell in matrix.cells:
            for rule in cell.rules:
                found.setdefault(identity(rule), Coverage(rule, {cell.suite: None})).cells.append(cell)
    return list(found.values())


def identity(rule: Rule) -> tuple[str, str]:
    """Two suites may each have a rule of one name, and two cells may have one rule in different forms."""
    return rule.origin, rule.name


def survey(selection: Selection) -> Survey:
    """Of the suites chosen, or else of all the project's. A broken suite stops no other."""
    own = own_suites(selection)
    library = Library(selection.config_dirs, selection.cwd)
    chosen = chooses_cells(selection)
    names = own or library.names("suite")
    matrices, drafts, errors = list[Matrix](), list[Draft](), list[ConfigError]()
    histories: dict[str, Path | None] = {}
    misspelt: list[ConfigError] = []
    for each in [selection] if chosen else [with_suites(selection, [name]) for name in names]:
        try:
            matrices += (made := [each.matrix(device) for device in _devices(each)])
            for source in each.request.sources:
                misspelt += misspelt_keys(source, [cell for matrix in made for cell in matrix.cells])
                drafts += source.drafts
                histories[source.name] = history_path(each.settings, each.cwd)
        except ConfigError as error:
            if chosen and not _is_in_a_file(error, selection):
                raise
            errors.append(error)
    rules = coverage_of(matrices)
    files = [] if chosen else library.project_rule_files()
    packaged = not (own or files or chosen)
    if packaged:
        files = list(search.options([search.PACKAGED / "conf" / "known_issues"]).values())
    known = {identity(each.rule) for each in rules}
    for file in files:
        try:
            unused = [draft for draft in _drafts_in(file, library) if (draft.where, draft.name) not in known]
            rules += [Coverage(read_rule(draft, lambda name: True).rule) for draft in unused]
            drafts += unused
        except ConfigError as error:
            errors.append(error)
    return Survey(
        suites=list({suite.name: None for matrix in matrices for suite in matrix.suites}),
        rules=rules,
        drafts=list({(draft.where, draft.name): draft for draft in drafts}.values()),
        errors=list({str(error): error for error in errors}.values()),
        misspelt=list({str(error): error for error in misspelt}.values()),
        histories=histories,
        whole=not (errors or selection.overrides or selection.only or selection.cells),
        packaged=packaged,
    )


def own_suites(selection: Selection) -> list[str]:
    return list(search.options(search.suite_dirs(selection.config_dirs, selection.cwd)[:-1]))


def chooses_cells(selection: Selection) -> bool:
    keys = {each.lstrip("+").partition("=")[0] for each in selection.overrides}
    return bool(keys & {"suite", "command", "function", "model", "model.id"})


def with_suites(selection: Selection, names: Sequence[str]) -> Selection:
    quoted = ",".join(term("", name)[1:] for name in names)
    overrides = [f"suite={quoted}", *selection.overrides]
    return dataclasses.replace(selection, overrides=overrides, multirun=selection.multirun or len(names) > 1)


def _devices(selection: Selection) -> Sequence[Device]:
    return [selection.settings.device] if selection.settings.device else _DEVICES


def _is_in_a_file(error: ConfigError, selection: Selection) -> bool:
    file, _, line = error.where.rpartition(":")
    return (file if line.isdigit() else error.where).lower().endswith(search.SUFFIXES) and (
        error.where not in selection.overrides
    )


def _drafts_in(file: Path, library: Library) -> list[Draft]:
    drafts = []
    for piece in library.pieces(file, "known_issues", set()):
        drafts += read_drafts(split_rules(piece)[0])[0]
    return drafts
