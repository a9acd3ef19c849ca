"""The driver that runs one test, or one file of tests, with pytest in the cell's interpreter."""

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
        from matrixrun.cell.drivers.pytest.plugins import RunnerPlugin

        cell = CellConfig(config)
        runner = RunnerPlugin(config)
        # Captured output would look like silence to the watchdog, and would be lost if the test hangs.
        live = ["--capture=no", "-o", "log_cli=true"]
        runner.raise_unless_passed(runner.main([runner.target, *live, *cell.pytest.args]))
        return {}


def collect(result_file: str, *arguments: str) -> int:
    """Write the tests that these arguments select to `result_file`. Return pytest's exit status."""
    from matrixrun.cell.drivers.pytest.plugins import CollectorPlugin

    collector = CollectorPlugin()
    status = collector.main(["--collect-only", "--quiet", "--quiet", *arguments])
    Path(result_file).write_text(json.dumps({"tests": collector.tests, "uncollected": collector.uncollected}))
    return status
