"""The watchdog ends an attempt that makes no progress, saves its stacks, and reports the original fault."""

import pytest

pytestmark = pytest.mark.ray

SUITE = """
    set: {resources.cpus: 0.1, retry.attempts: 1, timeout: {total: 120, silence: 4, grace: 1},
          reports.log_cap: 1MiB}
    cases:
      hangs: {set: {function: "misbehaving:run", vars.do: hangs, timeout.total: 3}}
      command_hangs: {set: {command: [python, misbehaving.py, hangs]}}
      redraws: {set: {function: "misbehaving:run", vars.do: redraws}}
      repeats: {set: {function: "misbehaving:run", vars.do: repeats}}
      advances: {set: {function: "misbehaving:run", vars.do: advances}}
      rank_raises: {set: {command: [python, misbehaving.py, rank_raises], timeout.silence: 100}}
      rank_is_killed: {set: {function: "misbehaving:run", vars.do: rank_is_killed, timeout.silence: 100}}
      logs_an_error: {set: {command: [python, misbehaving.py, works_on_after_an_error], timeout.silence: 100}}
      probes: {set: {command: [python, misbehaving.py, works_on_after_a_failed_probe], timeout.silence: 100}}
      dies_at_once: {set: {function: "misbehaving:run", vars.do: rank_dies_at_once, timeout.silence: 100}}
      loads: {set: {function: "misbehaving:run", vars.do: logs_an_error_and_loads, timeout.silence: 100}}
      dies_later:
        set: {function: "misbehaving:run", vars.do: loses_a_rank_after_a_logged_error, timeout.silence: 100}
      compiles: {set: {function: "misbehaving:run", vars.do: compiles_in_silence}}
      spins: {set: {function: "misbehaving:run", vars.do: spins_beside_a_dead_rank, timeout.silence: 100}}
      stops_slowly:
        set: {function: "misbehaving:run", vars.do: kills_a_rank_at_shutdown, timeout.silence: 100}
      floods: {set: {command: [python, misbehaving.py, floods], timeout.silence: 100}}
      floods_for_ever: {set: {function: "misbehaving:run", vars.do: floods_for_ever}}
    """


@pytest.fixture(scope="module")
def run(shared_workplace):
    shared_workplace.write("suites/s.yaml", SUITE)
    return shared_workplace.run("suite=s")


@pytest.mark.parametrize(
    ("case", "limit"),
    [
        ("hangs", "total"),
        ("command_hangs", "silence"),
        ("redraws", "silence"),
        ("repeats", "silence"),
        ("floods_for_ever", "silence"),
    ],
)
def test_a_cell_without_progress_times_out(run, case, limit):
    cell = run.cells[case]
    assert (cell["verdict"], cell["cause"]["kind"]) == ("timeout", "hang")
    assert f"(timeout.{limit}), in the run phase" in cell["cause"]["message"]
    assert cell["attempts"][0]["leaks"] == []


@pytest.mark.parametrize("case", ["advances", "logs_an_error", "probes", "loads", "compiles"])
def test_a_cell_that_makes_progress_or_handles_its_error_passes(run, case):
    assert run.verdicts[case] == "passed"


@pytest.mark.parametrize("case", ["hangs", "command_hangs"])
def test_the_stack_of_every_process_is_kept(run, case):
    attempt = run.cells[case]["attempts"][0]
    if any("not permitted" in note for note in attempt["notes"]):
        pytest.skip("py-spy may not read other processes here")
    stacks = (run.folder / attempt["stacks"]).read_text()
    assert stacks.count("== pid") == 2
    assert "stuck_in_a_collective" in stacks


@pytest.mark.parametrize(
    ("case", "type"),
    [
        ("rank_raises", "TypeError"),
        ("rank_is_killed", "SIGKILL"),
        ("spins", "TypeError"),
        ("dies_later", "SIGKILL"),
    ],
)
def test_a_dead_rank_ends_the_wait_and_is_the_cause(run, case, type):
    cell = run.cells[case]
    assert (cell["verdict"], cell["cause"]["type"]) == ("failed", type)
    assert "timeout.grace" in cell["attempts"][0]["notes"][-1]


def test_a_flood_keeps_its_head_its_cause_and_its_tail_under_the_cap(run):
    cause, lines = run.cells["floods"]["cause"], run.log("floods").split("\n")
    assert (cause["type"], cause["code"]) == ("IndexError", "[][5]")
    assert lines[cause["line"] - 1].startswith("IndexError")
    assert (lines[0], lines[-2]) == ("the first line", "the last line")
    assert max(len(run.log("floods")), len(run.log("floods_for_ever"))) <= 2**20


def test_no_process_is_left(run, shared_workplace):
    assert run.code == 1
    assert shared_workplace.processes() == []


def test_a_rank_that_is_killed_before_it_is_ever_seen_is_the_cause(run):
    cell = run.cells["dies_at_once"]
    assert (cell["verdict"], cell["cause"]["type"]) == ("failed", "SIGKILL")


def test_a_rank_that_is_killed_while_the_engine_stops_fails_nothing(run):
    assert run.verdicts["stops_slowly"] == "passed", run.cells["stops_slowly"]["reason"]
