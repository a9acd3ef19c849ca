"""The servers of a cell's other roles, which the part that sends the workload must wait for."""

from collections.abc import Sequence

from matrixrun.cell import parts
from matrixrun.cell.drivers.openai.server import Server, local_address, replica_ports
from matrixrun.core.config import CellConfig
from matrixrun.core.roles import Role, roles_of

# The sections of a role's config that say how its servers are reached.
_SECTIONS = ("parallel", "server")


def spell_out(roles: Sequence[Role]) -> list[Role]:
    """Return the roles with those sections in full under `roles`, where `server_roles` reads them.

    A part has only its own role's config, from which the other roles would inherit the wrong values.
    """
    written = roles[0].config.roles
    if not written:
        return list(roles)
    full = {
        role.name: {**written[role.name], **{name: role.config.raw[name] for name in _SECTIONS}}
        for role in roles
    }
    return [role._replace(config=CellConfig({**role.config.raw, "roles": full})) for role in roles]


def server_roles(config: CellConfig) -> list[Role]:
    """Return the roles that have this config's driver, and so run servers. The others run commands."""
    return [role for role in roles_of(config) if role.config.driver == config.driver]


def servers_of(role: Role, api_key: str | None) -> list[Server]:
    """Return the server of each of a role's replicas. Only a role's first node answers requests."""
    first = parts.of_role(role.name)[0]
    ports = replica_ports(first.port, role.config.parallel.max_replicas)
    return [Server(local_address(port, api_key, first.host), role=role.name) for port in ports]
