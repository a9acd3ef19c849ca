"""Writes a small project and expands it, as the command line would."""

import textwrap

import pytest

from matrixrun.config.load import load
from matrixrun.core.errors import ConfigError
from matrixrun.matrix.expand import expand

COMMAND = "set: {command: [echo]}\n"


class Project:
    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return path

    def request(self, *overrides, multirun=True, config_dirs=()):
        return load(overrides, multirun=multirun, config_dirs=config_dirs, cwd=self.folder)

    def matrix(self, suite, *overrides, device="cpu", **options):
        self.write("suites/s.yaml", suite)
        return expand(self.request("suite=s", *overrides, **options), device)

    def cells(self, suite, *overrides, **options):
        return {cell.id: cell for cell in self.matrix(suite, *overrides, **options).cells}

    def cell(self, suite, *overrides, **options):
        (cell,) = self.matrix(suite, *overrides, **options).cells
        return cell

    def error(self, suite, *overrides, **options):
        with pytest.raises(ConfigError) as caught:
            self.matrix(suite, *overrides, **options)
        return str(caught.value)
