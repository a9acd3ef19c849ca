"""Tests `matrixrun audit`, through the command line and real processes."""

import json
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.ray

SUITE = """
    set: {function: "faults:run", resources.cpus: 0.5}
    cases:
      needed: {set: {vars.fault: overrun}}
      fixed: {set: {vars.fault: none}}
      wide: {set: {vars.fault: when_wide}, matrix: {parallel.tp: [1, 2, 4, 8]}}
      changed: {set: {vars.fault: unrelated_error}}
      huge: {set: {vars.fault: overrun, resources.gpus: 64}}
      old: {set: {vars.fault: overrun}}
      race: {set: {vars.fault: race}}
      skipped: {set: {vars.fault: overrun}}
      needless_skip: {set: {vars.fault: none}}
      patched: {set: {vars.fault: unless_safe}}
      needless_patch: {set: {vars.fault: slow_when_safe}}
      expired: {set: {vars.fault: overrun}}
      uncovered: {set: {vars.fault: unrelated_error}}
    known_issues:
      needed: {issue: o/r#1, reason: Known., when: {case: needed}, error: overrun}
      fixed: {issue: o/r#2, reason: Known., when: {case: fixed}, error: overrun}
      wide: {issue: o/r#3, reason: Known., when: {case: wide, parallel.tp: ">=2"}, error: overrun}
      changed: {issue: o/r#4, reason: Known., when: {case: changed}, error: overrun}
      huge: {issue: o/r#5, reason: Known., when: {case: huge}, error: overrun}
      old: {issue: o/r#6, reason: Known., when: {case: old}, error: overrun, versions: {ray: "<2"}}
      race: {issue: o/r#7, reason: Known., when: {case: race}, error: overrun, action: flaky}
      skipped: {issue: o/r#8, reason: Known., when: {case: skipped}, action: skip}
      needless_skip: {issue: o/r#9, reason: Known., when: {case: needless_skip}, action: skip}
      patched:
        issue: o/r#10
        reason: Known.
        when: {case: patched}
        action: workaround
        set: {env.SAFE_MODE: "1", engine.enforce_eager: true}
      needless_patch:
        issue: o/r#11
        reason: Known.
        when: {case: needless_patch}
        action: workaround
        set: {env.SAFE_MODE: "1"}
      expired: {issue: o/r#12, reason: Known., when: {case: expired}, error: overrun, expires: 2020-01-31}
"""
STATES = {
    "needed": ("needed", "still needed"),
    "fixed": ("unneeded", "no longer needed"),
    "wide": ("narrower", "needed only for parallel.tp>=4"),
    "changed": ("different", "fails differently now"),
    "huge": ("untested", "could not be tested here"),
    "old": ("untested", "could not be tested here"),
    "race": ("needed", "still needed"),
    "skipped": ("needed", "still needed"),
    "needless_skip": ("unneeded", "no longer needed"),
    "patched": ("needed", "still needed"),
    "needless_patch": ("unneeded", "no longer needed"),
    "expired": ("needed", "still needed"),
}


@pytest.fixture(scope="module")
def audit_run(shared_project):
    shared_project.write("suites/s.yaml", SUITE)
    return shared_project.run("audit")


@pytest.fixture(scope="module")
def rules(audit_run):
    assert (audit_run.folder / "audit.json").exists(), audit_run.output
    return {rule["name"]: rule for rule in json.loads((audit_run.folder / "audit.json").read_text())["rules"]}


def rule_output(audit_run, name):
    return audit_run.output.partition(f"\n{name}: {STATES[name][1]}\n")[2].partition("\n\n")[0]


def test_each_rule_gets_its_state(audit_run, rules):
    assert {name: (rule["state"], rule["summary"]) for name, rule in rules.items()} == STATES
    assert [name for name in STATES if rules[name]["link"] not in rule_output(audit_run, name)] == []
    assert audit_run.code == 1


def test_the_report_names_the_line_to_edit_and_the_new_text(audit_run):
    assert "suites/s.yaml:18: remove it" in rule_output(audit_run, "fixed")
    assert 'suites/s.yaml:19: write when: {case: wide, parallel.tp: ">=4"}' in rule_output(audit_run, "wide")
    assert "set a new date" in rule_output(audit_run, "expired")
    assert "edit" not in rule_output(audit_run, "needed")


def test_a_different_failure_is_shown_beside_the_expected_one_with_its_log(audit_run, shared_project):
    rows = dict(line.split(maxsplit=1) for line in rule_output(audit_run, "changed").splitlines())

    assert (rows["expected"], rows["found"]) == ("overrun", "KeyError: 'no such layer' (kind bug)")
    assert "no such layer" in (shared_project.path / rows["log"]).read_text()


def test_the_report_says_why_a_rule_was_not_tested(audit_run):
    assert "64 GPUs" in rule_output(audit_run, "huge")
    assert "it is dormant: ray is 2." in rule_output(audit_run, "old")


def test_a_race_gets_several_tries_and_any_other_fault_one(rules):
    assert (rules["race"]["tries"], rules["race"]["failures"]) == (10, 2)
    assert rules["needed"]["tries"] == 1


def test_only_covered_cells_run_and_no_history_is_written(audit_run, shared_project):
    ran = [cell["id"] for cell in json.loads((audit_run.folder / "trials/results.json").read_text())["cells"]]

    assert [id for id in ran if "uncovered" in id or "parallel.tp=1" in id] == []
    assert not (shared_project.path / "reports/history.json").exists()


def test_a_workaround_has_its_cost_in_seconds(audit_run, rules):
    cost = rules["needless_patch"]["cost"]

    assert cost["with"] >= 0.2
    assert cost["seconds"] == pytest.approx(cost["with"] - cost["without"], abs=0.002)
    assert "with the workaround" in rule_output(audit_run, "needless_patch")
    assert rules["patched"]["cost"]["seconds"] is None


def test_junit_has_a_case_for_each_rule_which_fails_if_the_rule_should_change(audit_run):
    cases = list(ElementTree.parse(audit_run.folder / "junit.xml").iter("testcase"))
    failed = {case.get("name"): case.find("failure") for case in cases if case.find("failure") is not None}

    assert sorted(case.get("name") for case in cases) == sorted(STATES)
    assert set(failed) == {
        "fixed",
        "wide",
        "changed",
        "needless_skip",
        "needless_patch",
        "expired",
    }
    assert {case.get("name") for case in cases if case.find("skipped") is not None} == {"huge", "old"}
    assert failed["fixed"].get("message") == "no longer needed (suites/s.yaml:18)"


def test_with_nothing_to_run_it_still_reports_and_prints_only_json(project, cli):
    project.write("suites/s.yaml", SUITE)

    result = cli("audit", "suite=s", "--only", "case=old", "--json", "reports.dir=out")

    assert result.code == 1  # One rule has expired.
    assert {rule["state"] for rule in json.loads(result.out)["rules"]} == {"untested"}
    assert (project.path / "out/junit.xml").exists()


def test_a_suite_without_rules_passes(cli):
    result = cli("audit", "suite=smoke")

    assert (result.code, result.out.split("\n")[1]) == (0, "Audited 0 rules: none should change.")
