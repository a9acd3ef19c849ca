"""A short run of benchmarks/chaos.py."""

import chaos
import pytest

pytestmark = pytest.mark.ray


def test_a_short_chaos_run_has_no_faults(tmp_path):
    counts, faults = chaos.run_chaos(tmp_path, cells=40, kills=1, seed=1)
    assert faults == dict.fromkeys(faults, [])  # noqa: RUF024 (only compared)
    assert counts["nodes killed"] == 1 and counts["attempts"] > 40


def test_a_wrong_verdict_or_cause_is_detected():
    def cell(verdict, *causes):
        attempts = [
            {"cause": cause and {"type": cause}, "node": "host-abc123", "leaks": []} for cause in causes
        ]
        return {"verdict": verdict, "attempts": attempts}

    assert chaos.is_correct(cell("flaky", "NodeLost", None), ["passes"], ["abc123"])
    assert not chaos.is_correct(cell("flaky", "NodeLost", None), ["passes"], [])
    assert not chaos.is_correct(cell("passed", "OSError", None), ["port_always_taken", "passes"], [])
    assert not chaos.is_correct(cell("failed", "OSError"), ["port_always_taken", "fails"], [])
    assert not chaos.is_correct(cell("passed", None), ["escapes"], [])
