"""The traits that drivers declare, and what it takes to add a built-in driver."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from cell_runner import ROOT

from matrixrun.cell.driver import BadDriver, Driver, driver_of, driver_traits

NEW_DRIVER = """
from matrixrun.cell.driver import Driver
from matrixrun.cell.mistakes import WorkloadError


class Greeter(Driver):
    needs_model = False
    required_key = "vars.name"
    default_estimate = 7.0

    def validate(self, config):
        if config["vars"]["name"] == "nobody":
            raise WorkloadError("vars.name", "it must be a person")

    def preload(self, config):
        Greeter.greeting = "Hello"

    def run(self, config):
        print(f"{self.greeting}, {config['vars']['name']}!")
        return {}
"""


@pytest.fixture(scope="module")
def run_with_new_driver(tmp_path_factory):
    """Run the command line from a copy of the package that has one more file and one more line."""
    folder = tmp_path_factory.mktemp("source")
    cell = shutil.copytree(ROOT / "matrixrun", folder / "matrixrun") / "cell"
    for name in ("conf", "suites"):
        (folder / name).symlink_to(ROOT / name)
    (cell / "drivers" / "greeter.py").write_text(NEW_DRIVER)
    registry, line = cell / "driver.py", '"greeter": "matrixrun.cell.drivers.greeter:Greeter",\n'
    registry.write_text(registry.read_text().replace("BUILT_IN = {\n", "BUILT_IN = {\n" + line))

    def run(cwd, *arguments):
        command = [sys.executable, "-m", "matrixrun", *arguments, "driver=greeter"]
        env = {**os.environ, "PYTHONPATH": str(folder)}
        return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)

    return run


def test_a_new_driver_without_a_model_is_booked_no_gpu_on_cuda(run_with_new_driver, tmp_path):
    done = run_with_new_driver(tmp_path, "plan", "--json", "vars.name=Ada", "device=cuda", "cluster=h100_x8")
    assert done.returncode == 0, done.stderr
    (cell,) = json.loads(done.stdout)["cells"]
    assert (cell["skip"], cell["resources"]["gpus"], cell["end"]) == (None, 0, 7.0)


@pytest.mark.parametrize(
    ("override", "message"), [("vars.other=1", "has no vars.name"), ("vars.name=nobody", "must be a person")]
)
def test_a_new_drivers_cells_are_validated(run_with_new_driver, tmp_path, override, message):
    done = run_with_new_driver(tmp_path, "plan", override, "device=cpu")
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.ray
def test_a_new_driver_is_preloaded_and_run(run_with_new_driver, tmp_path):
    done = run_with_new_driver(tmp_path, "run", "vars.name=Ada", "device=cpu", "reports.dir=out")
    assert done.returncode == 0, done.stdout + done.stderr
    (log,) = tmp_path.glob("out/cells/*/*.log")
    assert "Hello, Ada!" in log.read_text()


def test_a_driver_that_is_not_installed_has_the_default_traits_but_cannot_run():
    assert driver_traits("uninstalled") is Driver
    with pytest.raises(BadDriver, match="no driver named 'uninstalled'"):
        driver_of({"driver": "uninstalled"})
