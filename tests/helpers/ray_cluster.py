"""A real Ray cluster of several nodes, on loopback, in a subprocess that is controlled through a pipe."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from matrixrun.cell import import_hook, ray_patches


def can_unshare(flags):
    return shutil.which("unshare") and subprocess.run(["unshare", flags, "true"], check=False).returncode == 0


class RayCluster:
    """A cluster whose head runs no cells. Where mounting is permitted, nodes see `hidden` folders empty."""

    server = (sys.executable, __file__)  # The command of the process that owns the cluster.
    network_env = ray_patches.LOOPBACK_ENV

    def __init__(self, hidden=(), dashboard=False, visible_gpus=None):
        self._temp = Path(tempfile.mkdtemp(prefix="rc-", dir="/tmp"))  # Socket paths must be short.
        (self._temp / "ray").mkdir()
        (self._temp / "t").mkdir()
        # With this file in its HOME, Ray's dashboard asks no cloud metadata address.
        (self._temp / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {
            **self.network_env,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": str(self._temp),
        }
        overrides = {
            "HOME": str(self._temp),
            "TMPDIR": str(self._temp / "t"),
            "RAY_memory_monitor_refresh_ms": "0",
            **({"CUDA_VISIBLE_DEVICES": visible_gpus} if visible_gpus else {}),
        }
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("CUDA_VISIBLE", "PYTEST_"))}
        self.hides = bool(hidden and can_unshare("-rm"))
        self._process = subprocess.Popen(
            [*(["unshare", "-rm"] if self.hides else []), *self.server],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self._temp,
            env={**inherited, **self.env, **overrides},
            text=True,
            start_new_session=True,
        )
        self.address, self.dashboard = self.ask("start", list(map(str, hidden)) * self.hides, dashboard)

    def ask(self, *command):
        self._process.stdin.write(json.dumps(command) + "\n")
        self._process.stdin.flush()
        return json.loads(self._process.stdout.readline())

    def processes(self):
        """Return the cluster's processes. Its root is a subreaper, so orphans are included."""
        tree = psutil.Process(self._process.pid).children(recursive=True)
        return [process for process in tree if command_line(process)]

    def commands(self):
        return [command_line(process) for process in self.processes()]

    def driver_node(self, pid):
        """Return the short id of the node whose raylet a Ray driver is attached to."""
        # The runner connects to Ray from a child process.
        patterns = (f"python-core-driver-*_{child.pid}.log" for child in psutil.Process(pid).children())
        (log,) = (log for name in patterns for log in self._temp.glob(f"ray/session_latest/logs/{name}"))
        return re.search(r"Initializing worker .* node_id=(\w{6})", log.read_text())[1]

    def work_folders(self):
        return list((self._temp / "t").glob("mr-*"))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.communicate()
        shutil.rmtree(self._temp, ignore_errors=True)


def command_line(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


class _Commands:
    def start(self, hidden, dashboard):
        import_hook.install()
        import ray
        import ray.cluster_utils

        for folder in hidden:
            subprocess.run(["mount", "-t", "tmpfs", "hidden", folder], check=True)
        if not dashboard:
            for patch in ray_patches.MINIMAL_AGENT:
                ray_patches.apply(patch)
        self._ray, self._nodes, self._placement_groups = ray, {}, []
        self._cluster = ray.cluster_utils.Cluster(shutdown_at_exit=False)
        self._add(num_cpus=0, include_dashboard=dashboard, dashboard_port=0, include_log_monitor=False)
        return self._cluster.address, self._cluster.webui_url

    def add(self, cpus, gpus, resources=None):
        node = self._add(num_cpus=cpus, num_gpus=gpus, resources=resources)
        self._nodes[node.node_id[:6]] = node
        return node.node_id[:6]

    def kill(self, node):
        self._cluster.remove_node(self._nodes.pop(node), allow_graceful=False)

    def hold(self, gpus):
        """Reserve GPUs, as another job on the cluster would."""
        self._connect()
        self._placement_groups.append(self._ray.util.placement_group([{"GPU": 1}] * gpus))
        assert self._placement_groups[-1].wait(60)

    def hold_devices(self, resource, count):
        """Take devices with an actor, as another job would, and return their ids."""
        self._connect()
        ray = self._ray

        class Holder:
            def ids(self):
                return ray.get_runtime_context().get_accelerator_ids()[resource]

        self._holder = ray.remote(num_cpus=0, resources={resource: count})(Holder).remote()
        return ray.get(self._holder.ids.remote())

    def idle_nodes(self):
        """Return the nodes that the autoscaler sees as idle, and so may remove."""
        states = self._autoscaler_view().node_states
        return [state.node_id.hex()[:6] for state in states if state.idle_duration_ms]

    def pending_bundles(self):
        """Return the bundles of placement groups that the autoscaler is asked to find nodes for."""
        gangs = self._autoscaler_view().pending_gang_resource_requests
        return [dict(request.resources_bundle) for gang in gangs for request in gang.requests]

    def _autoscaler_view(self):
        from ray.autoscaler.v2.sdk import get_cluster_resource_state

        self._connect()
        return get_cluster_resource_state(self._ray._private.worker.global_worker.gcs_client)

    def release(self):
        while self._placement_groups:
            self._ray.util.remove_placement_group(self._placement_groups.pop())

    def free_gpus(self):
        self._connect()
        return self._ray.available_resources().get("GPU", 0)

    def _add(self, **options):
        size = 80 * 2**20
        return self._cluster.add_node(node_ip_address="127.0.0.1", object_store_memory=size, **options)

    def _connect(self):
        if not self._ray.is_initialized():
            self._ray.init(address=self._cluster.address, log_to_driver=False, logging_level="error")


def serve(commands):
    from matrixrun.cell import processes

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    processes.become_subreaper()
    try:
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(getattr(commands, name)(*arguments)), file=answers, flush=True)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    processes.kill_descendants()
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    serve(_Commands())
