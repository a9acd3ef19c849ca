import datetime

import builders as b
import pytest

from matrixrun.core.events import CellSkipped
from matrixrun.core.machine import Facts, Gpu
from matrixrun.core.rule import RuleResult
from matrixrun.results.rule_status import (
    active_workarounds,
    evaluate_rules,
    find_skip,
    matches_cause,
    overruled_rules,
    rule_status,
    rule_statuses,
)

TODAY = datetime.date(2026, 12, 25)


def rule_state(facts, **fields):
    return rule_status(b.rule(**fields), b.cell(), facts, TODAY).state


@pytest.mark.parametrize(
    ("required", "installed", "expected"),
    [
        ({"torch": "<2.8"}, {"torch": "2.7.1"}, "active"),
        ({"torch": "<2.8"}, {"torch": "2.8.0"}, "dormant"),
        ({"torch": "<2.8"}, {"torch": "2.10.0"}, "dormant"),
        ({"torch": "==2.7.1"}, {"torch": "2.7.1+cu126"}, "active"),
        ({"torch": ">=2.8"}, {"torch": "2.8.0.dev20250101"}, "active"),
        ({"torch": "<2.8"}, {"torch": "2.8.0rc1"}, "dormant"),
        ({"torch": "<2.8"}, {"torch": "nightly"}, "dormant"),
        ({"torch": "<2.8"}, {}, "dormant"),
        ({"torch": "<2.8"}, None, "unknown"),
        ({"Flash_Attn": ">=2"}, {"flash-attn": "2.1"}, "active"),
        ({"torch": "<2.8", "vllm": ">=1"}, {"torch": "2.7", "vllm": "0.32"}, "dormant"),
        ({}, None, "active"),
    ],
)
def test_versions_are_compared_by_release_number(required, installed, expected):
    assert rule_state(Facts(versions=installed), versions=required) == expected


@pytest.mark.parametrize(("day", "expected"), [("2026-12-24", "expired"), ("2026-12-25", "active")])
def test_a_rule_applies_through_the_day_that_it_expires(day, expected):
    assert rule_state(Facts(), expires=day) == expected


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (Facts(), "unknown"),
        (Facts(placed=True), "dormant"),
        (Facts(placed=True, gpu=Gpu(id="0", name="NVIDIA L4")), "dormant"),
        (Facts(placed=True, gpu=Gpu(id="0", name="NVIDIA H100")), "active"),
    ],
)
def test_a_hardware_rule_is_unknown_until_the_cell_is_placed(facts, expected):
    assert rule_state(facts, when=({"gpu.name": "*H100*"},)) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, True),
        ({"error": "IndexError: list index"}, True),
        ({"error": "index  out\nof range"}, True),
        ({"error": "rows[3]"}, True),
        ({"error": r"/^Index\w+: .* range$/"}, True),
        ({"error": r"/rows\[\d\]/"}, True),
        ({"error": "Index.*"}, False),
        ({"error": "KeyError"}, False),
        ({"kind": "bug"}, True),
        ({"kind": "oom", "error": "IndexError"}, False),
        ({"kind": "bug", "error": "KeyError"}, False),
    ],
)
def test_a_rule_matches_a_cause_by_text_source_line_and_kind(fields, expected):
    assert matches_cause(b.rule(**fields), b.cause(code="return rows[3]")) is expected


@pytest.mark.parametrize(
    ("fields", "expected"), [({}, False), ({"error": "Timeout"}, False), ({"kind": "hang"}, True)]
)
def test_only_kind_hang_matches_a_hang(fields, expected):
    assert matches_cause(b.rule(**fields), b.attempt("timeout").cause) is expected


def test_a_rule_tests_the_cells_own_keys_too():
    assert rule_state(Facts(), when=({"vars.n": 1},)) == "active"
    assert rule_state(Facts(), when=({"vars.n": 2},)) == "dormant"


@pytest.mark.parametrize(
    ("error", "message", "expected"),
    [
        ("/a/", "a", True),
        ("//", "a", False),
        ("/dev/shm", "in /dev/sh", False),
        ("tmp/", "a map", False),
        ("/^IndexError: ab$/", "abc", False),
        ("/^Error/", "a", False),
        ("a b", "a\n b", True),
    ],
)
def test_an_error_is_a_regular_expression_only_between_two_slashes(error, message, expected):
    assert matches_cause(b.rule(error=error), b.cause(message)) is expected


def test_rule_results_record_the_state_and_the_match():
    rules = b.rule("a", error="IndexError"), b.rule("b", error="KeyError", versions={"torch": "<2"})
    cell, facts = b.cell(rules=rules), Facts(versions={"torch": "2.8"})
    assert evaluate_rules(cell, facts, b.cause(), TODAY) == (
        RuleResult(rule="a", state="active", matched=True),
        RuleResult(rule="b", state="dormant", why="torch is 2.8, not <2"),
    )
    assert not any(result.matched for result in evaluate_rules(cell, facts, None, TODAY))
    expired = b.cell(rules=(b.rule(expires="2026-12-24"),))
    assert evaluate_rules(expired, facts, None, TODAY)[0].state == "expired"


def test_the_first_active_skip_rule_skips_a_cell():
    rules = b.rule(), b.rule("a", action="skip", expires="2020-01-01"), b.rule("b", action="skip")
    cell = b.cell(rules=(*rules, b.rule("c", action="skip")))
    statuses = rule_statuses(cell, Facts(), TODAY)
    assert find_skip(cell, statuses) == CellSkipped(cell=cell.key, reason=str(rules[2]), rule="b")
    assert find_skip(cell, statuses[:2]) is None


def test_a_workaround_applies_if_it_is_active_and_changes_the_config():
    fields = {"on": {}, "overruled": {}, "maybe": {"versions": {"a": "<1"}}, "off": {"expires": "2020-01-01"}}
    rules = tuple(b.rule(name, action="workaround", **values) for name, values in fields.items())
    cell = b.cell(rules=rules, patches={name: {"vars.n": 2} for name in ("on", "maybe", "off")})
    statuses = rule_statuses(cell, Facts(), TODAY)
    assert active_workarounds(cell, statuses) == ("on",)
    assert active_workarounds(cell, statuses, "unknown") == ("on", "maybe")
    assert overruled_rules(cell, statuses) == [rules[1]]


@pytest.mark.parametrize(
    ("fields", "facts", "why"),
    [
        ({"expires": "2020-01-01"}, Facts(), "expired on 2020-01-01"),
        ({"when": ({"gpu.name": "A"},)}, Facts(), "depends on the GPU"),
        ({"when": ({"gpu.name": "A"},)}, Facts(placed=True), "other hardware than no GPU"),
        (
            {"when": ({"vars.n": 1, "gpu.name": "A"},)},
            Facts(placed=True, gpu=Gpu(id="0", name="L4")),
            "than L4",
        ),
        ({"versions": {"torch": "<2"}}, Facts(), "version of torch"),
        ({"versions": {"torch": "<2"}}, Facts(versions={}), "torch is not installed"),
    ],
)
def test_a_rule_that_is_not_active_says_why(fields, facts, why):
    (status,) = rule_statuses(b.cell(rules=(b.rule(**fields),)), facts, TODAY)
    assert status.rule == b.rule(**fields) and why in status.why
