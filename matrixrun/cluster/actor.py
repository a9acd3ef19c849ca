"""The Ray actor that runs matrixrun's agent on a node.

This module is pickled by value, because a node may not have matrixrun installed. It therefore imports
matrixrun only inside methods, after the code has been unpacked, and only from `matrixrun.node`.
"""

import dataclasses
import importlib
import io
import logging
import os
import pickle
import re
import sys
import tempfile
import threading
import time
import zipfile
from pathlib import Path
from typing import Any

# After this long without contact, the runner and a node give each other up. It exceeds the node's own
# heartbeat timeout, so its attempts have ended before they are retried elsewhere.
RESPONSE_TIMEOUT = 90.0
_DEVICE_VARIABLE = re.compile(
    r"\w+_VISIBLE_(DEVICES|CORES|CHIPS|MODULES)|ONEAPI_DEVICE_SELECTOR|ZE_AFFINITY_MASK|RBLN_DEVICES"
)


class NodeActor:
    """Forwards calls to the agent. A remote node gets `code` and `project` as zip archives."""

    def __init__(self, code: bytes | None, log_level: int) -> None:
        _restore_device_variables()
        self._agent: Any = None
        self._work = ""
        self._polled_at = 0.0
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
        """Return the node's hardware, as a `ray_nodes.Description`."""
        from matrixrun.node.devices.vendors import describe_machine

        return describe_machine(os.environ)

    def start_agent(self, setup: Any, project: bytes | None) -> Any:
        from matrixrun.node.agent import Agent
        from matrixrun.node.project_archive import unpack_project

        if project is not None:
            setup = dataclasses.replace(unpack_project(setup, project, self._work), **_own_address())
        self._agent = Agent(setup)
        if project is not None:
            self._polled_at = time.monotonic()
            threading.Thread(target=self._exit_when_given_up, daemon=True).start()
        logging.getLogger(__name__).info("Started the agent in process %d", os.getpid())
        return None if project is None else self.describe()

    def accept(self, requests: Any) -> None:
        self._agent.accept(requests)

    def collect(self, seconds: float, requests: bytes) -> bytes:
        """Start the given tasks, and return pending messages, waiting up to `seconds`.

        Both lists are pickled, because Ray passes bytes on as they are, and its own pickler is slow.
        """
        self._polled_at = time.monotonic()
        self._agent.accept(pickle.loads(requests))
        messages = self._agent.collect(seconds)
        return pickle.dumps([*self._logs.drain(), *messages])

    def stop(self) -> None:
        if self._agent:
            self._agent.stop()

    def _exit_when_given_up(self) -> None:
        """The runner kills an actor that it gives up, but that order cannot cross a cut link."""
        while time.monotonic() - self._polled_at < RESPONSE_TIMEOUT:
            time.sleep(1)
        os._exit(1)


def _own_address() -> dict[str, Any]:
    """Return the address by which the cluster knows this node, and the interface that has it."""
    import ray

    address = ray.util.get_node_ip_address()
    # Ray puts its own copy of psutil on the import path.
    interfaces = importlib.import_module("psutil").net_if_addrs()
    names = (name for name, entries in interfaces.items() if any(e.address == address for e in entries))
    return {"address": address, "interface": next(names, "")}


def _restore_device_variables() -> None:
    """Give CUDA_VISIBLE_DEVICES and its like the values that this process was started with.

    Older Ray empties them for an actor that holds no accelerator. The node would then seem to have no GPUs.
    """
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    original = {name: value for name, _, value in (entry.partition("=") for entry in entries)}
    for name in filter(_DEVICE_VARIABLE.fullmatch, list(os.environ)):
        if name in original:
            os.environ[name] = original[name]
        else:
            del os.environ[name]


def gpu_ids(resource: str) -> list[str]:
    """Return the ids of a placement group's GPUs. Run it as a Ray task inside that group."""
    import ray

    return [str(gpu_id) for gpu_id in ray.get_runtime_context().get_accelerator_ids()[resource]]
