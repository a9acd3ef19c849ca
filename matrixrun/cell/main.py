"""Runs a cell's driver and sends its result. The node calls drivers only through this module."""

import json
import os
import sys
import traceback
from pathlib import Path

from matrixrun.cell import channel, debugger, parts
from matrixrun.cell.driver import Config, Failed, Metrics, Skip, driver_of, driver_traits
from matrixrun.core.cause import Cause
from matrixrun.core.config import CellConfig


def main() -> int:
    """Run the cell of MATRIXRUN_CELL. A failure is a traceback on standard error, and no result."""
    pid = os.getpid()
    channel.pin_path()
    metrics, skipped = {}, None
    try:
        config = json.loads(Path(os.environ["MATRIXRUN_CELL"]).read_bytes())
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
        debugger.post_mortem(error)
        status = error.code if isinstance(error, SystemExit) else None
        return status if isinstance(status, int) and 0 < status < 256 else 1
    # A child that the cell forked may return here too, and must not send its parent's result.
    if os.getpid() == pid:
        channel.send(channel.Result(metrics=metrics, skipped=skipped))
    return 0


def _run(config: Config) -> Metrics:
    view = CellConfig(config)
    if not driver_traits(view.driver).needs_model or parts.this_part().companion:
        return driver_of(config).run(config)
    from matrixrun.cell.workload import check_function, scoring

    # The user's functions are imported first, so that a misspelt name fails before the engine starts.
    check = check_function.prepare(view.workload) if view.workload.checks.get("function") else None
    score = scoring.prepare(view.workload) if view.workload.score else None
    metrics = driver_of(config).run(config)
    if check:
        check()
    return {**metrics, **score()} if score else metrics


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
