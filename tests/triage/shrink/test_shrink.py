"""Tests `matrixrun shrink`, through the command line and real processes."""

import pytest
import yaml

pytestmark = pytest.mark.ray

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
def failed_run(shared_project):
    shared_project.write("suites/s.yaml", SUITE)
    return shared_project.run("suite=s")


@pytest.fixture(scope="module")
def shrink_run(shared_project, failed_run):
    (command,) = (line for line in failed_run.output.splitlines() if "matrixrun shrink" in line)
    return shared_project.run(*command.split()[2:])


def test_only_the_settings_that_the_cause_needs_remain(failed_run, shrink_run):
    assert shrink_run.code == 0, shrink_run.output
    settings = yaml.safe_load((failed_run.folder / "shrink-1/suite.yaml").read_text())["set"]

    assert {
        key: value for key, value in settings.items() if key.startswith(("parallel", "engine", "env."))
    } == {
        "parallel.tp": 2,
        "engine.block_size": 16,
        "env.FUSED": "1",
    }


def test_a_reduction_that_changes_the_failure_is_rejected(shrink_run):
    assert "  ~engine.block_size: another failure: KeyError: 'no such layer'\n" in shrink_run.output
    assert "  ~env.FUSED: passes\n" in shrink_run.output
    assert "  ~engine.swap_space: same cause\n" in shrink_run.output


def test_the_report_has_the_error_the_config_and_the_versions(failed_run, shrink_run):
    report = (failed_run.folder / "shrink-1/report.md").read_text()

    assert report in shrink_run.output
    for part in ("IndexError: buffer overrun at slot 17", "parallel.tp: 2", "\npython 3.", "\nray 2."):
        assert part in report


def test_the_original_run_stays_the_latest_and_no_secret_is_written(failed_run, shrink_run):
    files = [path for path in (failed_run.folder / "shrink-1").rglob("*") if path.is_file()]

    assert shrink_run.folder == failed_run.folder
    assert [path for path in files if b"thisIsOnlyATest" in path.read_bytes()] == []


def test_a_cell_that_passed_is_refused(failed_run, shared_project):
    result = shared_project.run("shrink", failed_run.folder, "--cell", "parallel.tp=1")

    assert (result.code, "its verdict is passed" in result.output) == (2, True)


@pytest.mark.slow
def test_the_minimal_suite_fails_the_same_way(failed_run, shrink_run, shared_project):
    rerun = shared_project.run(f"suite={failed_run.folder}/shrink-1/suite.yaml", "reports.dir=again")

    assert (rerun.code, "IndexError: buffer overrun at slot 17" in rerun.output) == (1, True)


@pytest.mark.slow
def test_a_failure_that_does_not_reproduce_is_reported(failed_run, shared_project):
    result = shared_project.run("shrink", failed_run.folder, "env.FUSED=0", "reports.dir=gone")

    assert (result.code, "The failure did not reproduce" in result.output) == (1, True)


@pytest.mark.slow
def test_overrides_without_a_run_folder_are_run_first(project):
    arguments = ["shrink", "function=faults:run", "parallel.tp=4", "engine.seed=1"]

    assert project.run(*arguments, "vars.fault=none").code == 5
    result = project.run(*arguments, "vars.fault=wide_and_compiled")

    report = result.output.partition("### Smallest")[2]
    assert (result.code, "parallel.tp: 2" in report, "seed" in report) == (0, True, False)


@pytest.mark.slow
def test_a_single_pytest_test_is_shrunk(project):
    project.write(
        "test_it.py",
        """
        import os
        def test_sound(): pass
        def test_fused(): assert "FUSED" not in os.environ, "fused kernel"
        """,
    )
    project.write(
        "suites/s.yaml", "set: {driver: pytest, pytest.tests: [test_it.py], env.FUSED: a, env.IDLE: b}"
    )

    result = project.run("shrink", "suite=s")

    report = result.output.partition("### Smallest")[2]
    assert (result.code, "test_fused" in report, "FUSED" in report, "IDLE" in report) == (
        0,
        True,
        True,
        False,
    )
