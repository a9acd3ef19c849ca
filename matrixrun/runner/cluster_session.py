"""Connects a run to its nodes: this machine, or the cluster at `cluster.address`."""

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from matrixrun.cell.main import requires
from matrixrun.cell.roles import cell_roles
from matrixrun.cluster.archives import pack_project
from matrixrun.cluster.embedded import embedded_cluster
from matrixrun.cluster.interface import Cluster
from matrixrun.cluster.local_machine import LocalMachine, choose_device
from matrixrun.cluster.proxy import ClusterProxy
from matrixrun.cluster.ray_nodes import cluster_device
from matrixrun.cluster.ray_process import RayProcess
from matrixrun.cluster.ray_session import joined_cluster
from matrixrun.config.causes import load_causes
from matrixrun.core import gpu_types
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.errors import ConfigError
from matrixrun.core.machine import Node
from matrixrun.core.settings import Settings
from matrixrun.node.entry import INSTALL_HINT, missing_modules
from matrixrun.node.environments import environment_key
from matrixrun.node.messages import NodeSetup
from matrixrun.runner.planning import RunPlan

# Fork servers are started early for this many cells. More would import at once and delay each other.
_PRESTARTED_CELLS = 2


class ClusterSession:
    """A context manager that finds the `nodes` on entry. Call `prepare` with a plan, and then `open`."""

    def __init__(
        self,
        settings: Settings,
        cwd: Path,
        conf_dirs: Sequence[Path],
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        self._settings, self.cwd, self.environ = settings, cwd, environ
        self._setup = NodeSetup(
            work="",
            cwd=str(cwd),
            environ={},
            causes=load_causes(conf_dirs),
            log_cap=settings.reports.log_cap,
            compile_cache_size=settings.compile_cache_size,
        )
        self._stack = contextlib.ExitStack()
        self._machine = LocalMachine.detect(settings.device)
        self._project = b""
        self.nodes: tuple[Node, ...] = ()
        faults = () if settings.cluster.address else self._machine.describe_faults()
        self.warnings = tuple(f"{fault}, so the run goes without it." for fault in faults)

    def __enter__(self) -> "ClusterSession":
        cluster = self._settings.cluster
        if not cluster.address:
            self.nodes = self._machine.nodes(self._settings, to_run=True)
            return self
        with self._stack as stack:
            self._remote = RayProcess.start(joined_cluster, cluster.address, self._settings)
            stack.callback(self._remote.close)
            self.nodes = self._remote.call("discover_nodes")
            self.nodes += self._nodes_to_come()
            self._stack = stack.pop_all()
        return self

    def _nodes_to_come(self) -> tuple[Node, ...]:
        """Return the nodes that `cluster.*` declares and that the autoscaler has not added yet."""
        cluster = self._settings.cluster
        if cluster.gpu_types and not cluster.gpus:
            problem = "it describes nodes that the autoscaler can add, and their number of GPUs is missing"
            raise ConfigError("cluster.gpu_types", problem, "set cluster.gpus too")
        if not cluster.gpus:
            return ()
        device = self.nodes[0].device if self.nodes else cluster_device(self._settings, ())
        declared = LocalMachine(None, None, device=device).nodes(self._settings, to_run=False)
        return tuple(node for node in declared if not any(_stands_for(other, node) for other in self.nodes))

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def prepare(self, plan: RunPlan) -> None:
        """Pack the project for a remote cluster, or check that the drivers' modules are installed here."""
        cells = _cells_by_start(plan)
        self._setup = dataclasses.replace(self._setup, device=choose_device(plan.settings, plan.nodes))
        if self._settings.cluster.address:
            self._project, path_map = pack_project(cells, self.cwd)
            self._setup = dataclasses.replace(self._setup, path_map=path_map)
            return
        roles = (role for cell in cells for role in cell_roles(CellConfig(cell.config)))
        configs = (role.config for role in roles if environment_key(role.config.raw) == "own")
        for driver, config in {config.driver: config for config in configs}.items():
            if missing := missing_modules(requires(dict(config.raw))):
                problem = f"this driver needs {missing[0]}, which is not installed for {sys.executable}"
                raise ConfigError(f"driver={driver}", problem, INSTALL_HINT)

    @contextlib.contextmanager
    def open(self, plan: RunPlan, folder: Path, is_stopping: Callable[[], bool]) -> Iterator[Cluster]:
        """Yield the cluster that runs the plan. For a local run, this starts the embedded Ray."""
        if self._settings.cluster.address:
            self._remote.is_stopping = is_stopping
            self._remote.call("configure", self._setup, self._project, folder.absolute())
            yield ClusterProxy(self._remote)
        else:
            setup = dataclasses.replace(
                self._setup, environ=dict(self.environ), folder=str(folder), started=time.time()
            )
            first = [cell.config for cell in _cells_by_start(plan)[:_PRESTARTED_CELLS]]
            with embedded_cluster(
                self._machine, self.nodes, self._settings.cluster, setup, first, is_stopping
            ) as cluster:
                yield cluster


def _stands_for(present: Node, declared: Node) -> bool:
    has_type = all(gpu_types.matches(name, present.gpu_types) for name in declared.gpu_types)
    return has_type and len(present.gpus) >= len(declared.gpus)


def _cells_by_start(plan: RunPlan) -> list[Cell]:
    slots = plan.schedule.slots
    return sorted((cell for cell in plan.cells if cell.key in slots), key=lambda cell: slots[cell.key].start)
