"""Runs one test, or one file of tests, with pytest in the cell's own interpreter."""

import json
from pathlib import Path

from matrixrun.cell.driver import Config, Driver, Metrics
from matrixrun.core.config import CellConfig


class Pytest(Driver):
    needs_model = False
    default_estimate = 30.0
    supports_warm_start = False
    collects_tests = True

    def requires(self, config: Config) -> tuple[str, ...]:
        return ("pytest",)

    def run(self, config: Config) -> Metrics:
        from matrixrun.cell.drivers.pytest.plugins import Runner

        cell = CellConfig(config)
        runner = Runner(config)
        # What pytest held back would be silence to the watchdog, and lost if the test hangs.
        live = ["--capture=no", "-o", "log_cli=true"]
        runner.conclude(runner.main([runner.target, *live, *cell.pytest.args]))
        return {}


def collect(answer: str, *arguments: str) -> int:
    """Write the tests that these arguments select to the file `answer`. Returns pytest's exit status."""
    from matrixrun.cell.drivers.pytest.plugins import Collector

    collector = Collector()
    status = collector.main(["--collect-only", "--quiet", "--quiet", *arguments])
    Path(answer).write_text(json.dumps({"tests": collector.tests, "unread": collector.unread}))
    return status
