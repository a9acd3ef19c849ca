"""Renders the cells' resolved configs as YAML, for `--cfg job`."""

import json

import yaml

from matrixrun.core.cell import Cell
from matrixrun.core.masking import Secrets
from matrixrun.matrix.expand import Matrix

_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


def as_yaml(matrix: Matrix) -> str:
    """Return one document per cell, headed by its key. Durations are in seconds and sizes in bytes."""
    secrets = Secrets(cells=matrix.cells)
    return "---\n".join(_document(secrets.mask(cell)) for cell in matrix.cells)


def _document(cell: Cell) -> str:
    notes = [cell.key, *(f"rule {rule.name}: {rule.action} ({rule.link})" for rule in cell.rules)]
    notes += [f"under {name}: {json.dumps(patch)}" for name, patch in cell.patches.items()]
    comments = "".join(f"# {note if note.isprintable() else ascii(note)}\n" for note in notes)
    # The copy through JSON unshares the config's parts, which the dumper would otherwise write as anchors.
    config = json.loads(json.dumps(cell.config, ensure_ascii=False).encode(errors="replace"))
    return comments + yaml.dump(config, Dumper=_DUMPER, sort_keys=False, allow_unicode=True)
