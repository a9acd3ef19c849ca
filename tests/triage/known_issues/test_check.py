"""Tests `matrixrun check`: each finding, and similar rules that must not be reported."""

import shlex
from pathlib import Path
from re import search

import pytest
import yaml

CELLS = "set: {command: [echo]}\nmatrix: {parallel.tp: [1, 2, 4]}\n"
HOOKS = Path(__file__).parents[3] / ".pre-commit-hooks.yaml"


def rules(*fields):
    """Return a `known_issues` block. Its first rule is r1, on line 4 of the suite."""
    lines = [f"  r{n}: {{issue: o/r#{n}, reason: Known., {text}}}\n" for n, text in enumerate(fields, 1)]
    return "known_issues:\n" + "".join(lines)


@pytest.mark.parametrize(
    ("fields", "finding"),
    [
        (["error: boom, when: {parallel.tp: 8}"], "4: rule r1 matches no cell"),
        (["error: boom, expires: 2020-01-31"], "4: rule r1 expired on 2020-01-31"),
        (["action: workaround, set: {parallel.tp: 8}"], "4: rule r1 changes no cell"),
        (["strict: false"], "4: rule r1 has no `error`"),
        (["action: flaky"], "4: rule r1 has no `error`"),
        (["kind: oom"], "4: rule r1 has no `error`"),
        (["error: EngineDeadError"], "4: rule r1 has only a wrapper"),
        (["error: Engine core initialization failed"], "4: rule r1 has only a wrapper"),
        (["error: '/RayTaskError|ActorDiedError/'"], "4: rule r1 has only a wrapper"),
        (["error: '/.*/'"], "4: rule r1 has an `error` that matches any failure"),
        (["error: '/boom|/'"], "4: rule r1 has an `error` that matches any failure"),
        (["error: Error"], "4: rule r1 has an `error` that matches any failure"),
        (["error: boom", "error: boom, when: {parallel.tp: 2}"], "5: rule r2 is shadowed by r1"),
        (["error: boom", "error: big boom"], "5: rule r2 is shadowed by r1"),
        (["error: /b.om/", "error: boom"], "5: rule r2 is shadowed by r1"),
        (["error: boom", "action: skip"], "4: rule r1 is shadowed by r2"),
        (["error: boom, action: flaky", "error: boom"], "4: rule r1 is shadowed by r2"),
        (
            [
                "action: skip, when: {parallel.tp: 1}",
                "action: skip, when: {parallel.tp: '>1'}",
                "error: boom",
            ],
            "6: rule r3 is shadowed by r1 (suites/s.yaml:4) and r2 (suites/s.yaml:5)",
        ),
        (
            ["action: workaround, set: {env.A: a}", "action: workaround, set: {env.A: b}"],
            "5: rule r2 is shadowed by r1",
        ),
    ],
)
def test_a_finding_names_the_rule_and_its_line(project, cli, fields, finding):
    project.write("suites/s.yaml", CELLS + rules(*fields))

    result = cli("check")

    assert result.out.startswith(f"suites/s.yaml:{finding}")
    assert (result.code, result.out.rpartition(": ")[2]) == (1, "1 finding.\n")


@pytest.mark.parametrize(
    "fields",
    [
        ["error: boom, when: {parallel.tp: '>=2'}, expires: 2999-01-01"],
        ["error: boom, when: {device: cuda, gpu.name: '*H100*'}"],
        ["error: boom, versions: {torch: '<1'}"],
        ["error: boom, when: {parallel.tp: 8}, enabled: false"],
        ["kind: hang"],
        ["action: skip"],
        ["error: 'IndexError: list index'"],
        ["error: boom, when: {parallel.tp: 2}", "error: boom"],
        ["error: boom", "error: bang"],
        ["error: big boom", "error: boom"],
        ["error: boom", "kind: hang"],
        ["error: /boom$/", "error: boom"],
        ["action: skip, versions: {torch: '<2.8'}", "error: boom"],
        ["action: skip, when: {gpu.name: '*T4*'}", "error: boom"],
        ["action: skip, when: {device: cpu}", "error: boom"],
        ["action: workaround, set: {env.A: a}", "action: workaround, set: {env.B: b}"],
    ],
)
def test_valid_rules_pass(project, cli, fields):
    project.write("suites/s.yaml", CELLS + rules(*fields))

    result = cli("check")

    assert (result.code, result.out.rpartition(": ")[2]) == (0, "no findings.\n"), result.out


@pytest.mark.parametrize(
    ("reason", "is_cut"),
    [
        ("Revisit when #18851 closes", True),
        ("See PR # 12", True),
        ("'See #12'", False),
        ("See vllm#12", False),
    ],
)
def test_a_reason_cut_by_a_yaml_comment_is_reported(project, cli, reason, is_cut):
    rule = f"known_issues:\n  r:\n    issue: o/r#1\n    error: boom\n    reason: {reason}\n"
    project.write("suites/s.yaml", CELLS + rule)

    result = cli("check")

    assert (result.code, "suites/s.yaml:7: rule r has a reason that YAML cuts" in result.out) == (
        is_cut,
        is_cut,
    )


def test_a_broken_suite_does_not_stop_the_others_from_being_checked(project, cli):
    project.write("suites/a.yaml", "set: {command: [echo], parallel.tpp: 2}")
    project.write("suites/b.yaml", "matrix: [")
    project.write("suites/c.yaml", CELLS + rules("strict: false"))
    project.write("suites/d.yaml", "set: {command: [touch, ran]}")

    result = cli("check")

    assert [line[:13] for line in result.out.splitlines() if line.startswith("suites/")] == [
        f"suites/{name}.yaml" for name in "abc"
    ]
    assert result.code == 1
    assert not (project.path / "ran").exists()
    assert not (project.path / "reports").exists()


def test_a_shared_rule_needs_a_cell_in_just_one_suite(project, cli):
    project.write("suites/a.yaml", CELLS)
    project.write("suites/b.yaml", "set: {command: [echo]}")
    project.write(
        "conf/known_issues/ours.yaml",
        rules("error: x1, when: {parallel.tp: 4}", "error: x2, when: {parallel.tp: 8}"),
    )

    assert cli("check").out.startswith("conf/known_issues/ours.yaml:3: rule r2 matches no cell")
    assert cli("check", "suite=b").code == 0


def test_a_packaged_rule_that_covers_nothing_is_not_reported(project, cli):
    project.write("suites/s.yaml", "defaults: [/known_issues/vllm, _self_]\nset: {command: [echo]}")

    assert cli("check").code == 0


def test_coverage_and_shards_are_ignored(project, cli):
    corners = [
        f"error: x{a}{b}{c}, when: {{vars.a: {a}, vars.b: {b}, vars.c: {c}}}"
        for a in "01"
        for b in "01"
        for c in "01"
    ]
    grid = "set: {command: [echo]}\nmatrix: {vars.a: [0, 1], vars.b: [0, 1], vars.c: [0, 1]}\n"
    project.write("suites/s.yaml", grid + rules(*corners))

    assert cli("check", "coverage=pairwise", "shard=1/2").code == 0


def test_a_filter_makes_no_rule_look_unused(project, cli):
    project.write("suites/s.yaml", CELLS + rules("error: boom, when: {parallel.tp: 4}"))

    assert cli("check", "suite=s", "--only", "parallel.tp=1").code == 0


def test_an_unknown_suite_is_bad_usage(cli):
    assert cli("check", "suite=nonesuch").code == 2


def test_the_pre_commit_hook_checks_on_any_change_to_a_suite_or_a_rule(project, cli):
    (hook,) = yaml.safe_load(HOOKS.read_text())
    project.write("suites/s.yaml", CELLS + rules("strict: false"))
    paths = {"suites/s.yaml": True, "conf/known_issues/a.yml": True, "src/conf.py": False}

    assert cli(*shlex.split(hook["entry"])[1:]).code == 1
    assert {path: bool(search(hook["files"], path)) for path in paths} == paths


def test_a_misspelt_axis_is_reported_but_an_unset_key_is_not(project, cli):
    suite = """
        set: {command: [echo]}
        matrix: {vars.size: [1, 2]}
        exclude: [{vars.sizes: 1}]
        adjust: [{when: {vars.fast: true}, set: {vars.rows: 1}}]
        """
    project.write("suites/s.yaml", suite)
    result = cli("check")
    assert result.out.startswith(
        "suites/s.yaml:3: no cell has the key 'vars.sizes'\n  did you mean 'vars.size'?"
    )
    assert result.out.endswith("1 finding.\n")


def test_the_rule_drafted_for_a_silent_exit_passes(project, cli):
    project.write(
        "suites/s.yaml", CELLS + rules(r"error: '/ExitStatus: the process exited with status 3\b/'")
    )
    assert cli("check").code == 0
