"""Finds a cell's roles through its driver."""

from collections.abc import Sequence

from matrixrun.cell.driver import driver_traits
from matrixrun.core.config import CellConfig
from matrixrun.core.roles import Role


def cell_roles(config: CellConfig) -> Sequence[Role]:
    return driver_traits(config.driver).roles(config)


def leading_role(roles: Sequence[Role]) -> Role:
    """Return the role whose first part gives the attempt its phases, its answers and its metrics."""
    working = [role for role in roles if not role.companion]
    return next((role for role in working if driver_traits(role.config.driver).needs_model), working[0])


def is_companion(role: Role, rank: int, leading: Role) -> bool:
    """Whether this part only serves the others. Only one of a model's parts sends the workload."""
    leads = role.name == leading.name and rank == 0
    return role.companion or (driver_traits(role.config.driver).needs_model and not leads)
