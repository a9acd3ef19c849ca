"""Input that could be read in two ways, and results that the environment must not change."""

import json

import pytest
import yaml

pytestmark = pytest.mark.ray

SUITE = "set: {command: [echo]}\nmatrix: {vars.v: [2.9, 2.10, 2.1, postgres]}\n"


@pytest.fixture
def project(workplace):
    workplace.write("suites/s.yaml", SUITE)
    return workplace


def ids(project, *arguments, **options):
    done = project.run("plan", "suite=s", "--json", *arguments, **options)
    return [cell["id"] for cell in json.loads(done.output)["cells"]]


def test_a_filter_distinguishes_2_10_from_2_1(project):
    assert ids(project, "--only", "vars.v=2.10") == ["vars.v='2.10'"]
    refused = project.run("plan", "suite=s", "--only", "vars.v>=2.10")
    assert refused.code == 2 and "write >=2.10.0 for a version, or >=2.1 for a number" in refused.output


def test_a_weak_password_in_the_environment_changes_no_id(project):
    assert len(ids(project, "--cell", "vars.v=postgres", env={"POSTGRES_PASSWORD": "postgres"})) == 1


def test_a_sweep_may_mix_accents_and_quotes(project):
    assert ids(project, "vars.v=é,'a, b'", "-m") == ["vars.v='é'", "vars.v='a, b'"]


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [(["device=gpu"], "did you mean 'cuda'?"), (["--onyl", "a"], "did you mean '--only'?")],
)
def test_a_typo_gets_a_suggestion(project, arguments, hint):
    assert hint in project.run("plan", "suite=s", *arguments).output


def test_the_printed_config_has_the_workarounds_and_the_plan_names_an_overridden_one(project):
    rule = "known_issues: {w: {issue: o/r#1, reason: Known., action: workaround, set: {engine.seed: 4}}}"
    project.write("suites/s.yaml", f"set: {{command: [echo], engine.seed: 3}}\n{rule}")
    assert yaml.safe_load(project.run("suite=s", "--cfg", "job").output)["engine"] == {"seed": 4}
    assert "rule w changes nothing" in project.run("plan", "suite=s", "engine.seed=5").output


def test_a_filtered_run_calls_its_evidence_partial_and_an_exit_keeps_its_status(project):
    project.write("job.py", "import sys\ndef run(config): sys.exit(config.vars.code)")
    sweep = ["function=job:run", "vars.code=0,3,4,words", "-m"]
    run = project.run(*sweep, "--only", "vars.code!=4")
    assert "the evidence is partial: this run leaves out 1 cell of the matrix" in run.output
    assert [run.cells[f"vars.code={code}"]["reason"] for code in (3, "words")] == [
        "ExitStatus: the process exited with status 3",
        "SystemExit: words",
    ]


def test_a_pytest_tests_log_records_reach_the_cells_log(project):
    project.write("test_it.py", "import logging\ndef test(): logging.getLogger('x').warning('step one')")
    run = project.run("pytest.tests=[test_it.py]")
    assert "step one" in run.log("pytest.test=test_it.py::test")
