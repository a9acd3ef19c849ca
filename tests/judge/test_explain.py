import itertools

import builders as b
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matrixrun.config.reader import parse
from matrixrun.config.rules import read_drafts, read_rule
from matrixrun.core.when import matches
from matrixrun.judge.draft import draft_rule
from matrixrun.judge.explain import failure_groups
from matrixrun.judge.standing import names
from matrixrun.report.text import inert, printable

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)
AXES = {"parallel.tp": [1, 2, 4], "engine.enforce_eager": [True, False], "vars.m": ["a", "b", "c"]}


def groups_of(ending_of, axes=AXES):
    """`ending_of` takes a cell's axis values. It returns whether it fails, an ending, or None for not run."""
    cells = [b.cell(dict(zip(axes, point, strict=True))) for point in itertools.product(*axes.values())]
    endings = [{True: "failed", False: "passed"}.get(e := ending_of(*c.axes.values()), e) for c in cells]
    return failure_groups(b.run(cells, *(b.tried(c, e) for c, e in zip(cells, endings, strict=True) if e)))


def pasted(draft):
    """The rule that a user gets from the terminal, with the issue filled in."""
    shown = "\n".join(inert(printable(line)) for line in draft.split("\n"))
    root = parse(shown.replace("issue: ", "issue: vllm#1", 1), "pasted.yaml")
    (found,), _ = read_drafts(root.value["known_issues"].value)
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
    (group,) = groups_of(fails)
    assert group.explanation == f"fails exactly when {condition}"
    assert pasted(group.draft).when == group.when


@pytest.mark.parametrize(
    ("ending_of", "doubt"),
    [
        (lambda tp, eager, m: tp > 1 and (None if m == "c" else True), "4 cells of those did not run"),
        (lambda tp, eager, m: True, "no cell passed"),
        (
            lambda tp, eager, m: tp > 1 if eager == (tp == 1) else None,
            "engine.enforce_eager=false fits as well",
        ),
    ],
)
def test_thin_evidence_is_called_partial(ending_of, doubt):
    (group,) = groups_of(ending_of)
    assert "evidence is partial" in group.explanation
    assert doubt in group.explanation


def test_scattered_failures_get_a_rule_that_is_not_strict():
    (group,) = groups_of(lambda tp, n: tp == 2 and n % 3 == 0, {"parallel.tp": [1, 2], "vars.n": range(60)})
    assert group.explanation.startswith(
        "fails only when parallel.tp>=2, but the evidence is partial: 40 cells"
    )
    assert not pasted(group.draft).strict


def test_a_hang_is_drafted_by_its_kind_and_an_error_gets_no_rule():
    hang, lost = groups_of(lambda tp, eager, m: {1: "passed", 2: "timeout", 4: "error"}[tp])
    assert names(pasted(hang.draft), hang.cause)
    assert lost.draft is None


def test_the_error_matches_the_same_fault_in_another_run_and_no_other():
    said = "worker {} lost /tmp/{}/a.sock at {} [Errno 98] (rank 0)"
    rule = pasted(draft_rule((), b.cause(said.format(4242, "tmpab12cd34", "0x7f3a00"))))
    assert names(rule, b.cause(said.format(17, "pytest-3", "0x55aa10")))
    assert not names(rule, b.cause("worker 17 lost its mind"))
    assert not any(part in rule.error for part in ("4242", "tmpab", "0x7f"))


def test_a_bare_assertion_is_named_by_its_source_line():
    cause = b.cause("", type="AssertionError", code="assert self.buffer is not None")
    rule = pasted(draft_rule((), cause))
    assert (rule.name, rule.error) == ("buffer_is_not_none", "assert self.buffer is not None")


AWKWARD = st.sampled_from(
    [
        *"\"'\\/#:*?[]{}<>=! \n\t\r\0\x1b\x85\xa0\u2028\udc80é😀a1.,-&%“",
        "##[",
        " #1",
        "${x}",
        "0x1f",
        "null",
        "no",
    ]
)
TEXT = st.lists(AWKWARD, max_size=8).map("".join)


@SEEDED
@given(TEXT, st.none() | TEXT)
def test_a_draft_reads_back_and_names_its_cause_whatever_the_text(message, code):
    cause = b.cause(message, code=code)
    assert names(pasted(draft_rule((), cause)), cause)


@SEEDED
@given(st.lists(TEXT | st.integers(0, 5), min_size=2, max_size=4, unique_by=str), st.randoms())
def test_a_drafted_rule_takes_every_red_cell_and_if_strict_none_that_passed(values, random):
    axes = {"vars.v": values, "parallel.tp": [1, 2]}
    fails = {point: random.random() < 0.5 for point in itertools.product(*axes.values())}
    for group in groups_of(lambda *point: fails[point], axes):
        rule = pasted(group.draft)
        for point, failed in fails.items():
            taken = matches(rule.when, b.cell(dict(zip(axes, point, strict=True))).value)
            assert taken if failed else not (taken and rule.strict)


def test_a_rule_for_one_exit_status_excuses_no_other():
    one, other = (b.cause(f"the process exited with status {n}", type="ExitStatus") for n in (1, 127))
    rule = pasted(draft_rule((), one))
    assert (names(rule, one), names(rule, other)) == (True, False)
