"""Finds what is wrong with a cell's roles and nodes."""

from matrixrun.cell.driver import driver_traits
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.roles import cell_roles
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.roles import program_driver, roles_of

_PROGRAM_DRIVERS = ("command", "python")


def require_valid_roles(cell: Cell, config: CellConfig) -> None:
    """Raise WorkloadError unless the cell's drivers can run its parts."""
    roles = roles_of(config)
    if all(role.companion for role in roles):
        problem = "every role is a companion, so nothing would end the cell: one must do the work"
        raise WorkloadError(f"roles.{roles[-1].name}.companion", problem)
    for name, changes in config.roles.items():
        if changes.get("command") and changes.get("function"):
            raise WorkloadError(f"roles.{name}.function", f"role {name} has a command and a function")
    # A role with a program of its own runs beside any driver, which then has only one role to run.
    own = [role for role in roles if not program_driver(config.roles.get(role.name, {}))]
    traits = driver_traits(config.driver)
    if len(own) > 1 and "roles" not in traits.supports:
        problem = f"the driver {config.driver} runs in one role: give the others a `command` or a `function`"
        raise WorkloadError("roles", problem)
    if config.driver not in _PROGRAM_DRIVERS and all(role.companion for role in own):
        problem = (
            f"no role would run the driver {config.driver}: add one that is not a companion, as `main: {{}}`"
        )
        raise WorkloadError("roles", problem)
    for role in roles:
        if role.config.parallel.nodes > 1 and "nodes" not in driver_traits(role.config.driver).supports:
            raise WorkloadError("parallel.nodes", f"the driver {role.config.driver} runs on one node")
    for rule in cell.patches:
        if _layout(CellConfig(cell.config_with([rule]))) != _layout(config):
            problem = f"the workaround {rule} changes the cell's roles or nodes, which are fixed by then"
            raise WorkloadError("roles" if config.roles else "parallel.nodes", f"{problem}: use `adjust`")


def _layout(config: CellConfig) -> list[tuple[str, int, bool]]:
    return [(role.name, role.config.parallel.nodes, role.companion) for role in cell_roles(config)]
