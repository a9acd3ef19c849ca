"""Embedded Ray, and a Ray that a cell starts, listen on loopback and contact nothing else."""

from importlib.metadata import version

import network_isolation
import pytest
from packaging.version import Version

pytestmark = pytest.mark.ray

CELL = """
    import os, subprocess, sys
    import psutil, ray

    runner = next(p for p in psutil.Process().parents() if "suite=s" in p.cmdline())
    gcs = next(p for p in runner.children(recursive=True) if p.name() == "gcs_server")
    port = next(c.laddr.port for c in gcs.net_connections() if c.status == "LISTEN")
    client = f"ray._raylet.GcsClient(address='127.0.0.1:{port}')"
    query = f"import ray; {client}.internal_kv_get(b'a', None, timeout=5)"
    for name, token in (("right", gcs.environ()["RAY_AUTH_TOKEN"]), ("wrong", "a" * 64)):
        env = {**os.environ, "RAY_AUTH_TOKEN": token, "RAY_py_gcs_connect_timeout_s": "2"}
        done = subprocess.run([sys.executable, "-c", query], env=env, capture_output=True)
        print(name, "token:", "accepted" if done.returncode == 0 else "refused")

    raylet = next(p for p in runner.children(recursive=True) if p.name() == "raylet")
    print("agents:", sum("agent" in " ".join(p.cmdline()[:3]).lower() for p in raylet.children()))

    ray.init(num_cpus=1, object_store_memory=10**8)
    separate = not ray.get_runtime_context().gcs_address.endswith(f":{port}")
    print("its own Ray:", ray.get(ray.remote(lambda: 6 * 7).remote()), len(ray.nodes()), separate)
    tree = [" ".join(p.cmdline()) for p in runner.children(recursive=True)]
    print("dashboards:", sum("dashboard.py" in command for command in tree))
    try:
        from ray._common.usage import usage_lib
    except ImportError:
        from ray._private.usage import usage_lib
    print("cloud:", usage_lib.get_cluster_config_to_report("/nowhere").cloud_provider or "unknown")
    """


def test_nothing_binds_or_connects_beyond_loopback(workplace):
    if not network_isolation.is_possible():
        pytest.skip("needs strace, ip and a network namespace")
    workplace.write("cell.py", CELL)
    workplace.write("suites/s.yaml", "set: {command: [python, cell.py]}")
    home = workplace.path / "home"
    home.mkdir()
    run = workplace.run("suite=s", prefix=network_isolation.PREFIX, env={"HOME": str(home)})

    assert run.code == 0, run.output
    # The run warns exactly when its Ray accepts a wrong token.
    warned = "has no token authentication" in run.output
    assert warned == (Version(version("ray")) < Version("2.52"))
    for line in (
        "right token: accepted",
        f"wrong token: {'accepted' if warned else 'refused'}",
        "agents: 0",
        "its own Ray: 42 1 True",
        "dashboards: 0",
        "cloud: unknown",
    ):
        assert line in run.log("default")
    # Older Ray looks for a free port by binding to every address, and closes it without listening.
    probes = Version(version("ray")) < Version("2.61")
    assert network_isolation.beyond_loopback(workplace, allow_port_probes=probes) == set()
    assert not (home / ".ray").exists()
    assert workplace.processes() == []
