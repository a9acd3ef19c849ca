"""The stores at which vLLM's ranks meet."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

SCRIPT = """
import socket, psutil, pytest, torch.distributed as dist
from matrixrun.cell.drivers.vllm import store_plugin

def listening():
    return {tuple(each.laddr) for each in psutil.Process().net_connections() if each.status == "LISTEN"}

store_plugin.register()
store_plugin.register()  # A fork inherits the patch, and then loads the plugin.

any_port = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
dist.TCPStore(host_name="127.0.0.1", port=any_port.port).set("a", "b")
assert any_port.get("a") == b"b"
assert listening() == {("127.0.0.1", any_port.port)}

with socket.create_server(("127.0.0.1", 0)) as taken:
    port = taken.getsockname()[1]
    with pytest.raises(dist.DistNetworkError, match="EADDRINUSE"):
        dist.TCPStore("127.0.0.1", port, 1, True)

first, second = (next(dist.rendezvous(f"tcp://127.0.0.1:{port}", 0, 1))[0] for _ in range(2))
first.set("c", "d")
assert second.get("c") == b"d"
assert listening() == {("127.0.0.1", any_port.port), ("127.0.0.1", port)}
"""


@pytest.mark.engine
@pytest.mark.skipif(not find_spec("torch"), reason="torch is not installed")
def test_stores_listen_only_on_loopback_and_can_still_share_a_port():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
