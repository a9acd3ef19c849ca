"""Makes the processes of a vLLM engine exit quickly, whether they were forked or spawned."""

import gc
import shutil
from collections.abc import Callable

from matrixrun.cell.drivers.vllm import exit_plugin
from matrixrun.cell.temporary_package import add_package

_PLUGIN = "matrixrun_vllm_exit"


def prepare() -> Callable[[], None]:
    """Call before the engine starts. Call the returned function just before the engine shuts down."""
    # A fork inherits the patch from this process, and a new interpreter loads it as a plugin.
    folder = add_package(_PLUGIN, "1", f"[vllm.general_plugins]\n{_PLUGIN} = {_PLUGIN}:register\n")
    shutil.copyfile(exit_plugin.__file__, folder / f"{_PLUGIN}.py")
    exit_plugin.register(folder)

    def skip_collection() -> None:
        (folder / exit_plugin.MARKER).touch()
        gc.freeze()

    return skip_collection
