import builders as b
import pytest

from matrixrun.core import events
from matrixrun.core.attempt import Leak
from matrixrun.core.machine import Facts
from matrixrun.core.settings import Settings

LEAKY = b.attempt(leaks=(Leak(kind="process", detail="pid 7"),))


def judge_cell(*attempts, rules=(), later_events=(), **options):
    cell = b.cell(rules=tuple(rules))
    run = b.run([cell], b.tried(cell, *attempts), *later_events, **options)
    return run.judgement(run.records[cell.key])


def label(judgement):
    """Return the verdict, in upper case if it is red."""
    return judgement.verdict.upper() if judgement.red else judgement.verdict


@pytest.mark.parametrize(
    ("endings", "without_rule", "under_xfail"),
    [
        (["passed"], "passed", "XPASSED"),
        (["failed", "passed"], "flaky", "flaky"),
        (["error", "passed"], "flaky", "flaky"),
        (["failed"], "FAILED", "xfailed"),
        (["error", "failed"], "FAILED", "xfailed"),
        (["timeout"], "TIMEOUT", "TIMEOUT"),
        (["failed", "error"], "ERROR", "ERROR"),
        (["skipped"], "skipped", "skipped"),
        (["interrupted", "passed"], "passed", "XPASSED"),
        ([b.attempt("displaced", cause=b.cause(kind="oom")), "passed"], "passed", "XPASSED"),
    ],
)
def test_the_table_of_verdicts(endings, without_rule, under_xfail):
    assert label(judge_cell(*endings)) == without_rule
    assert label(judge_cell(*endings, rules=[b.rule()])) == under_xfail


def test_a_rule_of_kind_hang_excuses_a_timeout():
    assert label(judge_cell("timeout", rules=[b.rule(kind="hang")])) == "xfailed"


def test_a_strict_xpass_names_the_rule_and_its_location():
    reason = judge_cell("passed", rules=[b.rule()]).reason
    assert all(part in reason for part in ("known_bug", "suites/demo.yaml:7", b.rule().link))
    assert label(judge_cell("passed", rules=[b.rule(strict=False)])) == "xpassed"
    assert label(judge_cell("passed", rules=[b.rule("lax", strict=False), b.rule()])) == "XPASSED"


def test_a_different_failure_stays_red_and_the_note_shows_both_errors():
    judgement = judge_cell("failed", rules=[b.rule(error="KeyError")])
    assert label(judgement) == "FAILED"
    assert "expected: KeyError\n  found:    IndexError" in judgement.notes[0]


def test_the_matching_rule_is_the_one_reported():
    judgement = judge_cell("failed", rules=[b.rule("a", error="KeyError"), b.rule("b", error="IndexError")])
    assert [rule.name for rule in judgement.rules] == ["b"]


@pytest.mark.parametrize(
    ("fields", "why"),
    [({"expires": "2026-12-24"}, "expired"), ({"versions": {"torch": "<2"}}, "torch is 2.8")],
)
def test_an_inactive_rule_does_not_change_the_verdict(fields, why):
    facts, rules = Facts(versions={"torch": "2.8"}), [b.rule(**fields)]
    failure = judge_cell(b.attempt("failed", facts=facts), rules=rules)
    assert label(failure) == "FAILED" and why in failure.notes[0]
    assert label(judge_cell(b.attempt(facts=facts), rules=rules)) == "passed"


def test_a_flaky_rule_explains_a_retry_but_excuses_nothing():
    rule = b.rule(action="flaky", error="IndexError")
    assert label(judge_cell("passed", rules=[rule])) == "passed"
    assert judge_cell("failed", "passed", rules=[rule]).rules == (rule,)
    assert label(judge_cell("failed", "failed", rules=[rule])) == "FAILED"


def test_a_pass_under_a_workaround_says_so():
    rule = b.rule(action="workaround", set={"engine.enforce_eager": True})
    judgement = judge_cell(b.attempt(workarounds=(rule.name,)), rules=[rule])
    assert (label(judgement), judgement.rules) == ("passed", (rule,))
    assert "engine.enforce_eager=true" in judgement.reason


@pytest.mark.parametrize(
    ("fields", "without_rule", "under_xfail"),
    [
        ({}, "passed", "XPASSED"),
        ({"cause": b.cause(kind="mismatch")}, "FAILED", "xfailed"),
        ({"cause": b.cause(kind="mismatch"), "judged": False}, "ERROR", "ERROR"),
    ],
)
def test_a_comparison_decides_for_a_cell_that_passed(fields, without_rule, under_xfail):
    compared = [events.CellCompared(cell=b.cell().key, baseline="demo:other", **fields)]
    assert label(judge_cell("passed", later_events=compared)) == without_rule
    assert label(judge_cell("passed", later_events=compared, rules=[b.rule(kind="mismatch")])) == under_xfail


def test_one_failed_round_fails_a_repeated_cell_and_a_new_failure_outweighs_the_known():
    judgement = judge_cell(b.attempt("failed"), b.attempt(round=2), b.attempt(round=3))
    assert label(judgement) == "FAILED" and "1 of 3 rounds" in judgement.reason
    rounds = b.attempt("failed", cause=b.cause(type="KeyError")), b.attempt("failed", round=2)
    assert judge_cell(*rounds, rules=[b.rule(error="IndexError")]).cause.type == "KeyError"


def test_a_leak_is_red_only_with_leaks_fail():
    assert label(judge_cell(LEAKY)) == "passed"
    judgement = judge_cell(LEAKY, settings=Settings(leaks="fail"))
    assert label(judgement) == "FAILED" and "pid 7" in judgement.reason


@pytest.mark.parametrize(
    ("rule", "unfit", "expected", "code"),
    [(None, "skip", "skipped", 5), (None, "fail", "ERROR", 1), ("known_bug", "fail", "skipped", 5)],
)
def test_unfit_fail_makes_red_only_what_does_not_fit(rule, unfit, expected, code):
    cell = b.cell(rules=(b.rule(action="skip"),))
    run = b.run(
        [cell], events.CellSkipped(cell=cell.key, reason="no", rule=rule), settings=Settings(unfit=unfit)
    )
    assert (label(run.judgement(run.records[cell.key])), run.exit_code) == (expected, code)


@pytest.mark.parametrize(
    ("ending", "options", "code"),
    [
        ("passed", {}, 0),
        ("failed", {}, 1),
        ("interrupted", {"stop": "budget"}, 1),
        ("passed", {"cells": 2}, 1),
        ("passed", {"ended": False}, 1),
        ("passed", {"stop": "broken"}, 3),
        ("failed", {"stop": "interrupted"}, 130),
        ("passed", {"stop": "terminated"}, 143),
    ],
)
def test_exit_codes(ending, options, code):
    cell = b.cell()
    assert b.run([cell], b.tried(cell, ending, finished=ending != "interrupted"), **options).exit_code == code


def test_a_cell_is_not_run_until_a_resumed_run_finishes_it():
    cell = b.cell()
    run = b.run([cell], b.tried(cell, "failed", finished=False), stop="interrupted")
    record = run.records[cell.key]
    assert label(run.judgement(record)) == "not_run"
    run.on_event(events.RunResumed(time=b.START + 100, nodes=()))
    run.on_event(events.AttemptEnded(cell=cell.key, attempt=b.attempt("passed", 2)))
    run.on_event(events.CellFinished(cell=cell.key))
    run.on_event(events.RunEnded(time=b.START + 200))
    assert (label(run.judgement(record)), run.cut_short, run.exit_code) == ("flaky", None, 0)
