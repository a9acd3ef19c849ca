"""The node's way into a cell. Everything here runs in the cell's own interpreter."""

import json
import os
import sys
import traceback

from matrixrun.cell import channel
from matrixrun.cell.driver import Config, Failed, Metrics, Skip, driver_of, driver_traits
from matrixrun.core.cause import Cause


def main() -> int:
    """Run the cell of MATRIXRUN_CELL. A failure is a traceback on standard error, and no result."""
    pid = os.getpid()
    metrics, skipped = {}, None
    try:
        with open(os.environ["MATRIXRUN_CELL"], "rb") as file:  # noqa: PTH123 (pathlib is slow to import)
            config = json.load(file)
        metrics = _run(config)
    except Skip as skip:
        skipped = str(skip) or "the cell skipped itself"
    except Failed as failure:
        print(failure, file=sys.stderr, flush=True)
        if failure.cause:
            channel.send(channel.Result(cause=Cause(**failure.cause)))
        return 1
    except BaseException as error:
        traceback.print_exc()
        sys.stderr.flush()
        status = error.code if isinstance(error, SystemExit) else None
        return status if isinstance(status, int) and 0 < status < 256 else 1
    # A child that the cell forked may return here too, and must not pass in its parent's name.
    if os.getpid() == pid:
        channel.send(channel.Result(metrics=metrics, skipped=skipped))
    return 0


def _run(config: Config) -> Metrics:
    if not driver_traits(config["driver"]).needs_model or not config["workload"]["checks"].get("function"):
        return driver_of(config).run(config)
    from matrixrun.cell.workload import check_function
    from matrixrun.core.config import CellConfig

    # Found first, so that a misspelt name costs no engine start.
    check = check_function.prepare(CellConfig(config).workload)
    metrics = driver_of(config).run(config)
    check()
    return metrics


def preload(config: Config) -> None:
    driver_of(config).preload(config)


def variables(config: Config) -> dict[str, str]:
    return driver_of(config).variables(config)


def requires(config: Config) -> tuple[str, ...]:
    return driver_of(config).requires(config)


def fetch(config: Config) -> None:
    driver_of(config).fetch(config)


def fetch_key(config: Config) -> str | None:
    return driver_of(config).fetch_key(config)
