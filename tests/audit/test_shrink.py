"""`matrixrun shrink`, through the command line and real processes."""

import pytest
import yaml

SUITE = """
    set:
      function: faults:run
      resources.cpus: 0.5
      vars.fault: needs_three_things
      engine.block_size: 16
      engine.swap_space: 4
      env.FUSED: "1"
      env.HF_TOKEN: hf_thisIsOnlyATest0123456789
    include:
      - {parallel.tp: 1}
      - {parallel.tp: 8, parallel.pp: 2}
"""


@pytest.fixture(scope="module")
def red(faulty):
    faulty.write("suites/s.yaml", SUITE)
    return faulty.run("suite=s")


@pytest.fixture(scope="module")
def shrunk(faulty, red):
    (command,) = (line for line in red.output.splitlines() if "matrixrun shrink" in line)
    return faulty.run(*command.split()[2:])


def test_it_ends_with_only_the_settings_that_the_cause_needs(red, shrunk):
    assert shrunk.code == 0, shrunk.output
    settings = yaml.safe_load((red.folder / "shrink-1/suite.yaml").read_text())["set"]

    assert {key: v for key, v in settings.items() if key.startswith(("parallel", "engine", "env."))} == {
        "parallel.tp": 2,
        "engine.block_size": 16,
        "env.FUSED": "1",
    }


def test_a_step_to_another_failure_is_not_taken(shrunk):
    assert "  ~engine.block_size: another failure: KeyError: 'no such layer'\n" in shrunk.output
    assert "  ~env.FUSED: passes\n" in shrunk.output
    assert "  ~engine.swap_space: same cause\n" in shrunk.output


def test_the_report_has_the_error_the_config_and_the_versions(red, shrunk):
    report = (red.folder / "shrink-1/report.md").read_text()

    assert report in shrunk.output
    for part in ("IndexError: buffer overrun at slot 17", "parallel.tp: 2", "\npython 3.", "\nray 2."):
        assert part in report


def test_it_leaves_the_run_as_the_latest_and_writes_no_secret(red, shrunk):
    files = [path for path in (red.folder / "shrink-1").rglob("*") if path.is_file()]

    assert shrunk.folder == red.folder
    assert [path for path in files if b"thisIsOnlyATest" in path.read_bytes()] == []


def test_a_cell_that_passed_is_refused(red, faulty):
    done = faulty.run("shrink", red.folder, "--cell", "parallel.tp=1")

    assert (done.code, "its verdict is passed" in done.output) == (2, True)


@pytest.mark.slow
def test_the_suite_that_it_writes_fails_the_same_way(red, shrunk, faulty):
    again = faulty.run(f"suite={red.folder}/shrink-1/suite.yaml", "reports.dir=again")

    assert (again.code, "IndexError: buffer overrun at slot 17" in again.output) == (1, True)


@pytest.mark.slow
def test_it_says_so_when_the_failure_does_not_come_back(red, faulty):
    done = faulty.run("shrink", red.folder, "env.FUSED=0", "reports.dir=gone")

    assert (done.code, "It does not fail that way now" in done.output) == (1, True)


@pytest.mark.slow
def test_given_overrides_it_runs_them_first(here):
    words = ["shrink", "function=faults:run", "parallel.tp=4", "engine.seed=1"]

    assert here.run(*words, "vars.fault=none").code == 5
    done = here.run(*words, "vars.fault=wide_and_compiled")

    report = done.output.partition("### Smallest")[2]
    assert (done.code, "parallel.tp: 2" in report, "seed" in report) == (0, True, False)


@pytest.mark.slow
def test_a_test_of_pytest_shrinks_alone(here):
    here.write(
        "test_it.py",
        """
        import os
        def test_sound(): pass
        def test_fused(): assert "FUSED" not in os.environ, "fused kernel"
        """,
    )
    here.write(
        "suites/s.yaml", "set: {driver: pytest, pytest.tests: [test_it.py], env.FUSED: a, env.IDLE: b}"
    )

    done = here.run("shrink", "suite=s")

    report = done.output.partition("### Smallest")[2]
    assert (done.code, "test_fused" in report, "FUSED" in report, "IDLE" in report) == (0, True, True, False)
