"""Every field of a rule, through the command line and real processes."""

import json
import re
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.ray

# A case for each rule, or for each pair where the order matters: its fault, its rules' fields, its verdict.
CASES = {
    "named": ("overrun", ["error: buffer overrun"], "xfailed"),
    "regex": ("overrun", [r"error: '/^IndexError: .* slot \d+$/'"], "xfailed"),
    "behind_wrapper": ("wrapped", ["error: buffer overrun"], "xfailed"),
    "wrapper": ("wrapped", ["error: EngineDeadError"], "failed"),
    "log_line": ("mentions_overrun", ["error: buffer overrun"], "failed"),
    "other_kind": ("overrun", ["error: buffer overrun, kind: oom"], "failed"),
    "hang_unexpected": ("hang", ["strict: true"], "timeout"),
    "hang_expected": ("hang", ["kind: hang"], "xfailed"),
    "strict": ("none", ["error: buffer overrun"], "xpassed"),
    "lenient": ("none", ["error: buffer overrun, strict: false"], "xpassed"),
    "in_version": ("overrun", ["error: overrun, versions: {ray: '>=2'}"], "xfailed"),
    "past_version": ("overrun", ["error: overrun, versions: {ray: '<2'}"], "failed"),
    "no_package": ("overrun", ["error: overrun, versions: {no-such-package: '>0'}"], "failed"),
    "in_date": ("overrun", ["error: overrun, expires: 2999-01-01"], "xfailed"),
    "expired": ("overrun", ["error: overrun, expires: 2020-01-31"], "failed"),
    "expired_skip": ("none", ["action: skip, expires: 2020-01-31"], "passed"),
    "disabled": ("overrun", ["error: overrun"], "failed"),
    "skip": ("overrun", ["action: skip"], "skipped"),
    "flaky": ("first_attempt", ["action: flaky, error: overrun"], "flaky"),
    "flaky_other": ("first_attempt", ["action: flaky, error: no such layer"], "failed"),
    "flaky_always_fails": ("overrun", ["action: flaky, error: overrun"], "failed"),
    "workaround": (
        "unless_safe",
        ["action: workaround, set: {env.SAFE_MODE: '1', engine.enforce_eager: true}"],
        "passed",
    ),
    "two_workarounds": (
        "unless_safe",
        [
            "action: workaround, set: {env.SAFE_MODE: '1'}",
            "action: workaround, set: {env.SAFE_MODE: '0', engine.enforce_eager: true}",
        ],
        "passed",
    ),
    "first_match": ("overrun", ["error: no such layer", "error: overrun", "error: slot"], "xfailed"),
    "skip_over_xfail": ("overrun", ["error: overrun", "action: skip"], "skipped"),
    "xfail_over_flaky": ("overrun", ["action: flaky, error: overrun", "error: overrun"], "xfailed"),
}
HARDWARE = {
    "device": ("device: cuda", "xfailed"),
    "other_device": ("device: cpu", "failed"),
    "card": ("gpu.name: '*H100*'", "xfailed"),
    "other_card": ("gpu.name: '*A100*'", "failed"),
    "capability": ("gpu.capability: '>=9.0'", "xfailed"),
    "other_capability": ("gpu.capability: '<8.9'", "failed"),
}
ONE_H100 = """
    from types import SimpleNamespace

    NVMLError, nvmlMemory_v2 = type("NVMLError", (Exception,), {}), 2
    nvmlInit = lambda: None
    nvmlDeviceGetCount = lambda: 1
    nvmlDeviceGetHandleByIndex = lambda index: index
    nvmlDeviceGetUUID = lambda handle: "GPU-0"
    nvmlDeviceGetName = lambda handle: "NVIDIA H100 80GB HBM3"
    nvmlDeviceGetCudaComputeCapability = lambda handle: (9, 0)
    nvmlDeviceGetMemoryInfo = lambda handle, version=1: SimpleNamespace(total=80 * 2**30, used=0)
    nvmlDeviceGetComputeRunningProcesses = lambda handle: []
"""


def rule(case, number, fields, when=""):
    name = case + f"_{number}" * (number > 1)
    link = f"https://bugs.example/{name}/"
    return f"  {name}: {{issue: '{link}', reason: It is known., when: {{case: {case}, {when}}}, {fields}}}"


@pytest.fixture(scope="module")
def run(shared_project):
    lines = ["set: {function: 'faults:run', retry.backoff: 0, resources.cpus: 0.5}", "cases:"]
    for case, (fault, _, _) in CASES.items():
        lines.append(f"  {case}: {{set: {{vars.fault: {fault}{', timeout.total: 1' * (fault == 'hang')}}}}}")
    lines += [f"  {case}: {{set: {{vars.fault: overrun, resources.gpus: 1}}}}" for case in HARDWARE]
    lines.append("known_issues:")
    for case, (_, rules, _) in CASES.items():
        lines += [rule(case, number, fields) for number, fields in enumerate(rules, 1)]
    lines += [rule(case, 1, "error: overrun", when) for case, (when, _) in HARDWARE.items()]
    shared_project.write("suites/s.yaml", "\n".join(lines))
    nvml = shared_project.write("nvml/pynvml.py", ONE_H100)
    return shared_project.run(
        "suite=s", "known_issues.disabled.enabled=false", env={"PYTHONPATH": str(nvml.parent)}
    )


@pytest.fixture(scope="module")
def junit(run):
    cases = ElementTree.parse(run.folder / "junit.xml").iter("testcase")
    return {case.get("name").removeprefix("case="): "\n".join(case.itertext()) for case in cases}


def test_each_cell_gets_its_verdict(run):
    assert run.verdicts == {case: row[-1] for case, row in (CASES | HARDWARE).items()}
    assert run.code == 1


def test_only_a_strict_rule_makes_a_pass_red_and_then_says_where_it_is(run, shared_project):
    lines = (shared_project.path / "suites/s.yaml").read_text().splitlines()
    line = next(n for n, text in enumerate(lines, 1) if text.startswith("  strict: {issue"))

    assert (run.cells["strict"]["red"], run.cells["lenient"]["red"]) == (True, False)
    assert f"suites/s.yaml:{line}" in run.cells["strict"]["reason"]


def test_another_failure_is_shown_beside_the_expected_one(junit):
    assert re.search(r"expected: buffer overrun\n +found: +KeyError: 'no such layer'", junit["log_line"])


@pytest.mark.parametrize(
    ("case", "why"),
    [
        ("past_version", r"is dormant: ray is 2\.[\d.]+, not <2"),
        ("no_package", "is dormant: no-such-package is not installed"),
        ("expired", "is expired: it expired on 2020-01-31"),
        ("other_card", "is dormant: it is for other hardware than NVIDIA H100 80GB HBM3"),
    ],
)
def test_a_rule_that_did_not_apply_is_named_for_the_cell_that_failed(run, junit, case, why):
    note = rf"Rule {case} \(https://bugs.example/{case}/\) {why}"

    assert re.search(note, junit[case])
    # These cells share one cause, and the terminal has one block for them all.
    assert re.search(note, run.output)


def test_only_the_error_of_a_flaky_rule_is_retried(run):
    expected = {
        "flaky": 2,
        "flaky_other": 1,
        "flaky_always_fails": 3,
        "named": 1,
        "xfail_over_flaky": 1,
        "skip": 0,
    }

    assert {case: len(run.cells[case]["attempts"]) for case in expected} == expected


def test_a_workaround_keeps_the_id_and_the_report_lists_its_settings(run, junit):
    assert run.cells["workaround"]["id"] == "case=workaround"
    assert "Passed only in this form: env.SAFE_MODE=1, engine.enforce_eager=true" in junit["workaround"]


def test_the_rule_that_decided_is_the_one_reported(run):
    expected = {
        "first_match": ["first_match_2"],
        "skip_over_xfail": ["skip_over_xfail_2"],
        "xfail_over_flaky": ["xfail_over_flaky_2"],
        "disabled": [],
    }

    assert {case: run.cells[case]["rules"] for case in expected} == expected


@pytest.mark.parametrize("report", ["terminal", "junit.xml", "results.json", "summary.md", "report.html"])
def test_every_report_has_the_link(run, report):
    text = run.output if report == "terminal" else (run.folder / report).read_text()
    cases = ("named", "skip", "flaky", "workaround", "strict", "lenient", "log_line")

    assert [case for case in cases if f"https://bugs.example/{case}/" not in text] == []


def test_issues_shows_the_last_outcome_of_each_rule(run, shared_project):
    listed = {
        rule["name"]: rule for rule in json.loads(shared_project.run("issues", "--json").output)["rules"]
    }

    assert listed["named"]["last"]["verdicts"] == {"xfailed": 1}
    assert listed["named"]["last"]["run"] == run.folder.name
    assert listed["skip"]["last"]["verdicts"] == {"skipped": 1}
    assert listed["disabled"]["last"] is None
