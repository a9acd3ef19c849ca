"""Calls a function of the user's with the cell's config."""

import sys
from collections.abc import Awaitable
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from matrixrun.cell import channel
from matrixrun.cell.driver import Config, Driver, Failed, Metrics, Skip, resolve
from matrixrun.core.config import CellConfig

# Looked up, never imported: whoever raises one has imported its module already.
_SKIPS = (("unittest.case", "SkipTest"), ("_pytest.outcomes", "Skipped"))


class Attributes(dict[str, Any]):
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

    def run(self, config: Config) -> Metrics:
        try:
            _call(str(CellConfig(config).function), with_attributes(config))
        except BaseException as error:
            if any(isinstance(error, getattr(sys.modules.get(module), name, ())) for module, name in _SKIPS):
                raise Skip(str(error)) from None
            raise
        return {}


def with_attributes(value: Any) -> Any:
    if isinstance(value, dict):
        return Attributes({key: with_attributes(each) for key, each in value.items()})
    return [with_attributes(each) for each in value] if isinstance(value, list) else value


def _call(reference: str, config: Attributes) -> None:
    # Outside the `try`: a script that exits 0 while it is imported has not run the function.
    function = resolve(reference)
    channel.send(channel.PhaseStarted("run"))
    try:
        returned = function(config)
        if isinstance(returned, Awaitable):
            import asyncio

            returned = asyncio.run(_wait_for(returned))
    except SystemExit as exit_:
        if exit_.code in (None, 0):
            return
        if isinstance(exit_.code, int):
            raise
        cause = {"type": "SystemExit", "message": str(exit_.code), "kind": "bug"}
        raise Failed(f"SystemExit: {exit_.code}", cause) from None
    if isinstance(returned, GeneratorType | AsyncGeneratorType):
        raise TypeError(f"{reference} is a generator, so its body did not run: take out its `yield`")


async def _wait_for(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
