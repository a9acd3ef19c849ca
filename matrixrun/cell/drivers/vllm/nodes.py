"""The arguments and ports with which the `vllm serve` of each of a role's nodes joins the others."""

import os
from typing import Any

from matrixrun.cell import parts, private_ray
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.core.config import CellConfig

# These arguments say where the ranks are, which is known only once the cell has been placed.
_PLACEMENT_ARGUMENTS = (
    *("nnodes", "node_rank", "master_addr", "master_port", "data_parallel_address", "data_parallel_rank"),
    *("data_parallel_rpc_port", "data_parallel_size_local", "data_parallel_start_rank"),
    *("data_parallel_external_lb", "data_parallel_hybrid_lb", "data_parallel_multi_port_external_lb"),
)
# Offsets from the first port that a replica has free. NIXL takes a port for each data parallel rank.
_MASTER_PORT, _RPC_PORT, _FIRST_NIXL_PORT = range(3)
_FREE_PORTS = 90


def validate(config: CellConfig) -> None:
    parallel = config.parallel
    if parallel.nodes == parallel.dp == 1 and not config.roles:
        return
    for name in _PLACEMENT_ARGUMENTS:
        if (value := config.engine.get(name)) is not None and value is not False:
            problem = "vllm_serve places the ranks by parallel.dp and parallel.nodes, behind one address"
            raise WorkloadError(f"engine.{name}", problem)
    if parallel.nodes == 1 and not config.roles:
        return
    if "VLLM_PORT" in config.env:
        raise WorkloadError("env.VLLM_PORT", "the parts find each other by the ports that their nodes choose")
    ports = parallel.max_replicas * (1 + _FIRST_NIXL_PORT + (parallel.dp if config.roles else 0))
    if ports > _FREE_PORTS:
        problem = f"these replicas and their ranks need {ports} ports, and a part has {_FREE_PORTS} for them"
        raise WorkloadError("parallel.replicas", problem)


def why_refused(config: CellConfig) -> str | None:
    nodes, dp = config.parallel.nodes, config.parallel.dp
    if nodes == 1:
        return None
    if name := private_ray.backend_argument(config):
        return f"vLLM cannot combine parallel.nodes with engine.{name}=ray"
    if dp % nodes and nodes % dp:
        return f"vLLM needs dp={dp} to divide nodes={nodes}, or nodes to divide dp"
    return None


def arguments(config: CellConfig) -> dict[str, Any]:
    """Return this part's further arguments. Call this after `claim_port`, while VLLM_PORT is set."""
    part = parts.this_part()
    if part.nodes == 1:
        return {}
    head = parts.of_role(part.role)[0]
    # A replica has the same range within the ports of every part.
    first_port = head.port + _first_free_port() - part.port
    return {
        "distributed_executor_backend": config.engine.get("distributed_executor_backend") or "mp",
        "nnodes": part.nodes,
        "node_rank": part.rank,
        "master_addr": head.host,
        "master_port": first_port + _MASTER_PORT,
        "data_parallel_rpc_port": first_port + _RPC_PORT,
        **({"headless": True, "api_server_count": 0} if part.rank else {}),
    }


def first_nixl_port() -> int:
    return _first_free_port() + _FIRST_NIXL_PORT


def _first_free_port() -> int:
    return int(os.environ["VLLM_PORT"])
