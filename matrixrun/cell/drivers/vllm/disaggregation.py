"""Joins the servers of the roles `prefill` and `decode` into one, and checks that the KV cache moves."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from matrixrun.cell import counters
from matrixrun.cell.driver import Failed
from matrixrun.cell.drivers.openai import companions
from matrixrun.cell.drivers.openai.server import Server, local_address, start
from matrixrun.cell.drivers.vllm import kv_connectors
from matrixrun.cell.drivers.vllm.kv_connectors import DECODE, PREFILL
from matrixrun.cell.drivers.vllm.proxy import Proxy, listen
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.workload.rows import POOLING
from matrixrun.core.cause import Cause
from matrixrun.core.config import CellConfig
from matrixrun.core.roles import Role

_COUNTER = "vllm:prompt_tokens_by_source"


def is_used(config: CellConfig) -> bool:
    return PREFILL in config.roles and DECODE in config.roles


def order_roles(roles: Sequence[Role]) -> list[Role]:
    """Put `decode` first, since its part sends the workload."""
    return sorted(roles, key=lambda role: role.name != DECODE)


def validate(config: CellConfig) -> None:
    if not config.roles:
        return
    names = {role.name for role in companions.server_roles(config)}
    if names == {PREFILL, DECODE}:
        _validate_pair(config)
    elif len(names) > 1 or names & {PREFILL, DECODE}:
        problem = f"vllm_serve has the roles {PREFILL} and {DECODE} together, and other roles need a command"
        unknown = min(names - {PREFILL, DECODE}, default="")
        raise WorkloadError(f"roles.{unknown or min(names)}", problem, unknown, {PREFILL, DECODE} - names)


def _validate_pair(config: CellConfig) -> None:
    kv_connectors.validate(config)
    if config.workload.task in POOLING:
        raise WorkloadError("workload.task", f"the task {config.workload.task} has nothing to decode")
    if config.engine.get("disable_log_stats"):
        raise WorkloadError("engine.disable_log_stats", "only the counters can show that the KV cache moved")


@dataclass
class _ProxiedServer(Server):
    """The proxy's address, with the decode server's process."""

    def read_counters(self) -> dict[str, float]:
        text = self.read_optional("/metrics").decode(errors="replace")
        found = counters.from_prometheus(text)
        if by_source := counters.by_label(text, _COUNTER, "source"):
            found["kv_transfer_tokens"] = moved = by_source.get("external_kv_transfer", 0)
            found["uncached_prompt_tokens"] = moved + by_source.get("local_compute", 0)
        return found

    def counters_since(self, before: Mapping[str, float]) -> dict[str, float]:
        """Raise `Failed` if no cache arrived. The answers are right even then: decode computes its own."""
        counted = super().counters_since(before)
        if counted.get("kv_transfer_tokens"):
            return counted
        if "kv_transfer_tokens" in counted:
            computed = counted["uncached_prompt_tokens"]
            message = f"no KV cache reached the role {DECODE}, which computed {computed} prompt tokens itself"
        else:
            message = f"the role {DECODE} has no counter {_COUNTER}, so nothing shows that the KV cache moved"
        raise Failed(message, vars(Cause(type="NoKVTransfer", message=message, kind="assertion")))


@contextmanager
def behind_proxy(decode: Server, config: CellConfig) -> Iterator[Server]:
    """Wait for the prefill servers, and yield the server that sends each request through both roles."""
    api_key = decode.address.api_key
    (role,) = (role for role in companions.server_roles(config) if role.name == PREFILL)
    prefills = companions.servers_of(role, api_key)
    with kv_connectors.removing_folder(config):
        for prefill in prefills:
            prefill.wait_until_ready("/health")
        kv_connectors.require_shared_folder(config)
        proxy = Proxy([prefill.address.url for prefill in prefills], decode.address.url)
        # The proxy has a process of its own, so that its work does not delay the client's timers.
        with listen() as listener:
            address = local_address(listener.getsockname()[1], api_key)
            with start(functools.partial(proxy.serve, listener), address):
                listener.close()  # Otherwise a proxy that has died would still seem to accept connections.
                yield _ProxiedServer(address, decode.process)
