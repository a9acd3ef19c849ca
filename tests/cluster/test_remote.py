"""A real Ray cluster whose nodes see neither the user's folder nor matrixrun's code."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from project import eventually
from ray_cluster import RayCluster, can_unshare

import matrixrun

pytestmark = pytest.mark.ray

# Each cell writes its pid to a file, and then waits until the file go-NAME exists.
WAITS = """
    set:
      resources.gpus: 1
      retry.backoff: 0
      command: [sh, -c, 'echo $$ > $1/$0-$MATRIXRUN_ATTEMPT; until test -e $1/go-$0; do sleep 0.05; done',
                "${vars.n}", "${vars.signals}"]
    matrix: {vars.n: [a, b]}
    """


@pytest.fixture(scope="module")
def cluster(shared_workplace):
    with RayCluster(hidden=[shared_workplace.path, Path(matrixrun.__file__).parent]) as cluster:
        cluster.nodes = [cluster.ask("add", 2, 1), cluster.ask("add", 2, 1)]
        shared_workplace.env |= cluster.env
        shared_workplace.write("suites/waits.yaml", WAITS)
        yield cluster


@pytest.fixture
def signals():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def start(shared_workplace, cluster, signals):
    started = []

    def start(*overrides):
        arguments = ["suite=waits", f"cluster.address={cluster.address}", f"vars.signals={signals}"]
        started.append(shared_workplace.start(*arguments, *overrides))
        return started[-1]

    yield start
    for process in started:
        process.kill()
    cluster.ask("release")
    eventually(lambda: not cell_processes(cluster) and cluster.ask("free_gpus") == len(cluster.nodes))


def cell_processes(cluster):
    return [command for command in cluster.commands() if "matrixrun.node" in command or "/go-" in command]


def events(project):
    lines = (project.path / "reports/latest/events.jsonl").read_text().split("\n")[:-1]
    return [json.loads(line) for line in lines]


def let_finish(signals, *names):
    for name in names:
        (signals / f"go-{name}").touch()


def test_code_and_files_reach_the_nodes_and_logs_come_back(shared_workplace, cluster):
    project = shared_workplace
    project.write("data/é x.txt", "from the runner")
    project.write("tool.sh", '#!/bin/sh\ncat "data/é x.txt"; test ! -e "$1" -a ! -e ignored').chmod(0o755)
    project.write("ignored", "")
    project.write(".gitignore", "ignored")
    hidden_file = project.path / "tool.sh" if cluster.hides else "ignored"
    subprocess.run(["git", "init", "-q"], cwd=project.path, check=True)
    project.write(
        "suites/files.yaml",
        f"""
        set: {{resources.gpus: 1}}
        cases:
          reads: {{set: {{command: [./tool.sh, "{hidden_file}"]}}}}
          wide: {{set: {{command: ["true"], resources.gpus: 2}}}}
          python:
            set: {{function: "misbehaving:run"}}
            matrix: {{vars.do: [records_its_world, fails, escapes]}}
          hangs: {{set: {{function: "misbehaving:run", vars.do: hangs, timeout.total: 2}}}}
        """,
    )
    run = project.run("suite=files", f"cluster.address={cluster.address}")

    assert run.verdicts == {
        "reads": "passed",
        "wide": "skipped",
        "hangs": "timeout",
        "python,vars.do=records_its_world": "passed",
        "python,vars.do=fails": "failed",
        "python,vars.do=escapes": "passed",
    }, run.output
    assert run.log("reads") == "from the runner"
    assert "arithmetic is broken" in run.log("python,vars.do=fails")
    assert "stuck_in_a_collective" in (run.folder / run.cells["hangs"]["attempts"][0]["stacks"]).read_text()
    out = run.folder / run.cells["python,vars.do=records_its_world"]["attempts"][0]["out"]
    environ = json.loads((out / "environ").read_text())
    assert (environ["CUDA_VISIBLE_DEVICES"], environ["RAY_ADDRESS"]) == ("0", "local")
    assert cluster.env["RAY_AUTH_TOKEN"] not in environ.values() and "OMP_NUM_THREADS" not in environ
    used = {attempt["node"][-6:] for cell in run.cells.values() for attempt in cell["attempts"]}
    assert used == set(cluster.nodes)
    eventually(lambda: not cluster.work_folders() and not any("sleep 60" in c for c in cluster.commands()))


def test_a_killed_nodes_cell_runs_on_a_node_that_joins(shared_workplace, cluster, start, signals):
    process = start()
    eventually(lambda: (signals / "a-1").exists() and (signals / "b-1").exists())
    eventually(lambda: [e for e in events(shared_workplace) if e["event"] == "AttemptStarted"][1:])
    cells = {
        e["node"][-6:]: e["cell"][-1] for e in events(shared_workplace) if e["event"] == "AttemptStarted"
    }
    # All nodes share one address, so an older Ray may attach the runner to any, and it dies with that one.
    cells.pop(cluster.driver_node(process.pid), None)
    victim, name = cells.popitem()
    orphan = Path("/proc", eventually((signals / f"{name}-1").read_text).strip())

    cluster.ask("kill", victim)
    cluster.nodes.remove(victim)
    eventually(lambda: not orphan.exists())
    cluster.nodes.append(cluster.ask("add", 2, 1))
    eventually((signals / f"{name}-2").exists)
    let_finish(signals, "a", "b")

    run = shared_workplace.finish(process)
    lost, retry = run.cells[f"vars.n={name}"]["attempts"]
    assert (run.code, run.verdicts[f"vars.n={name}"]) == (0, "flaky"), run.output
    assert (lost["cause"]["type"], retry["node"][-6:]) == ("NodeLost", cluster.nodes[-1])


def test_a_lease_that_another_ray_job_blocks_warns_and_times_out(shared_workplace, cluster, start, signals):
    cluster.ask("hold", 2)
    run = shared_workplace.finish(start("cluster.lease_timeout=5s"))
    assert (run.code, set(run.verdicts.values())) == (1, {"error"})
    assert "Waiting for a lease on 1 GPU: another tenant" in run.output
    assert "cluster.lease_timeout" in run.cells["vars.n=a"]["reason"]
    assert not list(signals.iterdir())


def test_an_idle_lease_is_released_and_a_dead_runners_cells_end(cluster, start, signals):
    process = start()
    eventually(lambda: (signals / "a-1").exists() and (signals / "b-1").exists())
    assert cluster.ask("free_gpus") == 0
    let_finish(signals, "a")
    eventually(lambda: cluster.ask("free_gpus") == 1)
    assert process.poll() is None and cell_processes(cluster)
    process.kill()
    eventually(lambda: not cell_processes(cluster) and not cluster.work_folders())


def test_a_cluster_that_is_not_there_breaks_the_run(workplace):
    run = workplace.run("suite=smoke", "cluster.address=127.0.0.1:1")
    assert run.code == 3 and "cannot reach the Ray cluster at cluster.address=127.0.0.1:1" in run.output


JOB = """
    import os, subprocess, sys
    from ray_cluster import RayCluster

    with RayCluster(dashboard=True) as cluster:
        cluster.ask("add", 2, 1)
        submit = ["ray", "job", "submit", "--address", f"http://{cluster.dashboard}", "--working-dir", "job"]
        for address in ("auto", "null"):
            folder = os.path.abspath(address)
            run = ["matrixrun", "suite=s", f"cluster.address={address}", f"reports.dir={folder}"]
            subprocess.run([*submit, "--", *run], env={**os.environ, **cluster.env}, check=True)
    """


@pytest.mark.slow
def test_it_works_inside_ray_job_submit(workplace):
    if not can_unshare("-rn"):
        pytest.skip("Ray's dashboard is started only where nothing but loopback can be reached")
    workplace.write("job/mine.py", "def run(config): print('hello from', config['vars']['n'])")
    workplace.write("job/suites/s.yaml", "{set: {function: 'mine:run'}, matrix: {vars.n: [1, 2]}}")
    workplace.write("submit.py", JOB)
    path = f"{Path(sys.executable).parent}:{workplace.env['PATH']}"
    env = {
        **workplace.env,
        "PATH": path,
        "PYTHONPATH": str(Path(__file__).parents[1] / "helpers"),
        "HOME": "/nowhere",
    }
    command = ["unshare", "-rn", "sh", "-c", "ip link set lo up && exec python submit.py"]
    done = subprocess.run(command, cwd=workplace.path, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    for folder in ("auto", "null"):
        cells = json.loads((workplace.path / folder / "results.json").read_text())["cells"]
        assert [cell["verdict"] for cell in cells] == ["passed", "passed"]
