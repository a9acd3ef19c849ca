"""A short run of benchmarks/chaos.py."""

import chaos
import networked_cluster
import pytest
from disruptions import Disruption

pytestmark = pytest.mark.ray


def test_a_short_chaos_run_has_no_faults(tmp_path):
    counts, faults = chaos.run_chaos(tmp_path, cells=40, kills=1, seed=1)
    assert faults == dict.fromkeys(faults, [])  # noqa: RUF024 (only compared)
    assert counts["disruptions"] == {"kill": 1} and counts["attempts"] > 40


@pytest.mark.slow
@pytest.mark.skipif(not networked_cluster.is_possible(), reason="needs network namespaces")
def test_a_short_chaos_run_of_several_parts_has_no_faults(tmp_path):
    counts, faults = chaos.run_chaos(tmp_path, cells=40, kills=1, seed=1, parts=True, cuts=2)
    assert faults == dict.fromkeys(faults, [])  # noqa: RUF024 (only compared)
    assert counts["of several parts"] > 30


def test_a_wrong_verdict_or_cause_is_detected():
    def cell(verdict, *causes):
        common = {"parts": [{"node": "host-abc123"}], "leaks": [], "start": 1, "end": 2}
        kinds = {"NodeLost": "network"}
        attempts = [
            {"cause": cause and {"type": cause, "kind": kinds.get(cause)}, **common} for cause in causes
        ]
        return {"verdict": verdict, "attempts": attempts}

    assert chaos.is_correct(cell("flaky", "NodeLost", None), ["passes"], [Disruption("kill", "abc123", 0, 9)])
    assert not chaos.is_correct(cell("flaky", "NodeLost", None), ["passes"], [])
    assert not chaos.is_correct(cell("passed", "OSError", None), ["port_always_taken", "passes"], [])
    assert not chaos.is_correct(cell("failed", "OSError"), ["port_always_taken", "fails"], [])
    assert not chaos.is_correct(cell("passed", None), ["escapes"], [])
