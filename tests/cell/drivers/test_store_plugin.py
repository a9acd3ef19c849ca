"""The store at which vLLM's data parallel ranks meet."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

SCRIPT = """
import psutil
from vllm.distributed import utils
from matrixrun.cell.drivers.vllm import store_plugin

store_plugin.register()
store = utils.create_tcp_store("127.0.0.1", 0, is_master=True, world_size=-1, wait_for_workers=False)
utils.create_tcp_store("127.0.0.1", store.port, is_master=False, wait_for_workers=False).set("a", "b")
assert store.get("a") == b"b"
listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]
assert listening == ["127.0.0.1"], listening
"""


@pytest.mark.engine
@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
def test_the_store_listens_only_on_loopback():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
