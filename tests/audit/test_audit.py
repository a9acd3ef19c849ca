"""`matrixrun audit`, through the command line and real processes."""

import json
from xml.etree import ElementTree

import pytest

SUITE = """
    set: {function: "faults:run", resources.cpus: 0.5}
    cases:
      needed: {set: {vars.fault: overrun}}
      mended: {set: {vars.fault: none}}
      wide: {set: {vars.fault: when_wide}, matrix: {parallel.tp: [1, 2, 4, 8]}}
      changed: {set: {vars.fault: another}}
      huge: {set: {vars.fault: overrun, resources.gpus: 64}}
      old: {set: {vars.fault: overrun}}
      race: {set: {vars.fault: race}}
      skipped: {set: {vars.fault: overrun}}
      skipped_for_nothing: {set: {vars.fault: none}}
      patched: {set: {vars.fault: unless_safe}}
      patched_for_nothing: {set: {vars.fault: slow_when_safe}}
      overdue: {set: {vars.fault: overrun}}
      uncovered: {set: {vars.fault: another}}
    known_issues:
      needed: {issue: o/r#1, reason: Known., when: {case: needed}, error: overrun}
      mended: {issue: o/r#2, reason: Known., when: {case: mended}, error: overrun}
      wide: {issue: o/r#3, reason: Known., when: {case: wide, parallel.tp: ">=2"}, error: overrun}
      changed: {issue: o/r#4, reason: Known., when: {case: changed}, error: overrun}
      huge: {issue: o/r#5, reason: Known., when: {case: huge}, error: overrun}
      old: {issue: o/r#6, reason: Known., when: {case: old}, error: overrun, versions: {ray: "<2"}}
      race: {issue: o/r#7, reason: Known., when: {case: race}, error: overrun, action: flaky}
      skipped: {issue: o/r#8, reason: Known., when: {case: skipped}, action: skip}
      skipped_for_nothing: {issue: o/r#9, reason: Known., when: {case: skipped_for_nothing}, action: skip}
      patched:
        issue: o/r#10
        reason: Known.
        when: {case: patched}
        action: workaround
        set: {env.SAFE_MODE: "1", engine.enforce_eager: true}
      patched_for_nothing:
        issue: o/r#11
        reason: Known.
        when: {case: patched_for_nothing}
        action: workaround
        set: {env.SAFE_MODE: "1"}
      overdue: {issue: o/r#12, reason: Known., when: {case: overdue}, error: overrun, expires: 2020-01-31}
"""
STATES = {
    "needed": ("needed", "still needed"),
    "mended": ("unneeded", "no longer needed"),
    "wide": ("narrower", "needed only for parallel.tp>=4"),
    "changed": ("different", "fails differently now"),
    "huge": ("untested", "could not be tested here"),
    "old": ("untested", "could not be tested here"),
    "race": ("needed", "still needed"),
    "skipped": ("needed", "still needed"),
    "skipped_for_nothing": ("unneeded", "no longer needed"),
    "patched": ("needed", "still needed"),
    "patched_for_nothing": ("unneeded", "no longer needed"),
    "overdue": ("needed", "still needed"),
}


@pytest.fixture(scope="module")
def audited(faulty):
    faulty.write("suites/s.yaml", SUITE)
    return faulty.run("audit")


@pytest.fixture(scope="module")
def rules(audited):
    assert (audited.folder / "audit.json").exists(), audited.output
    return {rule["name"]: rule for rule in json.loads((audited.folder / "audit.json").read_text())["rules"]}


def block(audited, name):
    return audited.output.partition(f"\n{name}: {STATES[name][1]}\n")[2].partition("\n\n")[0]


def test_each_rule_gets_its_state(audited, rules):
    assert {name: (rule["state"], rule["summary"]) for name, rule in rules.items()} == STATES
    assert [name for name in STATES if rules[name]["link"] not in block(audited, name)] == []
    assert audited.code == 1


def test_it_names_the_line_to_edit_and_what_to_write(audited):
    assert "suites/s.yaml:18: remove it" in block(audited, "mended")
    assert 'suites/s.yaml:19: write when: {case: wide, parallel.tp: ">=4"}' in block(audited, "wide")
    assert "set a new date" in block(audited, "overdue")
    assert "edit" not in block(audited, "needed")


def test_a_different_failure_is_shown_beside_the_expected_one_with_its_log(audited, faulty):
    rows = dict(line.split(maxsplit=1) for line in block(audited, "changed").splitlines())

    assert (rows["expected"], rows["found"]) == ("overrun", "KeyError: 'no such layer' (kind bug)")
    assert "no such layer" in (faulty.path / rows["log"]).read_text()


def test_it_says_why_a_rule_was_not_tested(audited):
    assert "64 GPUs" in block(audited, "huge")
    assert "it is dormant: ray is 2." in block(audited, "old")


def test_a_race_gets_several_tries_and_any_other_fault_one(rules):
    assert (rules["race"]["tries"], rules["race"]["failures"]) == (10, 2)
    assert rules["needed"]["tries"] == 1


def test_only_covered_cells_run_and_no_history_hears_of_them(audited, faulty):
    ran = [cell["id"] for cell in json.loads((audited.folder / "trials/results.json").read_text())["cells"]]

    assert [id for id in ran if "uncovered" in id or "parallel.tp=1" in id] == []
    assert not (faulty.path / "reports/history.json").exists()


def test_a_workaround_has_its_cost_in_seconds(audited, rules):
    cost = rules["patched_for_nothing"]["cost"]

    assert cost["with"] >= 0.2
    assert cost["seconds"] == pytest.approx(cost["with"] - cost["without"], abs=0.002)
    assert "with the workaround" in block(audited, "patched_for_nothing")
    assert rules["patched"]["cost"]["seconds"] is None


def test_junit_has_a_case_for_each_rule_which_fails_if_the_rule_should_change(audited):
    cases = list(ElementTree.parse(audited.folder / "junit.xml").iter("testcase"))
    failed = {case.get("name"): case.find("failure") for case in cases if case.find("failure") is not None}

    assert sorted(case.get("name") for case in cases) == sorted(STATES)
    assert set(failed) == {
        "mended",
        "wide",
        "changed",
        "skipped_for_nothing",
        "patched_for_nothing",
        "overdue",
    }
    assert {case.get("name") for case in cases if case.find("skipped") is not None} == {"huge", "old"}
    assert failed["mended"].get("message") == "no longer needed (suites/s.yaml:18)"


def test_with_nothing_to_run_it_still_reports_and_prints_only_json(here, cli):
    here.write("suites/s.yaml", SUITE)

    said = cli("audit", "suite=s", "--only", "case=old", "--json", "reports.dir=out")

    assert said.code == 1  # One rule has expired.
    assert {rule["state"] for rule in json.loads(said.out)["rules"]} == {"untested"}
    assert (here.path / "out/junit.xml").exists()


def test_a_suite_without_rules_passes(cli):
    said = cli("audit", "suite=smoke")

    assert (said.code, said.out.split("\n")[1]) == (0, "Audited 0 rules: none should change.")
