"""The packaged rules, against replays of their failures under the version numbers that had them."""

import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
ENVIRONMENTS = {
    "v085": {"vllm": "0.8.5.post1", "torch": "2.6.0+cu124"},
    "v09": {"vllm": "0.9.1", "torch": "2.7.0+cu126"},
    "v010": {"vllm": "0.10.2", "torch": "2.8.0rc1"},
}
SUITE = """
    defaults: [/known_issues/vllm, _self_]
    set: {function: "faults:run", parallel.tp: 2, parallel.replicas: 2, environment.python: "${vars.env}"}
    cases:
      race:
        set: {vars.fault: compile_cache_race}
        matrix: {vars.env: [./v09, ./v010]}
      race_alone:
        set: {vars.fault: compile_cache_race, parallel.replicas: 1, vars.env: ./v09}
      race_escaped:
        set: {vars.fault: none, vars.env: ./v09}
      workers:
        set: {vars.fault: executor_without_workers}
        matrix: {vars.env: [./v085, ./v09]}
      workers_after_oom:
        set: {vars.fault: out_of_memory_then_no_workers, vars.env: ./v085}
"""


@pytest.fixture(scope="module")
def run(shared_project):
    for name, packages in ENVIRONMENTS.items():
        venv.create(shared_project.path / name, symlinks=True)
        site = next((shared_project.path / name).glob("lib/*/site-packages"))
        for package, version in packages.items():
            shared_project.write(site / f"{package}-{version}.dist-info/METADATA", f"Version: {version}\n")
    shared_project.write("suites/replay.yaml", SUITE)
    return shared_project.run("suite=replay")


@pytest.mark.ray
@pytest.mark.parametrize(
    ("cell", "rule", "issue"),
    [
        ("race,vars.env=./v09", "compile_cache_race", 18851),
        ("workers,vars.env=./v085", "executor_without_workers", 17811),
    ],
)
def test_a_rule_xfails_its_failure_under_its_versions(run, cell, rule, issue):
    assert (run.verdicts[cell], run.cells[cell]["rules"]) == ("xfailed", [rule])
    assert f"https://github.com/vllm-project/vllm/issues/{issue}" in run.cells[cell]["reason"]


@pytest.mark.ray
@pytest.mark.parametrize(
    ("cell", "why"),
    [
        ("race,vars.env=./v010", "torch is 2.8.0rc1, not <2.8"),
        ("workers,vars.env=./v09", "vllm is 0.9.1, not ==0.8.5"),
    ],
)
def test_under_later_versions_the_same_failure_is_red(run, cell, why):
    assert run.verdicts[cell] == "failed"
    assert why in run.output


@pytest.mark.ray
def test_the_race_rule_needs_two_replicas_and_allows_a_pass(run):
    assert run.verdicts["race_alone"] == "failed"
    assert (run.verdicts["race_escaped"], run.cells["race_escaped"]["red"]) == ("xpassed", False)


@pytest.mark.ray
def test_the_fault_behind_the_missing_workers_is_not_hidden(run):
    cell = run.cells["workers_after_oom"]

    assert (cell["verdict"], cell["attempts"][-1]["cause"]["kind"]) == ("failed", "oom")


def test_check_finds_nothing_in_what_is_packaged(cli):
    result = cli("check")

    assert result.code == 0
    assert "packaged suites" in result.out


def test_a_rule_with_no_upstream_issue_has_its_page(cli):
    links = [line.split()[1] for line in cli("issues").out.splitlines() if line.startswith("  issue")]
    pages = [link for link in links if not link.startswith("https://")]

    assert pages
    assert [page for page in pages if not (ROOT / page.partition("#")[0]).is_file()] == []
