"""A vLLM plugin that skips the garbage collection of a process that is about to exit.

vLLM freezes its heap once it has started. At shutdown each process unfreezes the heap and collects it, and
the interpreter then collects it again at exit. That takes seconds for each process, and frees only what the
exit frees anyway. After 5 s vLLM kills what is left, with code that fails if a worker exits at that moment.

This file is imported from a copy in the attempt's temp folder, so it imports nothing of matrixrun.
"""

import gc
from pathlib import Path

MARKER = "stopping"


def register(folder: Path = Path(__file__).parent) -> None:
    """Make `gc.unfreeze` do nothing once the marker file is in `folder`. Until then nothing changes."""
    unfreeze = gc.unfreeze
    gc.unfreeze = lambda: None if (folder / MARKER).exists() else unfreeze()
