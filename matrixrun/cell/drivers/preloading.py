"""Imports modules in a fork server without initialising CUDA, which its forks could not use."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, NoReturn

# When it is imported, FlashInfer asks CUDA for the GPUs and fixes the path of its compile cache.
_ONLY_IN_ATTEMPTS = ("flashinfer",)


class _LeftToAttempt(BaseException):
    """Ends an import. It is no Exception, which a module could catch and remember as a missing feature."""


def import_without_cuda(*names: str) -> None:
    """Import each module that can be. An attempt imports the others itself, and reports their errors."""
    import torch

    finder, initialise = _Finder(), torch.cuda._lazy_init
    refusing = True

    # A module may keep this function, so it must work in the forks.
    def initialise_later() -> None:
        _refuse() if refusing else initialise()

    sys.meta_path.insert(0, finder)
    torch.cuda._lazy_init = initialise_later
    try:
        for name in names:
            with suppress(Exception, _LeftToAttempt):
                importlib.import_module(name)
    finally:
        refusing, torch.cuda._lazy_init = False, initialise
        sys.meta_path.remove(finder)


def _refuse(*arguments: Any) -> NoReturn:
    raise _LeftToAttempt


class _Finder:
    """Lets a module find out that FlashInfer is installed, and not import it."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _ONLY_IN_ATTEMPTS else None
        if spec and spec.loader:
            spec.loader.exec_module = _refuse  # type: ignore[method-assign, assignment]
        return spec
