"""The driver that calls a user's function with the cell's config."""

import sys
from collections.abc import Awaitable
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from matrixrun.cell import channel
from matrixrun.cell.driver import Config, Driver, Failed, Metrics, Skip, resolve
from matrixrun.core.config import CellConfig

# The classes are looked up in `sys.modules`, because code that raises one has already imported its module.
_SKIP_TYPES = (("unittest.case", "SkipTest"), ("_pytest.outcomes", "Skipped"))


class AttributeDict(dict[str, Any]):
    """A dict whose keys also read as attributes: `config.parallel.tp`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the config has no key {name!r} here, only: {', '.join(self) or 'none'}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class Python(Driver):
    needs_model = False
    required_key = "function"
    default_estimate = 10.0
    supports = ("nodes", "roles")

    def run(self, config: Config) -> Metrics:
        try:
            _call(str(CellConfig(config).function), with_attributes(config))
        except BaseException as error:
            if _is_skip(error):
                raise Skip(str(error)) from None
            raise
        return {}


def with_attributes(value: Any) -> Any:
    """Return a deep copy in which every dict is an `AttributeDict`."""
    if isinstance(value, dict):
        return AttributeDict({key: with_attributes(item) for key, item in value.items()})
    return [with_attributes(item) for item in value] if isinstance(value, list) else value


def _is_skip(error: BaseException) -> bool:
    return any(isinstance(error, getattr(sys.modules.get(module), name, ())) for module, name in _SKIP_TYPES)


def _call(reference: str, config: AttributeDict) -> None:
    # The import is outside the `try`, because a script that exits 0 on import has not run the function.
    function = resolve(reference)
    channel.send(channel.PhaseStarted("run"))
    try:
        returned = function(config)
        if isinstance(returned, Awaitable):
            import asyncio

            returned = asyncio.run(_await(returned))
    except SystemExit as error:
        if error.code in (None, 0):
            return
        if isinstance(error.code, int):
            raise
        cause = {"type": "SystemExit", "message": str(error.code), "kind": "bug"}
        raise Failed(f"SystemExit: {error.code}", cause) from None
    if isinstance(returned, GeneratorType | AsyncGeneratorType):
        raise TypeError(f"{reference} is a generator, so its body did not run: remove its `yield`")


async def _await(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
