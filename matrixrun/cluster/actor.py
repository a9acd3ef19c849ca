"""The one Ray actor on each node. It travels by value, to nodes that may not have matrixrun.

So this file imports matrixrun only inside methods, once the code is there, and only matrixrun.node.
"""

import io
import os
import sys
import tempfile
import zipfile
from typing import Any


class NodeActor:
    def __init__(self, code: bytes | None, log_level: int) -> None:
        self._agent: Any = None
        self._work = ""
        if code is not None:
            folder = tempfile.mkdtemp(prefix="mr-code-")
            zipfile.ZipFile(io.BytesIO(code)).extractall(folder)
            sys.path.insert(0, folder)
            for name in [name for name in sys.modules if name.partition(".")[0] == "matrixrun"]:
                del sys.modules[name]
            from matrixrun.node.folders import make_work_folder
            from matrixrun.node.janitor import Janitor

            self._work = make_work_folder()
            self._janitor = Janitor(self._work, folder)
        from matrixrun.node.log_forwarding import LogForwarder

        self._logs = LogForwarder(log_level)

    def describe(self) -> Any:
        """The ids that this node's Ray may hand out, if they are limited, and its real GPUs."""
        from matrixrun.node.devices import nvidia

        ids = nvidia.visible_ids(os.environ)
        return ids, [card.gpu for card in (nvidia.find_gpus(ids) or {}).values()]

    def open(self, setup: Any, project: bytes | None) -> Any:
        from matrixrun.node.agent import Agent
        from matrixrun.node.project_archive import unpack_project

        self._agent = Agent(setup if project is None else unpack_project(setup, project, self._work))
        return None if project is None else self.describe()

    def accept(self, orders: Any) -> None:
        self._agent.accept(orders)

    def collect(self, seconds: float, orders: Any) -> Any:
        self._agent.accept(orders)
        messages = self._agent.collect(seconds)
        return [*self._logs.drain(), *messages]

    def stop(self) -> None:
        if self._agent:
            self._agent.stop()


def gpu_ids() -> list[str]:
    """Run as a task inside a lease, this tells which GPUs the lease holds."""
    import ray

    return [str(each) for each in ray.get_gpu_ids()]
