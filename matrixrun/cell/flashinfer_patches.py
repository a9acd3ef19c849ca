"""Lets FlashInfer use the kernels in a compile cache that was copied from another path.

FlashInfer leaves it to ninja to decide what is up to date. ninja compares hashes of its commands, which hold
absolute paths, so it would build every kernel again, for minutes.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any


def reuse_built_kernels(cpp_ext: Any) -> None:
    """Patch `flashinfer.jit.cpp_ext` to skip ninja for a library that is newer than its generated inputs.

    FlashInfer rewrites those inputs only when their content changes. Its own sources need no check, since
    another version of them gets another compile cache.
    """
    run_ninja = getattr(cpp_ext, "run_ninja", None)
    if run_ninja is None or "MATRIXRUN_CELL" not in os.environ:
        return

    def run_unless_built(workdir: Path, ninja_file: Path, *arguments: Any, **options: Any) -> None:
        if not _is_built(ninja_file):
            run_ninja(workdir, ninja_file, *arguments, **options)

    cpp_ext.run_ninja = run_unless_built


def _is_built(ninja_file: Path) -> bool:
    name, workspace = ninja_file.parent.name, ninja_file.parents[2]
    library = ninja_file.with_name(f"{name}.so")
    # Only a library that is older than the attempt can have come from the store.
    if not library.exists() or library.stat().st_mtime >= Path(os.environ["MATRIXRUN_CELL"]).stat().st_mtime:
        return False
    inputs = [ninja_file, *(path for path in (workspace / "generated" / name).rglob("*") if path.is_file())]
    return all(path.stat().st_mtime <= library.stat().st_mtime for path in inputs)
