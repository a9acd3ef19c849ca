import datetime

import builders as b
import pytest

from matrixrun.core.machine import Facts, Gpu
from matrixrun.results.rule_status import matches_cause, rule_status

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
