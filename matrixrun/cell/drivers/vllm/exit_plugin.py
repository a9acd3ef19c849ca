"""A vLLM plugin that skips the garbage collection of a process that is about to exit.

At shutdown each process of vLLM calls `gc.unfreeze` and collects its whole heap, and a spawned interpreter
collects it again at exit. That takes seconds for each process, and frees only what the exit frees anyway.
After 5 s vLLM kills what is left, with code that fails if a worker exits at that moment.

This file is imported from a copy in the attempt's temp folder, so it imports nothing of matrixrun.
"""

import gc
from pathlib import Path

MARKER = "stopping"


def register(folder: Path = Path(__file__).parent) -> None:
    """Make `gc.unfreeze` freeze the heap once the marker file is in `folder`. Until then nothing changes.

    Doing nothing would not be enough, since a worker on a CPU has never frozen its heap.
    """
    unfreeze = gc.unfreeze
    gc.unfreeze = lambda: gc.freeze() if (folder / MARKER).exists() else unfreeze()
