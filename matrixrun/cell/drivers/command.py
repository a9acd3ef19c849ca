"""The driver of cells that run a command. It has only traits, because the node starts the command itself."""

from matrixrun.cell.driver import Driver


class Command(Driver):
    needs_model = False
    required_key = "command"
    default_estimate = 10.0
    supports_warm_start = False
    runs_command = True
    supports = ("nodes", "roles")
