import itertools

import builders as b
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matrixrun.config.rules import read_raw_rules, read_rule
from matrixrun.config.yaml_reader import parse_yaml
from matrixrun.core.when import matches
from matrixrun.report.text import escape_ci_commands, printable
from matrixrun.results.failures.groups import failure_groups
from matrixrun.results.failures.rule_draft import draft_rule
from matrixrun.results.rule_status import matches_cause

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)
AXES = {"parallel.tp": [1, 2, 4], "engine.enforce_eager": [True, False], "vars.m": ["a", "b", "c"]}


def groups_for(get_ending, axes=AXES):
    """Build a run. `get_ending` maps axes to True (fails), False (passes), an ending, or None (not run)."""
    cells = [b.cell(dict(zip(axes, point, strict=True))) for point in itertools.product(*axes.values())]
    run_events = []
    for cell in cells:
        if (ending := get_ending(*cell.axes.values())) is not None:
            run_events.append(b.attempt_events(cell, {True: "failed", False: "passed"}.get(ending, ending)))
    return failure_groups(b.run(cells, *run_events))


def paste_rule(draft):
    """Parse a draft as a user would copy it from the terminal, with the issue filled in."""
    shown = "\n".join(escape_ci_commands(printable(line)) for line in draft.split("\n"))
    root = parse_yaml(shown.replace("issue: ", "issue: vllm#1", 1), "pasted.yaml")
    (found,), _ = read_raw_rules(root.value["known_issues"].value)
    return read_rule(found, lambda name: False).rule


@pytest.mark.parametrize(
    ("fails", "condition"),
    [
        (lambda tp, eager, m: tp >= 2 and not eager, "parallel.tp>=2 and engine.enforce_eager=false"),
        (lambda tp, eager, m: tp == 2, "parallel.tp=2"),
        (lambda tp, eager, m: tp <= 2, "parallel.tp<=2"),
        (lambda tp, eager, m: m != "b", "vars.m is a or c"),
        (
            lambda tp, eager, m: m == "a" or (tp > 1 and eager),
            "vars.m=a, or when parallel.tp>=2 and engine.enforce_eager=true",
        ),
    ],
)
def test_the_simplest_condition_is_found(fails, condition):
    (group,) = groups_for(fails)
    assert group.explanation == f"fails exactly when {condition}"
    when = paste_rule(group.draft).when
    for point in itertools.product(*AXES.values()):
        assert matches(when, b.cell(dict(zip(AXES, point, strict=True))).value) == fails(*point)


@pytest.mark.parametrize(
    ("get_ending", "caveat"),
    [
        (lambda tp, eager, m: tp > 1 and (None if m == "c" else True), "4 cells of those did not run"),
        (lambda tp, eager, m: True, "no cell passed"),
        (
            lambda tp, eager, m: tp > 1 if eager == (tp == 1) else None,
            "engine.enforce_eager=false fits as well",
        ),
    ],
)
def test_incomplete_evidence_is_reported_as_partial(get_ending, caveat):
    (group,) = groups_for(get_ending)
    assert "evidence is partial" in group.explanation
    assert caveat in group.explanation


def test_scattered_failures_get_a_rule_that_is_not_strict():
    (group,) = groups_for(lambda tp, n: tp == 2 and n % 3 == 0, {"parallel.tp": [1, 2], "vars.n": range(60)})
    assert group.explanation.startswith(
        "fails only when parallel.tp>=2, but the evidence is partial: 40 cells"
    )
    assert not paste_rule(group.draft).strict


def test_a_hang_is_drafted_by_its_kind_and_an_error_gets_no_rule():
    hang, lost = groups_for(lambda tp, eager, m: {1: "passed", 2: "timeout", 4: "error"}[tp])
    assert matches_cause(paste_rule(hang.draft), hang.cause)
    assert lost.draft is None


def test_the_drafted_error_ignores_varying_text_but_not_other_failures():
    template = "worker {} lost /tmp/{}/a.sock at {} [Errno 98] (rank 0)"
    rule = paste_rule(draft_rule((), b.cause(template.format(4242, "tmpab12cd34", "0x7f3a00"))))
    assert matches_cause(rule, b.cause(template.format(17, "pytest-3", "0x55aa10")))
    assert not matches_cause(rule, b.cause("worker 17 lost its mind"))
    assert not any(part in rule.error for part in ("4242", "tmpab", "0x7f"))


def test_a_bare_assertion_is_named_by_its_source_line():
    cause = b.cause("", type="AssertionError", code="assert self.buffer is not None")
    rule = paste_rule(draft_rule((), cause))
    assert (rule.name, rule.error) == ("buffer_is_not_none", "assert self.buffer is not None")


SPECIAL_TEXT = st.sampled_from(
    [
        *"\"'\\/#:*?[]{}<>=! \n\t\r\0\x1b\x85\xa0\u2028\udc80é😀a1.,-&%“",
        "##[",
        " #1",
        "${x}",
        "0x1f",
        "null",
        "inf",
        "1e3",
        "no",
    ]
)
TEXT = st.lists(SPECIAL_TEXT, max_size=8).map("".join)


@SEEDED
@given(TEXT, st.none() | TEXT)
def test_a_draft_parses_and_matches_its_cause_for_any_text(message, code):
    cause = b.cause(message, code=code)
    assert matches_cause(paste_rule(draft_rule((), cause)), cause)


@SEEDED
@given(st.lists(TEXT | st.integers(0, 5), min_size=2, max_size=4, unique_by=str), st.randoms())
def test_a_draft_matches_every_red_cell_and_if_strict_no_passed_cell(values, random):
    axes = {"vars.v": values, "parallel.tp": [1, 2]}
    fails = {point: random.random() < 0.5 for point in itertools.product(*axes.values())}
    for group in groups_for(lambda *point: fails[point], axes):
        rule = paste_rule(group.draft)
        for point, failed in fails.items():
            matched = matches(rule.when, b.cell(dict(zip(axes, point, strict=True))).value)
            assert matched if failed else not (matched and rule.strict)


def test_a_rule_for_one_exit_status_excuses_no_other():
    one, other = (b.cause(f"the process exited with status {n}", type="ExitStatus") for n in (1, 127))
    rule = paste_rule(draft_rule((), one))
    assert (matches_cause(rule, one), matches_cause(rule, other)) == (True, False)
