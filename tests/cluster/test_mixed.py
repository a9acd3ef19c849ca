"""Real Ray clusters whose nodes differ: types of GPU, other devices, and nodes that the run leaves."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from project import eventually
from ray_cluster import RayCluster

pytestmark = pytest.mark.ray

# Each cell writes the file NAME, and then waits until the file go-NAME exists.
SUITE = """
    set:
      resources: {gpus: 1, cpus: 0.1}
      command: [sh, -c, 'touch $1/$0; until test -e $1/go-$0; do sleep 0.05; done',
                "${resources.gpu_type}", "${vars.signals}"]
    matrix: {resources.gpu_type: [H100, L4]}
    """


@pytest.fixture(scope="module")
def cluster(shared_workplace):
    with RayCluster() as cluster:
        # This node has no CPUs, so no cell may run on it, and it has the most room for a lease.
        cluster.ask("add", 0, 8, {"accelerator_type:H100": 1})
        cluster.large = cluster.ask("add", 1, 1, {"accelerator_type:H100": 1})
        cluster.small = cluster.ask("add", 1, 4, {"accelerator_type:L4": 1})
        shared_workplace.env |= cluster.env
        shared_workplace.write("suites/s.yaml", SUITE)
        yield cluster


@pytest.fixture
def signals():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def start(shared_workplace, cluster, signals):
    started = []

    def start(*overrides):
        arguments = ["suite=s", f"cluster.address={cluster.address}", f"vars.signals={signals}"]
        started.append(shared_workplace.start(*arguments, *overrides))
        return started[-1]

    yield start
    for process in started:
        process.kill()
    cluster.ask("release")


def nodes(run):
    return {id: [attempt["node"][-6:] for attempt in cell["attempts"]] for id, cell in run.cells.items()}


def test_each_cell_gets_its_type_and_a_node_without_work_is_idle(shared_workplace, cluster, start, signals):
    process = start("cluster.idle_timeout=1s", "-m", "resources.gpu_type=H100,L4,L40S")
    eventually(lambda: (signals / "H100").exists() and (signals / "L4").exists())
    assert cluster.ask("pending_bundles") == []
    assert not {cluster.large, cluster.small} & set(cluster.ask("idle_nodes"))

    (signals / "go-L4").touch()
    eventually(lambda: cluster.small in cluster.ask("idle_nodes"))
    assert process.poll() is None and cluster.large not in cluster.ask("idle_nodes")
    (signals / "go-H100").touch()

    run = shared_workplace.finish(process)
    assert nodes(run) == {
        "resources.gpu_type=H100": [cluster.large],
        "resources.gpu_type=L4": [cluster.small],
        "resources.gpu_type=L40S": [],
    }
    assert "the types on offer are H100, L4" in run.cells["resources.gpu_type=L40S"]["reason"]
    assert run.code == 0 and "Lost node" not in run.output


def test_each_role_of_a_cell_is_leased_its_own_type(shared_workplace, cluster):
    roles = "{prefill: {resources.gpu_type: H100}, decode: {resources.gpu_type: L4}}"
    shared_workplace.write(
        "suites/roles.yaml", f"set: {{command: ['true'], resources.gpus: 1, roles: {roles}}}"
    )
    run = shared_workplace.run("suite=roles", f"cluster.address={cluster.address}")

    ((attempt,),) = (cell["attempts"] for cell in run.cells.values())
    places = {part["role"]: part["node"][-6:] for part in attempt["parts"]}
    assert (run.code, places) == (0, {"prefill": cluster.large, "decode": cluster.small}), run.output


def test_a_retry_takes_back_the_node_that_was_released(shared_workplace, cluster, start, signals):
    script = f"touch {signals}/$MATRIXRUN_ATTEMPT; test $MATRIXRUN_ATTEMPT = 2"
    retry = ("retry.kinds=[any]", "retry.backoff=12s")
    process = start("cluster.idle_timeout=1s", "resources.gpu_type=L4", f"command=[sh,-c,'{script}']", *retry)
    eventually((signals / "1").exists)
    eventually(lambda: cluster.small in cluster.ask("idle_nodes"))
    assert not (signals / "2").exists()

    run = shared_workplace.finish(process)
    assert (run.code, list(nodes(run).values())) == (0, [[cluster.small] * 2]), run.output


def test_the_autoscaler_is_asked_for_a_type_that_no_node_has_yet(shared_workplace, cluster, start, signals):
    (signals / "go-A10G").touch()
    process = start("resources.gpu_type=A10G", "cluster.gpus=1", "cluster.gpu_types=[A10G]")
    assert eventually(lambda: cluster.ask("pending_bundles")) == [{"GPU": 1, "accelerator_type:A10G": 0.001}]
    added = cluster.ask("add", 1, 1, {"accelerator_type:A10G": 1})

    run = shared_workplace.finish(process)
    assert (run.code, list(nodes(run).values())) == (0, [[added]]), run.output
    cluster.ask("kill", added)


def test_types_of_nodes_to_come_need_a_number_of_gpus(shared_workplace, start):
    run = shared_workplace.finish(start("cluster.gpu_types=[A10G]"))
    assert run.code == 2 and "set cluster.gpus too" in run.output


# This only reads Ray's source: the one function that makes a request must be the one that is replaced.
TPU_CHECK = """
import inspect
from ray._private.accelerators import tpu
original = tpu._get_tpu_metadata
assert [inspect.getsource(code).count("requests.get(") for code in (tpu, original)] == [1, 1]
from matrixrun.cell import import_hook
import_hook.install()
assert tpu._get_tpu_metadata is not original
"""


@pytest.fixture(scope="module")
def no_tpu_metadata():
    """Keep a test from declaring the resource TPU unless Ray can no longer ask the metadata server."""
    subprocess.run([sys.executable, "-c", TPU_CHECK], check=True)


@pytest.mark.usefixtures("no_tpu_metadata")
@pytest.mark.parametrize(
    ("resource", "variable"), [("NPU", "ASCEND_RT_VISIBLE_DEVICES"), ("TPU", "TPU_VISIBLE_CHIPS")]
)
def test_devices_of_rays_own_resources_are_leased_around_another_jobs(workplace, resource, variable):
    workplace.write("suites/s.yaml", "set: {command: [env], resources: {gpus: 2, cpus: 0.1}}")
    with RayCluster() as cluster:
        cluster.ask("add", 1, 0, {resource: 4})
        held = cluster.ask("hold_devices", resource, 2)
        run = workplace.run("suite=s", f"cluster.address={cluster.address}", env=cluster.env)

    ((id, cell),) = run.cells.items()
    gpus = cell["attempts"][0]["gpus"]
    assert sorted([*gpus, *held]) == ["0", "1", "2", "3"], run.output
    assert f"{variable}={','.join(gpus)}" in run.log(id).splitlines()
    assert run.results["device"] == resource.lower()
