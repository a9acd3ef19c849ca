"""An attempt ends and leaves no secret, whatever its cell does to its parents, its channel or its folder."""

import contextlib
import os

import psutil
import pytest
from project import eventually

pytestmark = pytest.mark.ray

SECRET = "hf_made0up0secret"
SUITE = """
    set: {function: "misbehaving:run", resources.cpus: 0.1, retry: {attempts: 2, backoff: 0}}
    matrix:
      vars.do: [stops_its_supervisor, terminates_its_supervisor, stops_its_fork_server_and_guard,
                clears_its_environment, sends_malformed_messages, locks_its_folder, links_to_a_secret]
    """


@pytest.fixture(scope="module")
def run(shared_workplace):
    shared_workplace.write("suites/s.yaml", SUITE)
    return shared_workplace.run("suite=s", env={"HF_TOKEN": SECRET})


@pytest.mark.parametrize(
    ("step", "text"), [("stops_its_supervisor", "was stopped"), ("terminates_its_supervisor", "got a signal")]
)
def test_a_cell_that_signals_its_supervisor_spends_its_attempts(run, step, text):
    cell = run.cells[f"vars.do={step}"]
    assert (cell["verdict"], len(cell["attempts"])) == ("error", 2)
    assert text in cell["cause"]["message"]


@pytest.mark.parametrize(
    "step",
    [
        "stops_its_fork_server_and_guard",
        "clears_its_environment",
        "sends_malformed_messages",
        "locks_its_folder",
    ],
)
def test_a_function_that_returns_passes(run, step):
    assert run.verdicts[f"vars.do={step}"] == "passed"


def test_a_malformed_message_is_noted(run):
    (note,) = run.cells["vars.do=sends_malformed_messages"]["attempts"][0]["notes"]
    assert "PhaseStarted.name" in note


def test_no_secret_is_left_behind_a_link_or_by_a_lost_supervisor(run):
    out = run.folder / run.cells["vars.do=links_to_a_secret"]["attempts"][0]["out"]
    assert (out / "file").read_text().startswith("token=") and not os.path.lexists(out / "folder")
    for path in run.folder.rglob("*"):
        assert SECRET not in path.name and not (path.is_file() and SECRET.encode() in path.read_bytes()), path


def test_no_process_is_left(run, shared_workplace):
    assert shared_workplace.processes() == []


def test_sigterm_to_every_process_leaves_running_cells_not_run(workplace):
    workplace.write("cell.sh", 'trap "exit $1" TERM; touch "started-$1"; sleep 600 & wait')
    workplace.write(
        "suites/s.yaml",
        """
        set: {resources.cpus: 0.1, retry.attempts: 1}
        cases:
          exits_0: {set: {command: [sh, cell.sh, "0"]}}
          exits_1: {set: {command: [sh, cell.sh, "1"]}}
        """,
    )
    runner = workplace.start("suite=s")
    eventually(lambda: len(list(workplace.path.glob("started-*"))) == 2)
    root = psutil.Process(runner.pid)
    for process in [*root.children(recursive=True), root]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    outcome = workplace.finish(runner)
    assert outcome.verdicts == {"exits_0": "not_run", "exits_1": "not_run"}
    eventually(lambda: not workplace.processes())
