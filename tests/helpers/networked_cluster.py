"""A real Ray cluster whose nodes are network namespaces on one bridge, with no route out.

The nodes share the machine's processes and files, so whatever a dead node leaves behind can be seen.
"""

import contextlib
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import ray_cluster
import tenacity

HEAD = "10.78.0.1"
_PORT = 6379
# A bridge without an address takes the lowest of its ports', so a new node could cut the others off.
_BRIDGE_MAC = "02:00:00:00:00:02"
_UNKNOWN_MAC = "02:00:00:00:00:01"
# The hook keeps Ray from requesting a cloud metadata address.
_RAY_START = """
from matrixrun.cell import import_hook, ray_patches
import_hook.install()
from ray.scripts.scripts import main
for patch in (ray_patches.NO_AUTOSCALER, *ray_patches.MINIMAL_AGENT):
    ray_patches.apply(patch)
main()
"""


def is_possible():
    trial = ["unshare", "-rn", "sh", "-c", "ip link add name br0 type bridge && ip link add type veth"]
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return tools and subprocess.run(trial, check=False, capture_output=True).returncode == 0


class NetworkedCluster(ray_cluster.RayCluster):
    """Its nodes are named `hostN`. Put `prefix` before a command to run it beside the head."""

    server = ("unshare", "-rn", sys.executable, __file__)
    network_env = {"RAY_USAGE_STATS_ENABLED": "0"}  # noqa: RUF012

    @property
    def prefix(self):
        return ["nsenter", f"--target={self._process.pid}", "--user", "--preserve-credentials", "--net"]


class _Commands:
    def __init__(self):
        self._hosts = {}  # The process that holds each one's namespace.
        threading.Thread(target=_reap_raylets, daemon=True).start()

    def start(self, hidden, dashboard):
        _ip(
            "link set lo up",
            f"link add name br0 address {_BRIDGE_MAC} type bridge",
            f"address add {HEAD}/24 dev br0",
            "link set br0 up",
        )
        options = ("--head", f"--port={_PORT}", "--include-dashboard=false", "--disable-usage-stats")
        _start_ray([], HEAD, *options, "--num-cpus=0", "--num-gpus=0")
        return f"{HEAD}:{_PORT}", None

    def add(self, cpus, gpus, own_devices=False):
        name = f"host{len(self._hosts) + 2}"
        script = f"hostname {name} && echo up && exec sleep infinity"
        if own_devices:
            # UCX finds network devices in /sys, and vLLM takes ranks that share /dev/shm for neighbours.
            script = f"mount -t sysfs none /sys && mount -t tmpfs none /dev/shm && {script}"
        holder = subprocess.Popen(["unshare", "-num", "sh", "-c", script], stdout=subprocess.PIPE)
        holder.stdout.readline()
        self._hosts[name] = holder.pid
        _ip(
            f"link add name {name} type veth peer name eth0 netns {holder.pid}",
            f"link set {name} master br0 up",
        )
        inside = self._inside(name)
        _ip("link set lo up", f"address add {_address(name)}/24 dev eth0", "link set eth0 up", prefix=inside)
        _start_ray(
            inside, _address(name), f"--address={HEAD}:{_PORT}", f"--num-cpus={cpus}", f"--num-gpus={gpus}"
        )
        return name

    def kill(self, name):
        """Kill the node's raylet, as the kernel does when memory runs out."""
        for raylet in _raylets(_address(name)):
            raylet.send_signal(signal.SIGKILL)

    def set_link(self, name, is_up):
        """Take the node off the bridge, or put it back. Its packets are lost without any error."""
        _ip(f"link set {name} {'master br0' if is_up else 'nomaster'}")

    def set_path(self, name, other, is_up):
        """Lose the packets from one node to another, while both still reach the head."""
        entry = (
            f"replace {_address(other)} lladdr {_UNKNOWN_MAC}" if not is_up else f"delete {_address(other)}"
        )
        _ip(f"neighbour {entry} dev eth0", prefix=self._inside(name))

    def _inside(self, name):
        return ["nsenter", f"--target={self._hosts[name]}", "--net", "--uts", "--mount"]


def _address(name):
    return f"10.78.0.{name.removeprefix('host')}"


def _ip(*commands, prefix=()):
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


# A raylet aborts if its agent is slow to start, which happens on a busy machine.
@tenacity.retry(stop=tenacity.stop_after_attempt(3), reraise=True)
def _start_ray(prefix, address, *options):
    memory = f"--object-store-memory={80 * 2**20}"
    command = [*prefix, sys.executable, "-c", _RAY_START, "start", f"--node-ip-address={address}", memory]
    subprocess.run([*command, *options], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)


def _reap_raylets():
    """Do what init would. A worker takes a raylet that has not been reaped for alive."""
    while True:
        time.sleep(1)
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if child.name() == "raylet" and child.status() == psutil.STATUS_ZOMBIE:
                    child.wait()


def _raylets(address):
    """Return this cluster's raylets at an address. Its root is a subreaper, so they are its descendants."""
    commands = (
        (child, ray_cluster.command_line(child)) for child in psutil.Process().children(recursive=True)
    )
    return [
        child for child, line in commands if "/raylet " in line and f"--node_ip_address={address} " in line
    ]


if __name__ == "__main__":
    ray_cluster.serve(_Commands())
