"""Starts pytest with the user's own arguments, in the same way for planning and for a cell."""

import gc
import io
import os
import sys
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from matrixrun.cell.drivers.pytest.listing import Listing

Wrapper = Generator[None, Any, None]

# Options are set after parsing, since an argument of a plugin that is turned off would be a usage error.
_OPTIONS = {
    # Captured output would look like silence to the watchdog, and would be lost if the test hangs.
    "capture": "no",
    "color": "no",
    # `-x` would let a known failure hide the rest of its file.
    "maxfail": 0,
    "continue_on_collection_errors": True,
    # Each cell would empty this folder while others use it. The attempt's temp folder takes its place.
    "basetemp": None,
    # An xdist worker would run the test without this plugin.
    "numprocesses": 0,
    "dist": "no",
    "distload": False,
    "tx": [],
}
# With Python's own thresholds, garbage collection takes a fifth of the time to import torch and Transformers.
_IMPORT_THRESHOLDS = (100_000, 100, 100)


class SessionPlugin:
    """Overrides the options that would break a cell, and lists what pytest collects."""

    def __init__(self) -> None:
        self.options = dict(_OPTIONS)
        self.listing = Listing(Path.cwd())
        self.would_capture = False
        self._thresholds = gc.get_threshold()

    def main(self, arguments: Sequence[str], *plugins: object) -> int:
        sys.argv[:] = [str(Path(pytest.__file__).with_name("__main__.py")), *arguments]
        gc.set_threshold(*_IMPORT_THRESHOLDS)
        return int(pytest.main(list(arguments), plugins=[self, self.listing, *plugins]))

    def pytest_collection_finish(self) -> None:
        if gc.get_threshold() == _IMPORT_THRESHOLDS:  # A conftest.py may have set its own.
            gc.set_threshold(*self._thresholds)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Wrapper:
        self.would_capture = getattr(early_config.known_args_namespace, "capture", "no") != "no"
        for stream in (sys.stdout, sys.stderr) if self.would_capture else ():
            if isinstance(stream, io.TextIOWrapper):  # A capture accepts any text.
                stream.reconfigure(encoding="utf-8", errors="replace")
        self._override(early_config.known_args_namespace)
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Wrapper:
        self._override(config.option)
        yield

    def _override(self, options: object) -> None:
        for name, value in self.options.items():
            if hasattr(options, name):
                setattr(options, name, value)


def leave_cache_unchanged(config: pytest.Config) -> None:
    """Keep the session from recording its failures, from which `--lf` would select other tests next time."""
    for name in ("lfplugin", "nfplugin", "stepwiseplugin"):
        if plugin := config.pluginmanager.get_plugin(name):
            config.pluginmanager.unregister(plugin)


def move_junit_file(config: pytest.Config, folder: str | None) -> None:
    """Write the file of `--junitxml` into this folder, or nowhere. It would claim to be the whole suite's."""
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__name__ == "LogXML":
            writer: Any = plugin
            writer.logfile = str(Path(folder, Path(writer.logfile).name)) if folder else os.devnull
