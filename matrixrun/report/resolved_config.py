"""Renders the cells' resolved configs as YAML, for `--cfg job`."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from matrixrun.core.cell import Cell, lookup
from matrixrun.core.masking import Secrets
from matrixrun.matrix.expand import Matrix
from matrixrun.matrix.origins import Origins

_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_BEFORE_LINE_BREAK = re.compile("(?=[\n\x85\u2028\u2029])")


def as_yaml(matrix: Matrix, origins: Mapping[str, Origins] | None = None) -> str:
    """Return one document per cell, headed by its key. Durations are in seconds and sizes in bytes."""
    secrets = Secrets(cells=matrix.cells)
    return "---\n".join(_document(secrets.mask(cell), (origins or {}).get(cell.key)) for cell in matrix.cells)


def _document(cell: Cell, origins: Origins | None) -> str:
    notes = [cell.key, *(f"rule {rule.name}: {rule.action} ({rule.link})" for rule in cell.rules)]
    notes += [f"under {name}: {json.dumps(patch)}" for name, patch in cell.patches.items()]
    comments = "".join(f"{_comment(note)}\n" for note in notes)
    # The copy through JSON unshares the config's parts, which the dumper would otherwise write as anchors.
    config = json.loads(json.dumps(cell.config, ensure_ascii=False).encode(errors="replace"))
    text = yaml.dump(config, Dumper=_DUMPER, sort_keys=False, allow_unicode=True)
    if origins is None:
        return comments + text
    lines = _BEFORE_LINE_BREAK.split(text)
    for key, line in _value_lines(yaml.compose(text, Loader=_LOADER)):
        if origin := _origin(cell, key, origins):
            lines[line] += f"  {_comment(origin)}"
    return comments + "".join(lines)


def _comment(text: str) -> str:
    return f"# {text if text.isprintable() else ascii(text)}"


def _value_lines(mapping: Any, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yield each dotted key, with the line that a comment on its value can follow."""
    for key, value in mapping.value:
        if isinstance(value, yaml.MappingNode) and value.value:
            yield from _value_lines(value, f"{prefix}{key.value}.")
        else:
            yield prefix + key.value, (value if isinstance(value, yaml.ScalarNode) else key).end_mark.line


def _origin(cell: Cell, key: str, origins: Origins) -> str | None:
    if key in cell.inferred:
        return "the model's files"
    for name, patch in cell.patches.items():
        if key in patch and patch[key] == lookup(cell.config, key):
            return f"workaround {name}"
    return origins.find(key)
