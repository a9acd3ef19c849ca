"""Keeps a Ray that starts in this process on loopback, and away from cloud metadata addresses.

Ray offers no setting for the second: its dashboard process asks those addresses even with the dashboard
and usage statistics turned off. This file is also the `sitecustomize` of every Python in a cell, so it
imports next to nothing, and runs on old versions too.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def _no_unasked_dashboard(module: Any) -> None:
    start = module.Node.start_api_server

    def start_if_asked(node: Any, **options: Any) -> None:
        if options.get("include_dashboard"):
            start(node, **options)

    module.Node.start_api_server = start_if_asked


def _no_metadata_requests(module: Any) -> None:
    module.get_cloud_from_metadata_requests = lambda: "unknown"


def _reuse_flashinfer_kernels(module: Any) -> None:
    from matrixrun.cell.flashinfer_patches import reuse_built_kernels

    reuse_built_kernels(module)


_PATCHES: dict[str, Callable[[Any], None]] = {
    "ray._private.node": _no_unasked_dashboard,
    "ray._common.usage.usage_lib": _no_metadata_requests,
    "ray._private.usage.usage_lib": _no_metadata_requests,
    "flashinfer.jit.cpp_ext": _reuse_flashinfer_kernels,
}


class _Patcher:
    """Patches each of those modules as soon as it has been imported."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in _PATCHES:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                _PATCHES[name](module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def isolate_ray() -> None:
    if any(type(finder).__name__ == _Patcher.__name__ for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Patcher())
    for name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[name](sys.modules[name])


def _run_hidden_sitecustomize() -> None:
    """Python runs only the first one that it finds, and the environment may have its own."""
    from importlib.machinery import PathFinder

    here = __file__.rpartition("/")[0]
    later = sys.path[sys.path.index(here) + 1 :] if here in sys.path else []
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        module = type(sys)("sitecustomize")
        module.__file__ = spec.origin
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    isolate_ray()
    _run_hidden_sitecustomize()
