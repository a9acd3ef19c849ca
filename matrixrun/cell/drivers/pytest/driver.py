"""The driver that runs one test, or one file of tests, with pytest in the cell's interpreter."""

from typing import TYPE_CHECKING

from matrixrun.cell.driver import Config, Driver, Metrics
from matrixrun.core.config import CellConfig
from matrixrun.core.pytest_result import PLANNED

if TYPE_CHECKING:
    from matrixrun.cell.drivers.pytest.runner import Runner

# The session of a warm start. It begins in the fork server's `preload`, and so ends before `run` is called.
_warm_runner: "Runner | None" = None


class Pytest(Driver):
    needs_model = False
    default_estimate = 30.0
    collects_tests = True

    def requires(self, config: Config) -> tuple[str, ...]:
        return ("pytest",)

    def variables(self, config: Config) -> dict[str, str]:
        # With the seed that planning had, parameters that come from a set are in the same order.
        planned = CellConfig(config).pytest.raw.get(PLANNED)
        return {"PYTHONHASHSEED": planned["hash_seed"]} if planned else {}

    def preload(self, config: Config) -> None:
        from matrixrun.cell.drivers.pytest.warm_start import WarmRunner

        global _warm_runner
        _warm_runner = WarmRunner(CellConfig(config))
        _warm_runner.run_session()

    def run(self, config: Config) -> Metrics:
        from matrixrun.cell.drivers.pytest.runner import Runner

        runner = _warm_runner
        if runner is None:
            runner = Runner(CellConfig(config))
            runner.run_session()
        runner.raise_unless_passed()
        return {}
