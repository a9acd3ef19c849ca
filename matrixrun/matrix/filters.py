"""Filters, which pick cells and change none."""

import difflib
import json
import re
import shlex
from collections.abc import Callable, Sequence

from matrixrun.config import keys
from matrixrun.config.conditions import HARDWARE_KEYS, read_condition
from matrixrun.config.source_value import SourceValue, Unquoted
from matrixrun.core.cell import Cell
from matrixrun.core.errors import ConfigError, spelling_hint
from matrixrun.core.when import value_matches
from matrixrun.matrix.expand import Matrix
from matrixrun.matrix.ids import format_term

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_TOKEN = re.compile(rf"(?<![^=,\[{{: ])(?:{_QUOTED})|.", re.DOTALL)
_TERM = re.compile(r"\s*([\w.-]+)\s*(>=|<=|!=|==|>|<|=)\s*(.*?)\s*", re.DOTALL)


def select(matrix: Matrix, only: Sequence[str], cells: Sequence[str]) -> Matrix:
    """The cells that match any of `only` and are any of `cells`, with their baselines."""
    if not only and not cells:
        return matrix
    picked = list(matrix.cells)
    if cells:
        named = _named(matrix, cells)
        picked = [cell for cell in picked if cell.key in named]
    if only:
        filters = [_filter(text, matrix) for text in only]
        picked = [cell for cell in picked if any(all(test(cell) for test in tests) for tests in filters)]
        if not picked:
            given = " ".join(f"--only {shlex.quote(text)}" for text in only)
            return matrix.subset((), f"{given} leaves no cell. Without it, `matrixrun plan` lists them.")
    return matrix.subset(with_baselines(picked, matrix))


def with_baselines(cells: Sequence[Cell], matrix: Matrix) -> set[str]:
    """The keys of these cells, of their baselines, and of theirs."""
    picked, by_key = list(cells), {cell.key: cell for cell in matrix.cells}
    kept = {cell.key for cell in picked}
    for cell in picked:
        if cell.baseline in by_key and cell.baseline not in kept:
            kept.add(cell.baseline)
            picked.append(by_key[cell.baseline])
    return kept


def _named(matrix: Matrix, names: Sequence[str]) -> set[str]:
    known: dict[str, list[str]] = {}
    for cell in matrix.cells:
        for name in (cell.id, cell.key):
            known.setdefault(name, []).append(cell.key)
    found = set()
    for name in names:
        terms = [each.strip() for each in _split(name)]
        spelling = name if name in known else ",".join(sorted(terms, key=lambda each: each.partition("=")[0]))
        if spelling not in known:
            raise ConfigError(
                f"--cell {shlex.quote(name)}", "no cell has this id", _nearest_id(terms, matrix)
            )
        found.update(known[spelling])
    return found


def _nearest_id(terms: Sequence[str], matrix: Matrix) -> str:
    if not matrix.cells:
        return "the matrix has no cells"
    # difflib over 100,000 ids would take minutes, so it only sees those with most terms in common.
    likely = sorted(matrix.cells, key=lambda cell: -sum(each in cell.key for each in terms))[:200]
    near = difflib.get_close_matches(",".join(terms)[:300], [cell.id[:300] for cell in likely], n=1, cutoff=0)
    whole = next(cell.id for cell in likely if cell.id[:300] == near[0])
    return f"did you mean {shlex.quote(whole)}? To pick by some axes only, use --only"


def _split(text: str) -> list[str]:
    """At the commas outside quotes and brackets."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def _filter(text: str, matrix: Matrix) -> list[Callable[[Cell], bool]]:
    where = f"--only {shlex.quote(text)}"
    terms: list[tuple[str, str, list[str]]] = []
    for part in _split(text):
        if found := _TERM.fullmatch(part):
            terms.append((found[1], found[2], [found[3]]))
        elif terms and terms[-1][1] in ("=", "==", "!="):
            terms[-1][2].append(part.strip())
        else:
            hint = "write conditions such as 'parallel.tp>=2,model=llava*', in quotes for the shell"
            raise ConfigError(where, f"{part.strip()!r} is not a condition", hint)
    return [_test(name, sign, values, matrix, where) for name, sign, values in terms]


def _test(name: str, sign: str, values: list[str], matrix: Matrix, where: str) -> Callable[[Cell], bool]:
    axes = {axis for cell in matrix.cells for axis in cell.axes}
    if name in HARDWARE_KEYS:
        raise ConfigError(where, f"{name} is not known until a cell is placed")
    if sign == "=" and re.match(r"[<>]\s*\d", values[0]):
        raise ConfigError(where, f"={values[0][0]} is not a comparison", "write >=, <=, > or <")
    items = [each for value in values if not value.startswith("{") for each in _alternatives(value)]
    ordered = sign not in ("=", "==", "!=")
    nodes = [SourceValue(sign + _unquoted(each), where) if ordered else _value(each, where) for each in items]
    expected = [read_condition(name, node, axes.__contains__, axes) for node in nodes]
    key = keys.find(name)
    may_be_misspelt = name not in axes and (not nodes or (key and key.is_open and None not in expected))
    if may_be_misspelt and matrix.cells and all(cell.value(name) is None for cell in matrix.cells):
        raise ConfigError(where, f"no cell has the key {name!r}", spelling_hint(name, axes))
    spelt = {f"{name}={value}" for value in values if value.startswith(("[", "{", "'", '"'))}

    def test(cell: Cell) -> bool:
        as_in_id = bool(spelt) and name in cell.axes and format_term(name, cell.axes[name]) in spelt
        return (as_in_id or value_matches(name, expected, cell.value(name))) != (sign == "!=")

    return test


def _alternatives(value: str) -> list[str]:
    is_list = value.startswith("[") and value.endswith("]")
    return [each.strip() for each in _split(value[1:-1])] if is_list else [value]


def _value(text: str, where: str) -> SourceValue:
    if re.fullmatch(_QUOTED, text, re.DOTALL):
        return SourceValue(_unquoted(text), where)
    return SourceValue(None if text == "null" else Unquoted(text), where, blank=not text)


def _unquoted(text: str) -> str:
    if not re.fullmatch(_QUOTED, text, re.DOTALL):
        return text
    try:
        return str(json.loads(text))
    except ValueError:
        return text[1:-1].replace(f"\\{text[0]}", text[0])
