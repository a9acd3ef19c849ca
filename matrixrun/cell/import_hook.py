"""An import hook that patches Ray, FlashInfer and vLLM's Ray executor as soon as they are imported.

This file is the `sitecustomize` of every Python that a cell starts, whatever its version. It therefore
imports next to nothing, and it and the patch files use no recent syntax.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# For each module to patch: a module of this package, and the function in it that takes the module.
_PATCHES = {
    "ray": ("ray_patches", "block_metadata_requests"),
    "flashinfer.jit.cpp_ext": ("flashinfer_patches", "reuse_built_kernels"),
    # A worker of this executor opens its store before vLLM has loaded any plugin.
    "vllm.v1.executor.ray_executor_v2": ("drivers.vllm.store_plugin", "register_on_import"),
}


def install() -> None:
    """Patch the modules that are already imported, and the others when they are."""
    # The names are compared because this file may be loaded twice, once as `sitecustomize`.
    if any(type(finder).__name__ == _PatchingFinder.__name__ for finder in sys.meta_path):
        return
    for name in _PATCHES.keys() & sys.modules.keys():
        _patch(sys.modules[name])
    sys.meta_path.insert(0, _PatchingFinder())


class _PatchingFinder:
    """Lets the other finders locate a module, and makes its loader patch the module after running it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _PATCHES:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                # Some loaders serve many modules.
                if module.__name__ == name:
                    _patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _patch(module: ModuleType) -> None:
    """Load the patch file by its path, since a cell may change `sys.path` or be too old for the package."""
    from importlib.machinery import SourceFileLoader

    file, function = _PATCHES[module.__name__]
    folder = os.path.realpath(__file__).rpartition("/")[0]
    patches = type(sys)(f"matrixrun.cell.{file}")
    SourceFileLoader(patches.__name__, f"{folder}/{file.replace('.', '/')}.py").exec_module(patches)
    getattr(patches, function)(module)


def _run_shadowed_sitecustomize() -> None:
    """Run the environment's own `sitecustomize`, if any. Python runs only the first one that it finds."""
    from importlib.machinery import PathFinder

    folder = __file__.rpartition("/")[0]
    later = sys.path[sys.path.index(folder) + 1 :] if folder in sys.path else []
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        module = type(sys)("sitecustomize")
        module.__file__ = spec.origin
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    install()
    _run_shadowed_sitecustomize()
