"""The oldest and the newest Ray of docs/versions.md: each alone, and each against the other's cluster."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from other_versions import NO_ROUTE_OUT, ROOT, build, documented, run_tests
from packaging.version import Version

from matrixrun.cluster.ray_versions import OLDEST_RAY

RELEASES = [row.version for row in documented("Ray")]
OLDEST, NEWEST = RELEASES[0], RELEASES[-1]

# Starts a cluster with this interpreter's Ray, and runs a matrixrun against it.
JOIN = """
    import os, subprocess, sys
    from ray_cluster import RayCluster

    matrixrun, token, gpus = sys.argv[1:]
    with RayCluster(visible_gpus=gpus) as cluster:
        cluster.ask("add", 1, 1)
        env = {k: v for k, v in cluster.env.items() if token == "send" or not k.startswith("RAY_AUTH")}
        command = [matrixrun, "suite=s", f"cluster.address={cluster.address}"]
        status = subprocess.run(command, env={**os.environ, **env}).returncode
    sys.exit(status)
    """


def environment(release):
    return build(f"ray-{release}", "core", sys.executable, release)


@pytest.fixture
def join(workplace, namespace):
    workplace.write("join.py", JOIN)
    workplace.write("suites/s.yaml", "set: {command: [printenv], resources.gpus: 1}")
    (workplace.path / "home").mkdir()

    def join(*, cluster, runner, token="send", gpus=""):
        python, matrixrun = environment(cluster) / "bin/python", environment(runner) / "bin/matrixrun"
        env = {**workplace.env, "PYTHONPATH": str(ROOT / "tests/helpers"), "HOME": f"{workplace.path}/home"}
        command = [*NO_ROUTE_OUT, python, "join.py", matrixrun, token, gpus]
        return subprocess.run(command, cwd=workplace.path, env=env, capture_output=True, text=True)

    return join


def test_the_table_spans_the_declared_range():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]

    assert Version(OLDEST) == OLDEST_RAY
    assert f"ray>={OLDEST_RAY},<2.{Version(NEWEST).minor + 1}" in dependencies


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_the_cluster_and_loopback_tests_pass(release, namespace):
    output = run_tests(environment(release), "tests/cluster/test_loopback.py", "tests/cluster/test_remote.py")

    assert "skipped" not in output


@pytest.mark.slow
@pytest.mark.parametrize("token", ["send", "omit"])
def test_a_newer_runner_names_both_versions_and_the_command(join, token):
    done = join(cluster=OLDEST, runner=NEWEST, token=token)

    assert done.returncode == 3, done.stderr
    assert f"has Ray {OLDEST} on Python" in done.stderr
    assert f"this runner has Ray {NEWEST}" in done.stderr
    assert f"-m uv pip install ray=={OLDEST}`" in done.stderr


@pytest.mark.slow
def test_an_older_runner_says_that_it_cannot_send_the_clusters_token(join):
    done = join(cluster=NEWEST, runner=OLDEST)

    assert done.returncode == 3, done.stderr
    assert f"This runner has Ray {OLDEST}, which cannot send a token" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("release", [OLDEST, NEWEST])
def test_a_cell_gets_its_nodes_gpu_and_no_variable_that_ray_emptied(join, workplace, release):
    done = join(cluster=release, runner=release, gpus="5")

    assert done.returncode == 0, done.stdout + done.stderr
    folder = workplace.path / "reports/latest"
    (cell,) = json.loads((folder / "results.json").read_text())["cells"]
    variables = Path(folder, cell["attempts"][0]["log"]).read_text().splitlines()
    assert "CUDA_VISIBLE_DEVICES=5" in variables
    assert [line for line in variables if "_VISIBLE_" in line and line.endswith("=")] == []
