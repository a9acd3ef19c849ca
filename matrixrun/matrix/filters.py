"""Selects cells with `--only` and `--cell`. A filter never changes a cell."""

import json
import re
from collections.abc import Callable, Sequence

from matrixrun.config import keys
from matrixrun.config.conditions import HARDWARE_KEYS, read_condition
from matrixrun.config.source_value import SourceValue, Unquoted
from matrixrun.core import shell
from matrixrun.core.cell import Cell
from matrixrun.core.close_match import closest
from matrixrun.core.engine_spelling import spelt_as_in
from matrixrun.core.errors import ConfigError, spelling_hint
from matrixrun.core.when import value_matches
from matrixrun.matrix.expand import Matrix
from matrixrun.matrix.ids import format_term

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# A token is one character, or a quoted string that begins where a value may begin.
_TOKEN = re.compile(rf"(?<![^=,\[{{: ])(?:{_QUOTED})|.", re.DOTALL)
_CONDITION = re.compile(r"\s*([\w./@-]+)\s*(>=|<=|!=|==|>|<|=)\s*(.*?)\s*", re.DOTALL)
_EQUALITY_OPERATORS = ("=", "==", "!=")

_Predicate = Callable[[Cell], bool]


def select(matrix: Matrix, only: Sequence[str], cells: Sequence[str]) -> Matrix:
    """Keep the cells that match any of `only` and are named in `cells`, and their baseline cells."""
    if not only and not cells:
        return matrix
    selected = pick(matrix, only, cells)
    if only and not selected:
        flags = " ".join(f"--only {shell.quote(text)}" for text in only)
        return matrix.subset((), f"{flags} leaves no cell. Without it, `matrixrun plan` lists them.")
    return matrix.subset(with_baselines(selected, matrix))


def pick(matrix: Matrix, only: Sequence[str], cells: Sequence[str]) -> list[Cell]:
    """Return the cells that match any of `only` and are named in `cells`, without their baseline cells."""
    selected = list(matrix.cells)
    if cells:
        named = _find_keys(matrix, cells)
        selected = [cell for cell in selected if cell.key in named]
    if only:
        filters = [_parse_filter(text, matrix) for text in only]
        selected = [cell for cell in selected if any(matches(cell) for matches in filters)]
    return selected


def with_baselines(cells: Sequence[Cell], matrix: Matrix) -> set[str]:
    """Return the keys of these cells and, transitively, of their baseline cells."""
    queue, by_key = list(cells), {cell.key: cell for cell in matrix.cells}
    kept = {cell.key for cell in queue}
    for cell in queue:
        for key in cell.baselines:
            if key in by_key and key not in kept:
                kept.add(key)
                queue.append(by_key[key])
    return kept


def _find_keys(matrix: Matrix, names: Sequence[str]) -> set[str]:
    """Return the keys of the named cells. A name is a key, or an id with its terms in any order."""
    keys_by_name: dict[str, list[str]] = {}
    for cell in matrix.cells:
        for name in (cell.id, cell.key):
            keys_by_name.setdefault(name, []).append(cell.key)
    cell_keys = set()
    for name in names:
        terms = [term.strip() for term in _split_at_commas(name)]
        sorted_name = ",".join(sorted(terms, key=lambda term: term.partition("=")[0]))
        if not (found := keys_by_name.get(name) or keys_by_name.get(sorted_name)):
            raise ConfigError(f"--cell {shell.quote(name)}", "no cell has this id", _id_hint(terms, matrix))
        cell_keys.update(found)
    return cell_keys


def _id_hint(terms: Sequence[str], matrix: Matrix) -> str:
    if not matrix.cells:
        return "the matrix has no cells"
    if near := closest(",".join(terms), (cell.id for cell in matrix.cells)):
        return f"did you mean {shell.quote(near)}? To pick by some axes only, use --only"
    example = max(matrix.cells, key=lambda cell: sum(term in cell.key for term in terms))
    return f"an id names every axis, as in {shell.quote(example.id)}. To pick by some axes only, use --only"


def _split_at_commas(text: str) -> list[str]:
    """Split at the commas that are outside quotes and brackets."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def _parse_filter(text: str, matrix: Matrix) -> _Predicate:
    """Parse one `--only`, such as `parallel.tp=1,2,model=llava*`. All of its conditions must hold."""
    where = f"--only {shell.quote(text)}"
    conditions: list[tuple[str, str, list[str]]] = []  # The key, the operator and the values.
    for part in _split_at_commas(text):
        if match := _CONDITION.fullmatch(part):
            conditions.append((match[1], match[2], [match[3]]))
        elif conditions and conditions[-1][1] in _EQUALITY_OPERATORS:
            conditions[-1][2].append(part.strip())
        else:
            hint = "write conditions such as 'parallel.tp>=2,model=llava*', in quotes for the shell"
            raise ConfigError(where, f"{part.strip()!r} is not a condition", hint)
    predicates = [_build_predicate(*condition, matrix, where) for condition in conditions]
    return lambda cell: all(predicate(cell) for predicate in predicates)


def _build_predicate(name: str, operator: str, values: list[str], matrix: Matrix, where: str) -> _Predicate:
    axes = {axis for cell in matrix.cells for axis in cell.axes}
    name = spelt_as_in(axes, name)
    if name in HARDWARE_KEYS:
        raise ConfigError(where, f"{name} is not known until a cell is placed")
    if operator == "=" and re.match(r"[<>]\s*\d", values[0]):
        raise ConfigError(where, f"={values[0][0]} is not a comparison", "write >=, <=, > or <")
    items = [item for value in values if not value.startswith("{") for item in _list_items(value)]
    if operator in _EQUALITY_OPERATORS:
        nodes = [_parse_value(item, where) for item in items]
    else:
        nodes = [SourceValue(operator + _unquote(item), where) for item in items]

    def is_own(key: str) -> bool:
        """Return whether the key is a paired axis, or a group or a key of the project's."""
        is_built_in = key.partition(".")[0] in keys.ROOTS
        return key in axes or (not is_built_in and any(cell.value(key) is not None for cell in matrix.cells))

    expected = [read_condition(name, node, is_own, axes) for node in nodes]
    # `read_condition` accepts any entry of an open key such as `engine`, and is not called for a mapping.
    key = keys.find(name)
    may_be_misspelt = name not in axes and (not nodes or (key and key.is_open and None not in expected))
    if may_be_misspelt and matrix.cells and all(cell.value(name) is None for cell in matrix.cells):
        raise ConfigError(where, f"no cell has the key {name!r}", spelling_hint(name, axes))
    # A list, a mapping or a quoted string also matches as it is written in an id.
    terms = {f"{name}={value}" for value in values if value.startswith(("[", "{", "'", '"'))}

    def predicate(cell: Cell) -> bool:
        is_in_id = bool(terms) and name in cell.axes and format_term(name, cell.axes[name]) in terms
        is_match = is_in_id or value_matches(name, expected, cell.value(name))
        return not is_match if operator == "!=" else is_match

    return predicate


def _list_items(value: str) -> list[str]:
    is_list = value.startswith("[") and value.endswith("]")
    return [item.strip() for item in _split_at_commas(value[1:-1])] if is_list else [value]


def _parse_value(text: str, where: str) -> SourceValue:
    if re.fullmatch(_QUOTED, text, re.DOTALL):
        return SourceValue(_unquote(text), where)
    return SourceValue(None if text == "null" else Unquoted(text), where, blank=not text)


def _unquote(text: str) -> str:
    if not re.fullmatch(_QUOTED, text, re.DOTALL):
        return text
    try:
        return str(json.loads(text))
    except ValueError:
        return text[1:-1].replace(f"\\{text[0]}", text[0])
