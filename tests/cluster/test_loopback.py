"""Embedded Ray, and a Ray that a cell starts, listen on loopback and contact nothing else."""

import ipaddress
import re
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.ray

CELL = """
    import os, subprocess, sys
    import psutil, ray

    runner = next(p for p in psutil.Process().parents() if "suite=s" in p.cmdline())
    gcs = next(p for p in runner.children(recursive=True) if p.name() == "gcs_server")
    port = next(c.laddr.port for c in gcs.net_connections() if c.status == "LISTEN")
    client = f"ray._raylet.GcsClient(address='127.0.0.1:{port}')"
    ask = f"import ray; {client}.internal_kv_get(b'a', None, timeout=5)"
    for name, token in (("right", gcs.environ()["RAY_AUTH_TOKEN"]), ("wrong", "a" * 64)):
        env = {**os.environ, "RAY_AUTH_TOKEN": token, "RAY_py_gcs_connect_timeout_s": "2"}
        done = subprocess.run([sys.executable, "-c", ask], env=env, capture_output=True)
        print(name, "token:", "accepted" if done.returncode == 0 else "refused")

    ray.init(num_cpus=1, object_store_memory=10**8)
    apart = not ray.get_runtime_context().gcs_address.endswith(f":{port}")
    print("its own Ray:", ray.get(ray.remote(lambda: 6 * 7).remote()), len(ray.nodes()), apart)
    tree = [" ".join(p.cmdline()) for p in runner.children(recursive=True)]
    print("dashboards:", sum("dashboard.py" in each for each in tree))
    from ray._common.usage import usage_lib
    print("cloud:", usage_lib.get_cluster_config_to_report("/nowhere").cloud_provider)
    """


def test_nothing_binds_or_connects_beyond_loopback(workplace):
    tools = all(map(shutil.which, ("unshare", "strace", "ip")))
    if not tools or subprocess.run(["unshare", "-rn", "true"], check=False).returncode:
        pytest.skip("needs strace, ip and a network namespace")
    workplace.write("cell.py", CELL)
    workplace.write("suites/s.yaml", "set: {command: [python, cell.py]}")
    trace = "strace -f --seccomp-bpf -qq -o trace -e trace=bind,connect,sendto,sendmmsg -e signal=none -s 0"
    prefix = ["unshare", "-rn", "sh", "-c", f'ip link set lo up && exec {trace} "$@"', "sh"]
    home = workplace.path / "home"
    home.mkdir()
    run = workplace.run("suite=s", prefix=prefix, env={"HOME": str(home)})

    assert run.code == 0, run.output
    for line in (
        "right token: accepted",
        "wrong token: refused",
        "its own Ray: 42 1 True",
        "dashboards: 0",
        "cloud: unknown",
    ):
        assert line in run.log("default")
    calls = re.findall(
        r'(\w+)\(\d+.*sin6?_port=htons\((\d+)\).*?inet_(?:addr|pton)\((?:AF_INET6, )?"([^"]+)"',
        (workplace.path / "trace").read_text(),
    )
    assert {call for call, _, _ in calls} >= {"bind", "connect"}
    outside = {
        (call, address, port)
        for call, port, address in calls
        if port == "53" or not ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    }
    assert outside == set()
    assert not (home / ".ray").exists()
    assert workplace.processes() == []
