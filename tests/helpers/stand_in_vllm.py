"""Installs the driver `stand_in`, which is `vllm_serve` with another module as vLLM's command line."""

DRIVER = """
from matrixrun.cell.drivers.vllm.serve import VllmServe


class StandIn(VllmServe):
    def requires(self, config):
        return ()

    def preload(self, config):
        import sys, command

        sys.modules["vllm.entrypoints.cli.main"] = command
"""


def install(project, command):
    """Write the driver and the module `command` to the folder `site`, and return the run's variables."""
    project.write("site/command.py", command)
    project.write("site/stand_in.py", DRIVER)
    project.write("site/stand_in-1.dist-info/METADATA", "Name: stand_in\nVersion: 1\n")
    project.write(
        "site/stand_in-1.dist-info/entry_points.txt", "[matrixrun.drivers]\nstand_in=stand_in:StandIn"
    )
    return {"PYTHONPATH": str(project.path / "site")}
