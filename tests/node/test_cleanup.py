"""Whatever an attempt leaves behind is removed, and is reported as that cell's leak."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from project import eventually

pytestmark = pytest.mark.ray

SUITE = """
    set: {function: "misbehaving:run", resources.cpus: 0.1, retry.backoff: 0}
    matrix:
      vars.do: [passes, escapes, shuts_down_slowly, leaves_a_thread, leaves_shared_memory, leaves_temp_files,
                kills_its_group, kills_its_supervisor_once]
    """


@pytest.fixture(scope="module")
def bystanders():
    segment = Path(f"/dev/shm/matrixrun-bystander-{os.getpid()}")
    segment.write_text("mine")
    process = subprocess.Popen(["sleep", "603"])
    yield process, segment
    process.kill()
    process.wait()
    segment.unlink()


@pytest.fixture(scope="module")
def run(shared_workplace, bystanders):
    shared_workplace.write("suites/s.yaml", SUITE)
    return shared_workplace.run("suite=s")


def leaks(run, name):
    return [leak for attempt in run.cells[f"vars.do={name}"]["attempts"] for leak in attempt["leaks"]]


def read_output(run, name, file):
    return json.loads((run.folder / run.cells[f"vars.do={name}"]["attempts"][0]["out"] / file).read_text())


def test_no_process_outlives_the_run(run, shared_workplace):
    assert len(run.cells) == 8
    assert shared_workplace.processes() == []


def test_each_escaped_process_is_blamed_on_its_cell(run):
    found = leaks(run, "escapes")
    assert {leak["kind"] for leak in found} == {"process"}
    for command in ("time.sleep(600)", "sleep 601", "sleep 602", "sleep 603"):
        assert sum(command in leak["detail"] for leak in found) == 1
    assert run.verdicts["vars.do=escapes"] == "passed"
    assert leaks(run, "passes") == []


def test_an_ordinary_shutdown_is_no_leak(run):
    assert leaks(run, "shuts_down_slowly") == []


def test_a_function_that_returns_passes_though_its_process_does_not_exit(run):
    assert run.verdicts["vars.do=leaves_a_thread"] == "passed"
    assert [leak["kind"] for leak in leaks(run, "leaves_a_thread")] == ["process"]


def test_segments_and_semaphores_are_removed_and_blamed(run):
    names = read_output(run, "leaves_shared_memory", "names")
    assert [leak["detail"].split()[0] for leak in leaks(run, "leaves_shared_memory")] == [
        f"/dev/shm/{n}" for n in names
    ]
    assert not any(Path("/dev/shm", name).exists() for name in names)


def test_temp_files_are_removed(run):
    folder = Path(read_output(run, "leaves_temp_files", "folder"))
    assert not any(path.exists() for path in (folder, *folder.parents[:4]))


def test_a_cell_that_kills_its_group_cannot_reach_its_supervisor(run):
    cell = run.cells["vars.do=kills_its_group"]
    assert (cell["verdict"], cell["cause"]["type"]) == ("failed", "SIGKILL")
    assert len(leaks(run, "kills_its_group")) == len(cell["attempts"])


def test_a_killed_supervisor_costs_one_attempt(run):
    cell = run.cells["vars.do=kills_its_supervisor_once"]
    assert (cell["verdict"], cell["attempts"][0]["cause"]["type"]) == ("flaky", "SupervisorLost")


def test_bystanders_survive(run, bystanders):
    process, segment = bystanders
    assert process.poll() is None
    assert segment.read_text() == "mine"


def test_without_a_private_dev_shm_only_what_is_provably_the_cells_is_removed(workplace):
    """Shared memory that an unrelated process creates, or that the cell only maps, is not the cell's leak."""
    workplace.write(
        "suites/s.yaml",
        """
        set: {leaks: fail}
        cases:
          leaker:
            set: {command: [sh, -c, 'touch began; until [ -e made ]; do sleep 0.05; done;
                  exec 3< "$0"; python misbehaving.py leaves_shared_memory', "${oc.env:BORROWED}"]}
        """,
    )
    idle, borrowed = (Path(f"/dev/shm/matrixrun-{name}-{os.getpid()}") for name in ("idle", "borrowed"))
    prefix = ["setpriv", "--bounding-set=-sys_admin"] if os.geteuid() == 0 else []
    process = workplace.start("suite=s", prefix=prefix, env={"BORROWED": str(borrowed)})
    try:
        eventually((workplace.path / "began").exists)
        idle.touch()
        with borrowed.open("w"):
            (workplace.path / "made").touch()
            run = workplace.finish(process)
        attempt = run.cells["leaker"]["attempts"][0]
        names = json.loads((run.folder / attempt["out"] / "names").read_text())
        assert idle.exists() and borrowed.exists()
        assert not any(Path("/dev/shm", name).exists() for name in names)
        assert len(attempt["leaks"]) == 2
        assert str(idle) in attempt["notes"][0]
        assert (run.code, run.verdicts) == (1, {"leaker": "failed"})
    finally:
        idle.unlink(missing_ok=True)
        borrowed.unlink(missing_ok=True)
