"""`matrixrun check`: each finding, and its nearest neighbour that is none."""

import shlex
from pathlib import Path
from re import search

import pytest
import yaml

CELLS = "set: {command: [echo]}\nmatrix: {parallel.tp: [1, 2, 4]}\n"
HOOKS = Path(__file__).parents[2] / ".pre-commit-hooks.yaml"


def rules(*fields):
    """The first is r1, on line 4 of a suite."""
    lines = [f"  r{n}: {{issue: o/r#{n}, reason: Known., {each}}}\n" for n, each in enumerate(fields, 1)]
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
        (["error: EngineDeadError"], "4: rule r1 has a mere wrapper"),
        (["error: Engine core initialization failed"], "4: rule r1 has a mere wrapper"),
        (["error: '/RayTaskError|ActorDiedError/'"], "4: rule r1 has a mere wrapper"),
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
def test_a_finding_names_the_rule_and_its_line(here, cli, fields, finding):
    here.write("suites/s.yaml", CELLS + rules(*fields))

    said = cli("check")

    assert said.out.startswith(f"suites/s.yaml:{finding}")
    assert (said.code, said.out.rpartition(": ")[2]) == (1, "1 finding.\n")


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
def test_sound_rules_pass(here, cli, fields):
    here.write("suites/s.yaml", CELLS + rules(*fields))

    said = cli("check")

    assert (said.code, said.out.rpartition(": ")[2]) == (0, "no findings.\n"), said.out


@pytest.mark.parametrize(
    ("reason", "is_cut"),
    [
        ("Revisit when #18851 closes", True),
        ("See PR # 12", True),
        ("'See #12'", False),
        ("See vllm#12", False),
    ],
)
def test_a_reason_that_yaml_cuts(here, cli, reason, is_cut):
    rule = f"known_issues:\n  r:\n    issue: o/r#1\n    error: boom\n    reason: {reason}\n"
    here.write("suites/s.yaml", CELLS + rule)

    said = cli("check")

    assert (said.code, "suites/s.yaml:7: rule r has a reason that YAML cuts" in said.out) == (is_cut, is_cut)


def test_every_suite_is_read_and_a_broken_one_stops_no_other(here, cli):
    here.write("suites/a.yaml", "set: {command: [echo], parallel.tpp: 2}")
    here.write("suites/b.yaml", "matrix: [")
    here.write("suites/c.yaml", CELLS + rules("strict: false"))
    here.write("suites/d.yaml", "set: {command: [touch, ran]}")

    said = cli("check")

    assert [line[:13] for line in said.out.splitlines() if line.startswith("suites/")] == [
        f"suites/{name}.yaml" for name in "abc"
    ]
    assert said.code == 1
    assert not (here.path / "ran").exists()
    assert not (here.path / "reports").exists()


def test_a_shared_rule_needs_a_cell_in_just_one_suite(here, cli):
    here.write("suites/a.yaml", CELLS)
    here.write("suites/b.yaml", "set: {command: [echo]}")
    here.write(
        "conf/known_issues/ours.yaml",
        rules("error: x1, when: {parallel.tp: 4}", "error: x2, when: {parallel.tp: 8}"),
    )

    assert cli("check").out.startswith("conf/known_issues/ours.yaml:3: rule r2 matches no cell")
    assert cli("check", "suite=b").code == 0


def test_a_packaged_rule_that_covers_nothing_is_not_the_users_to_mend(here, cli):
    here.write("suites/s.yaml", "defaults: [/known_issues/vllm, _self_]\nset: {command: [echo]}")

    assert cli("check").code == 0


def test_coverage_and_shards_hide_no_cell_from_it(here, cli):
    corners = [
        f"error: x{a}{b}{c}, when: {{vars.a: {a}, vars.b: {b}, vars.c: {c}}}"
        for a in "01"
        for b in "01"
        for c in "01"
    ]
    grid = "set: {command: [echo]}\nmatrix: {vars.a: [0, 1], vars.b: [0, 1], vars.c: [0, 1]}\n"
    here.write("suites/s.yaml", grid + rules(*corners))

    assert cli("check", "coverage=pairwise", "shard=1/2").code == 0


def test_a_filter_makes_no_rule_look_unused(here, cli):
    here.write("suites/s.yaml", CELLS + rules("error: boom, when: {parallel.tp: 4}"))

    assert cli("check", "suite=s", "--only", "parallel.tp=1").code == 0


def test_an_unknown_suite_is_bad_usage(cli):
    assert cli("check", "suite=nonesuch").code == 2


def test_the_pre_commit_hook_checks_on_any_change_to_a_suite_or_a_rule(here, cli):
    (hook,) = yaml.safe_load(HOOKS.read_text())
    here.write("suites/s.yaml", CELLS + rules("strict: false"))
    paths = {"suites/s.yaml": True, "conf/known_issues/a.yml": True, "src/conf.py": False}

    assert cli(*shlex.split(hook["entry"])[1:]).code == 1
    assert {path: bool(search(hook["files"], path)) for path in paths} == paths


def test_a_misspelt_axis_in_a_condition_is_found_and_a_key_for_later_is_not(here, cli):
    suite = """
        set: {command: [echo]}
        matrix: {vars.size: [1, 2]}
        exclude: [{vars.sizes: 1}]
        adjust: [{when: {vars.fast: true}, set: {vars.rows: 1}}]
        """
    here.write("suites/s.yaml", suite)
    said = cli("check")
    assert said.out.startswith(
        "suites/s.yaml:3: no cell has the key 'vars.sizes'\n  did you mean 'vars.size'?"
    )
    assert said.out.endswith("1 finding.\n")


def test_the_rule_drafted_for_a_silent_exit_passes(here, cli):
    here.write("suites/s.yaml", CELLS + rules(r"error: '/ExitStatus: the process exited with status 3\b/'"))
    assert cli("check").code == 0
