import os
import time
from unittest import mock

import builders as b
import pytest

from matrixrun.core import events
from matrixrun.core.attempt import Leak
from matrixrun.core.machine import Facts
from matrixrun.core.rule import RuleResult
from matrixrun.core.settings import Settings

LEAKY = b.attempt(leaks=(Leak(kind="process", detail="pid 7"),))


def judge_cell(*attempts, rules=(), later_events=(), **options):
    cell = b.cell(rules=tuple(rules))
    run = b.run([cell], b.attempt_events(cell, *attempts), *later_events, **options)
    return run.judgement(run.records[cell.key])


def label(judgement):
    """Return the verdict, in upper case if it is red."""
    assert judgement.verdict.islower()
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
    assert (
        b.run([cell], b.attempt_events(cell, ending, finished=ending != "interrupted"), **options).exit_code
        == code
    )


def test_a_cell_is_not_run_until_a_resumed_run_finishes_it():
    cell = b.cell()
    run = b.run([cell], b.attempt_events(cell, "failed", finished=False), stop="interrupted")
    record = run.records[cell.key]
    assert label(run.judgement(record)) == "not_run"
    run.on_event(events.RunResumed(time=b.START + 100, nodes=()))
    run.on_event(events.AttemptEnded(cell=cell.key, attempt=b.attempt("passed", 2)))
    run.on_event(events.CellFinished(cell=cell.key))
    run.on_event(events.RunEnded(time=b.START + 200))
    assert (label(run.judgement(record)), run.cut_short, run.exit_code) == ("flaky", None, 0)


def test_an_unfinished_cell_says_why_the_run_stopped():
    cell = b.cell()

    def reason(*later, **options):
        run = b.run([cell], *later, **options)
        judgement = run.judgement(run.records[cell.key])
        assert (judgement.verdict, judgement.red) == ("not_run", False)
        return judgement.reason

    assert reason() == "it has not finished"
    assert reason(ended=False) == "the run did not reach its end"
    assert reason(stop="budget") == "the run was out of budget"
    assert reason(events.RunEnded(time=1, stop="broken", detail="no disk"), ended=False).endswith(": no disk")


def test_a_missing_shard_is_red_even_if_all_cells_passed():
    assert b.run([b.cell()], b.attempt_events(b.cell(), "passed"), stop="shard_missing").exit_code == 1


def test_a_run_that_was_resumed_and_then_killed_is_red():
    cell = b.cell()
    resumed = [events.RunEnded(time=1), events.RunResumed(time=2, nodes=())]
    run = b.run([cell], b.attempt_events(cell, "passed"), resumed, ended=False)
    assert (run.exit_code, run.last_start) == (1, 2)


@pytest.mark.parametrize(
    ("earlier", "expected"),
    [
        ("failed", "FAILED"),
        ("timeout", "TIMEOUT"),
        ("passed", "skipped"),
        ("error", "skipped"),
        ("interrupted", "skipped"),
    ],
)
def test_a_skip_rule_on_another_node_does_not_undo_a_failure(earlier, expected):
    rules = (b.rule(action="skip"), b.rule("other", action="skip"))
    cell = b.cell(rules=rules)
    skip = events.CellSkipped(cell=cell.key, reason="It is known.", rule="known_bug")
    run = b.run([cell], b.attempt_events(cell, earlier, finished=False), skip)
    judgement = run.judgement(run.records[cell.key])
    assert label(judgement) == expected
    assert judgement.red or (judgement.reason, judgement.rules) == ("It is known.", rules[:1])


@pytest.mark.parametrize(("leaks", "expected"), [("fail", "FAILED"), ("report", "skipped")])
def test_a_later_skip_keeps_a_leak_but_not_an_expected_failure(leaks, expected):
    cell = b.cell(rules=(b.rule(expires="2027-01-01"),))
    earlier = b.attempt_events(cell, b.attempt("failed", leaks=LEAKY.leaks), finished=False)
    run = b.run([cell], earlier, events.CellSkipped(cell=cell.key, reason=""), settings=Settings(leaks=leaks))
    assert label(run.judgement(run.records[cell.key])) == expected


def compared(attempt, **fields):
    fields = {"cause": b.cause(type="Mismatch", kind="mismatch"), **fields}
    return events.CellCompared(cell=b.cell().key, baseline="demo:other", attempt=attempt, **fields)


def test_a_comparison_belongs_to_the_attempt_that_it_names():
    rounds = b.attempt(), b.attempt(round=2)
    judgement = judge_cell(*rounds, later_events=[compared(1), compared(2, cause=None)])
    assert (label(judgement), judgement.attempt.number, judgement.attempt.ending) == ("FAILED", 1, "passed")
    assert label(judge_cell("passed", "passed", later_events=[compared(1)])) == "flaky"


def test_the_reported_round_is_the_latest_red_one_with_a_failure_of_its_own():
    rounds = b.attempt("failed"), b.attempt("failed", round=2), b.attempt(round=3)
    judgement = judge_cell(*rounds, later_events=[compared(3, judged=False)])
    assert (label(judgement), judgement.attempt.number) == ("FAILED", 2)
    assert judgement.reason == f"failed in 3 of 3 rounds: {b.cause()}"
    assert judge_cell("failed").reason == str(b.cause())
    assert judge_cell(*rounds[:2]).reason.startswith("failed in 2 of 2 rounds")


def test_the_recorded_rule_results_decide_and_not_the_masked_text():
    def recorded(*matched, state="active"):
        return tuple(RuleResult(rule=name, state=state, why="why", matched=name in matched) for name in "ab")

    def judge_failure(results):
        return judge_cell(b.attempt("failed", rule_results=results), rules=rules)

    rules = [b.rule("a"), b.rule("b", error="***SECRET***")]
    assert judge_failure(recorded("b")).rules == (rules[1],)
    assert label(judge_failure(recorded())) == "FAILED"
    dormant = judge_failure(recorded("a", state="dormant"))
    assert label(dormant) == "FAILED" and dormant.notes[0].endswith("is dormant: why.")
    mismatch = [compared(1, rule_results=recorded("b"))]
    judgement = judge_cell(b.attempt(rule_results=recorded()), rules=rules, later_events=mismatch)
    assert (label(judgement), judgement.rules) == ("xfailed", (rules[1],))


WORKAROUND = b.rule("eager", action="workaround", set={"engine.eager": True, "engine.mode": "A"})


@pytest.mark.parametrize(
    ("endings", "rule", "expected", "has_cause"),
    [
        (["passed"], None, "passed", False),
        (["passed"], b.rule(strict=False), "xpassed", False),
        (["failed", "passed"], b.rule(), "flaky", True),
        (["failed"], b.rule(), "xfailed", True),
        (["failed"], b.rule(action="flaky"), "FAILED", True),
        (["error"], None, "ERROR", True),
    ],
)
def test_a_verdict_carries_its_cause_rules_notes_and_attempt(endings, rule, expected, has_cause):
    attempts = [b.attempt(ending, workarounds=("eager",)) for ending in endings]
    rules = (rule, WORKAROUND) if rule else (WORKAROUND,)
    judgement = judge_cell(*attempts, rules=rules)
    assert (label(judgement), judgement.rules, judgement.attempt.number) == (expected, rules, len(attempts))
    assert judgement.cause == (attempts[0].cause if has_cause else None)
    assert "engine.eager=true, engine.mode=A. Workaround eager" in judgement.notes[0]
    assert (rule.name if rule and not judgement.red else str(judgement.cause or "eager")) in judgement.reason


def test_a_cell_that_skips_itself_gives_its_reason():
    judgement = judge_cell("failed", b.attempt("skipped", notes=("no GPU", "no model")))
    assert (judgement.verdict, judgement.reason, judgement.attempt.number) == (
        "skipped",
        "no GPU; no model",
        2,
    )


def test_a_flaky_verdict_names_the_last_failure_and_only_the_rules_that_matched():
    first = b.attempt("failed", cause=b.cause(type="KeyError"))
    judgement = judge_cell(first, "error", "failed", "passed", rules=[b.rule(action="flaky", error="Other")])
    assert (judgement.cause, judgement.rules) == (b.cause(), ())
    assert judgement.reason == f"passed on attempt 4; before that: {b.cause()}"


def test_the_notes_of_a_failure_explain_each_rule_that_did_not_help():
    notes = judge_cell("failed", rules=[b.rule(action="flaky"), WORKAROUND]).notes
    assert len(notes) == 2 and "Retried in vain" in notes[0] and "changes nothing" in notes[1]


@pytest.mark.parametrize("ending", ["failed", "passed"])
def test_a_cause_that_went_away_with_a_fast_path_is_noted(ending):
    stale = b.attempt("failed", cause=b.cause(type="KeyError"), warm=True, seeded=True)
    attempts = stale, b.attempt("failed", warm=True), b.attempt(ending)
    judgement = judge_cell(*attempts)
    assert judgement.notes == (
        f"Attempt 2 started with an empty compile cache. Attempt 1 had failed in another way: {stale.cause}",
    )
    assert ("attempt 3, started cold;" in judgement.reason) == (ending == "passed")


def test_leaks_fail_keeps_a_real_failure_and_the_rules_of_an_expected_one():
    failure, strict = b.attempt("failed", leaks=LEAKY.leaks), Settings(leaks="fail")
    assert judge_cell(failure, settings=strict).cause == b.cause()
    judgement = judge_cell(failure, rules=[b.rule()], settings=strict)
    assert (label(judgement), judgement.rules, judgement.attempt.number) == ("FAILED", (b.rule(),), 1)
    assert judgement.cause == b.cause("pid 7", type="Leak", kind="resources")


def test_a_fast_path_is_named_only_if_it_was_dropped_in_the_same_round():
    fast = {"warm": True, "seeded": True}
    other = b.attempt("failed", cause=b.cause(type="KeyError"), **fast)
    judgement = judge_cell(other, b.attempt("failed", **fast), b.attempt(**fast))
    assert "started" not in judgement.reason and judgement.notes == ()
    assert judge_cell(other, b.attempt("failed", round=2)).notes == ()


def test_a_cell_that_does_not_fit_says_why():
    skip = events.CellSkipped(cell=b.cell().key, reason="needs 2 GPUs")
    run = b.run([b.cell()], skip, settings=Settings(unfit="fail"))
    assert run.judgement(run.records[skip.cell]).reason.endswith("unfit=fail: needs 2 GPUs")


def test_retries_and_comparisons_of_an_older_journal_belong_to_the_latest_attempt():
    cell = b.cell()
    named = events.RetryDecided(cell=cell.key, again=False, reason="no", attempt=2)
    (record,) = b.run(
        [cell], b.attempt_events(cell, "failed", "passed", "passed"), named, compared(None)
    ).records.values()
    assert {number: retry.again for number, retry in record.retries.items()} == {1: True, 2: False}
    assert [attempt.ending for attempt in record.compared_attempts] == ["failed", "passed", "failed"]


def test_an_attempt_that_was_killed_with_the_runner_keeps_its_number():
    cell, started = b.cell(), events.AttemptStarted(time=1, cell=b.cell().key, number=4, node="n")
    (record,) = b.run([cell], started, events.RunResumed(time=2, nodes=())).records.values()
    assert record.last_number == 4


def test_a_rule_expires_by_the_date_in_utc():
    with mock.patch.dict(os.environ, TZ="PST8"):
        time.tzset()
        today = b.run([]).today
    time.tzset()
    assert today.isoformat() == "2026-12-25"
