"""Runs a cell's driver and sends its result. The node calls drivers only through this module."""

import os
import sys
import traceback
from collections.abc import Callable

from matrixrun.cell import channel, debugger, next_cell, parts
from matrixrun.cell.driver import Config, Failed, Metrics, Skip, driver_of, driver_traits
from matrixrun.core.cause import Cause
from matrixrun.core.config import CellConfig


def main() -> int:
    """Run the cell of MATRIXRUN_CELL. A failure is a traceback on standard error, and no result."""
    pid = os.getpid()
    channel.pin_path()
    metrics, skipped = {}, None
    try:
        config = channel.read_config()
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
    if not driver_traits(CellConfig(config).driver).needs_model or parts.this_part().companion:
        return driver_of(config).run(config)
    # The variable is removed, or a run of matrixrun inside this cell would inherit it.
    if pipe := os.environ.pop(next_cell.PIPE_VARIABLE, None):
        return _run_on_shared_engine(config, pipe)
    judge = _prepare_judging(config)
    return judge(driver_of(config).run(config))


def _run_on_shared_engine(config: Config, pipe: str) -> Metrics:
    """Run this cell and those that follow it on one engine. Return the metrics of the last."""
    from matrixrun.cell.model_driver import ModelDriver

    driver, judge = driver_of(config), _prepare_judging(config)
    assert isinstance(driver, ModelDriver)
    latest: Metrics = {}

    def after_workload(metrics: Metrics) -> next_cell.NextCell | None:
        nonlocal judge, latest
        latest = judge(metrics)
        if following := next_cell.wait(pipe, latest):
            judge = _prepare_judging(following.config)
        return following

    driver.run_cells(config, after_workload)
    return latest


def _prepare_judging(config: Config) -> Callable[[Metrics], Metrics]:
    """Return a function that checks and scores the stored answers, and adds the score to the metrics."""
    from matrixrun.cell.workload import check_function, scoring

    # The user's functions are imported first, so that a misspelt name fails before the engine starts.
    workload = CellConfig(config).workload
    check = check_function.prepare(workload) if workload.checks.get("function") else None
    score = scoring.prepare(workload) if workload.score else None

    def judge(metrics: Metrics) -> Metrics:
        if check:
            check()
        return {**metrics, **score()} if score else metrics

    return judge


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
