"""Reading rules, and changing their fields with overrides."""

import pytest
from suite_project import COMMAND, Project

from matrixrun.config import search_path

SUITE = COMMAND + "matrix: {parallel.tp: [1, 2]}\n"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def rule_yaml(*fields, name="race", issue="vllm#1"):
    return "\n    ".join((f"known_issues:\n  {name}:", f"issue: {issue}", "reason: Why.", *fields)) + "\n"


def ids_with_rules(matrix):
    return [cell.id for cell in matrix.cells if cell.rules]


@pytest.mark.parametrize(
    ("issue", "link"),
    [
        ("vllm#18851", "https://github.com/vllm-project/vllm/issues/18851"),
        ("ray#7", "https://github.com/ray-project/ray/issues/7"),
        ("a/b.js#7", "https://github.com/a/b.js/issues/7"),
        ("https://example.org/a?b=1#c", "https://example.org/a?b=1#c"),
        ("docs/bugs.md#pp", "docs/bugs.md#pp"),
    ],
)
def test_an_issue_gives_a_link(project, issue, link):
    assert project.cell(COMMAND + rule_yaml(issue=issue)).rules[0].link == link


def test_every_field_is_read(project):
    fields = ("when: {parallel: {tp: '>=1'}, gpu.memory: 20GB}", "versions: {torch: <2.8, vllm: 0.10}")
    more = ("error: /a.b/", "kind: oom", "action: flaky", "strict: no", "expires: 2027/3/4")
    (found,) = project.cell(COMMAND + rule_yaml(*fields, *more)).rules
    assert found.when == ({"parallel.tp": ">=1", "gpu.memory": 20 * 2**30},)
    assert found.versions == {"torch": "<2.8", "vllm": "==0.10.*"}
    assert (found.error, found.kind, found.action, found.strict) == ("/a.b/", "oom", "flaky", False)
    assert (found.expires, found.origin) == ("2027-03-04", "suites/s.yaml:3")


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ("stric: true", "'strict'"),
        ("action: xfial", "'xfail'"),
        ("kind: memory", "oom"),
        ("error: /(/", "regular expression"),
        ("error: ''", "any failure"),
        ("error: {TypeError: x}", "quotes"),
        ("versions: {torch: new}", "specifier"),
        ("expires: 04/03/2027", "year-month-day"),
        ("expires: 2027-02-30", "year-month-day"),
        ("when: {paralel.tp: 2}", "'parallel.tp'"),
        ("when: {gpu.memory: '>=40'}", "unit"),
        ("when: {parallel.tp: '>=two'}", "cannot be compared"),
        ("set: {engine.seed: 1}", "action: workaround"),
    ],
)
def test_a_bad_field_is_named_with_its_line(project, field, expected):
    error = project.error(COMMAND + rule_yaml(field))
    assert error.startswith("suites/s.yaml:6: ")
    assert expected in error


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("known_issues: {a: {reason: r}}", "has no issue"),
        ("known_issues: {a: {issue: 'ray#1'}}", "has no reason"),
        ("known_issues: [{issue: 'ray#1', reason: r}]", "by name"),
        (rule_yaml(issue="18851"), "does not name an issue"),
        (rule_yaml(issue="javascript://x"), "does not name an issue"),
        (rule_yaml("action: workaround"), "has no `set`"),
    ],
)
def test_an_incomplete_rule_is_refused(project, rules, expected):
    assert expected in project.error(COMMAND + rules)


def test_overrides_change_rules(project):
    suite = SUITE + rule_yaml("when: {parallel.tp: 2}")
    assert ids_with_rules(project.matrix(suite)) == ["parallel.tp=2"]
    assert ids_with_rules(project.matrix(suite, "known_issues.race.when.parallel.tp=<2")) == ["parallel.tp=1"]
    assert ids_with_rules(project.matrix(suite, "~known_issues.race")) == []
    disabled = project.matrix(suite, "known_issues.race.enabled=false")
    assert (ids_with_rules(disabled), disabled.suites[0].rules[0].enabled) == ([], False)
    swept = project.matrix(suite, "known_issues.race.enabled=true,false")
    assert (len(swept.cells), ids_with_rules(swept)) == (4, ["known_issues.race.enabled=true,parallel.tp=2"])
    assert "'race'" in project.error(suite, "known_issues.rac.enabled=false")
    assert "'enabled'" in project.error(suite, "known_issues.race.enable=false")


def test_rules_are_ordered_suite_then_project_then_included(project):
    project.write("conf/known_issues/b.yaml", "b: {issue: 'ray#1', reason: r}")
    project.write("conf/known_issues/a.yaml", rule_yaml(name="a"))
    project.write("conf/known_issues/_optional.yaml", rule_yaml(name="asked"))
    assert [rule.name for rule in project.cell(COMMAND).rules] == ["a", "b"]
    including_cell = project.cell("defaults: [/known_issues/_optional]\n" + COMMAND + rule_yaml())
    assert [rule.name for rule in including_cell.rules] == ["race", "a", "b", "asked"]


def test_a_name_is_defined_once_but_may_be_changed(project):
    project.write("conf/known_issues/a.yaml", rule_yaml())
    assert "also defined at" in project.error(COMMAND + rule_yaml())
    assert project.cell(COMMAND + "known_issues: {race: {enabled: false}}").rules == ()


def test_a_shared_rule_may_name_the_paired_axis_of_another_suite(project):
    project.write("conf/known_issues/a.yaml", rule_yaml("when: {shape: wide}"))
    assert "unknown key 'shape'" in project.error(COMMAND)
    project.write("suites/other.yaml", "matrix: {shape: {wide: {parallel.tp: 2}}}")
    assert project.cell(COMMAND).rules == ()


def test_a_workaround_leaves_axes_and_overridden_keys_alone(project):
    suite = "set: {command: [echo, '${vars.a}'], vars.a: 1}\nmatrix: {vars.b: [1]}\n"
    suite += rule_yaml("action: workaround", "when: {vars.a: 1}", "set: {vars: {a: 2, b: 2, c: 2}}")
    cell = project.cell(suite, "vars.c=1")
    assert cell.config["command"] == ["echo", "1"]
    assert cell.patches == {"race": {"vars.a": 2, "command": ["echo", "2"]}}


def test_packaged_rules_apply_only_to_a_suite_that_includes_them(project, monkeypatch):
    monkeypatch.setattr(search_path, "PACKAGED_DIR", project.folder / "packaged")
    project.write("packaged/conf/known_issues/vllm.yaml", rule_yaml())
    assert project.cell(COMMAND).rules == ()
    for item in ("/known_issues/vllm", "{known_issues: [vllm]}"):
        assert [rule.name for rule in project.cell(f"defaults: [{item}]\n{COMMAND}").rules] == ["race"]
