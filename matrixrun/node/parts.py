"""The agent's side of starting and ending the parts of an attempt together."""

import json
import queue
import time
from collections.abc import Callable
from pathlib import Path

from matrixrun.cell import parts
from matrixrun.cell.parts import PartAddress
from matrixrun.core.files import atomic_write
from matrixrun.node.messages import NodeSetup, TaskRequest
from matrixrun.node.part_messages import EndPart, PartReady, PartSpec, StartPart

_POLL_SECONDS = 0.2
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def end_file(setup: NodeSetup, task_id: int) -> str:
    """Return the file that holds the reason to end a part.

    Unlike a message, a file also reaches a supervisor that has yet to start.
    """
    return f"{setup.work}/{task_id}.end"


class PartBarrier:
    """Holds each part back until all parts of its attempt have their ports."""

    def __init__(
        self, setup: NodeSetup, send: Callable[[PartReady], None], is_abandoned: Callable[[], bool]
    ) -> None:
        self._setup, self._send, self._is_abandoned = setup, send, is_abandoned
        self._waiting: dict[int, queue.SimpleQueue[StartPart]] = {}  # By task id.

    def accept(self, request: StartPart | EndPart) -> None:
        if isinstance(request, EndPart):
            with atomic_write(Path(end_file(self._setup, request.id))) as file:
                file.write(request.reason.encode())
        elif waiting := self._waiting.get(request.id):
            waiting.put(request)

    def wait(self, request: TaskRequest, first_port: int) -> dict[str, str] | None:
        """Return the variables that tell the part about the others, or None if it is not to start."""
        part = request.part
        address = PartAddress(
            role=part.role,
            rank=part.rank,
            nodes=part.nodes,
            host=self._setup.address if part.spans_nodes else parts.LOOPBACK,
            port=first_port,
            companion=part.companion,
        )
        start = self._exchange(request.id, address) if part.count > 1 else StartPart(request.id, [address])
        if start is None:
            return None
        return {**_part_variables(part, start), **self._network_variables(address.host)}

    def _exchange(self, task_id: int, address: PartAddress) -> StartPart | None:
        waiting = self._waiting[task_id] = queue.SimpleQueue()
        self._send(PartReady(task_id, address, time.time()))
        try:
            while not (self._is_abandoned() or Path(end_file(self._setup, task_id)).exists()):
                try:
                    return waiting.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    continue
            return None
        finally:
            del self._waiting[task_id]

    def _network_variables(self, host: str) -> dict[str, str]:
        """Replace the settings that keep every other cell on loopback. The node's own choice is kept."""
        if host == parts.LOOPBACK:
            return {}
        setup = self._setup
        interfaces = {name: setup.environ.get(name, setup.interface) for name in _INTERFACE_VARIABLES}
        return {"VLLM_HOST_IP": host, **interfaces}


def _part_variables(part: PartSpec, start: StartPart) -> dict[str, str]:
    first_parts = {address.role: address for address in start.addresses if address.rank == 0}
    master = first_parts[part.role] if part.nodes > 1 else start.addresses[0]
    variables = {
        "MATRIXRUN_ROLE": part.role,
        "MATRIXRUN_NODE_RANK": str(part.rank),
        "MATRIXRUN_NODES": str(part.nodes),
        "MATRIXRUN_HOST": start.addresses[part.index].host,
        "MASTER_ADDR": master.host,
        "MASTER_PORT": str(master.master_port),
        parts.PARTS_VARIABLE: json.dumps([vars(address) for address in start.addresses]),
        parts.INDEX_VARIABLE: str(part.index),
        parts.TOKEN_VARIABLE: start.token,
    }
    for role, address in first_parts.items():
        variables[f"MATRIXRUN_{role.upper()}_HOST"] = address.host
        variables[f"MATRIXRUN_{role.upper()}_PORT"] = str(address.port)
    if part.nodes > 1:
        # torchrun takes the defaults of its flags from these.
        variables |= {
            "PET_NNODES": str(part.nodes),
            "PET_NODE_RANK": str(part.rank),
            "PET_MASTER_ADDR": master.host,
            "PET_MASTER_PORT": str(master.master_port),
        }
    return variables
