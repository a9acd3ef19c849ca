"""The entry point of a task that starts in a new interpreter: `python -m matrixrun.node.entry TASK`."""

import sys
from importlib.util import find_spec

from matrixrun.cell import channel
from matrixrun.cell import main as cell
from matrixrun.core.cause import Cause
from matrixrun.node.versions import import_path, installed_versions

INSTALL_HINT = (
    "Install it where the cells run: `pip install '.[vllm]'` in matrixrun's checkout, or `pip install vllm`."
    " Without an NVIDIA GPU, `make setup` there installs a CPU build."
)
_NIXL_HINT = "Install it where the cells run, with `pip install nixl`, or choose another `kv_connector`."


def missing_modules(modules: tuple[str, ...]) -> list[str]:
    return [module for module in modules if find_spec(module) is None]


def main(task: str) -> int:
    channel.pin_path()
    config = channel.read_config()
    if task == "environment":
        channel.send(channel.Result(versions=installed_versions(import_path()), import_path=import_path()))
    elif missing := missing_modules(cell.requires(config)):
        hint = _NIXL_HINT if missing[0] == "nixl" else INSTALL_HINT
        message = f"No module named {missing[0]!r} in {sys.executable}. {hint}"
        cause = Cause(type="ModuleNotFoundError", message=message, kind="dependency")
        channel.send(channel.Result(cause=cause))
        return 1
    elif task == "download":
        cell.fetch(config)
        channel.send(channel.Result())
    else:
        return cell.main()
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv.pop(1)))
