import chaos
import pytest

pytestmark = pytest.mark.ray


def test_a_short_storm_loses_nothing(tmp_path):
    happened, faults = chaos.storm(tmp_path, cells=40, kills=1, seed=1)
    assert faults == dict.fromkeys(faults, [])  # noqa: RUF024 (only compared)
    assert happened["nodes killed"] == 1 and happened["attempts"] > 40


def test_its_judge_can_fail():
    def cell(verdict, *causes):
        attempts = [{"cause": each and {"type": each}, "node": "host-abc123", "leaks": []} for each in causes]
        return {"verdict": verdict, "attempts": attempts}

    assert chaos.is_right(cell("flaky", "NodeLost", None), ["passes"], ["abc123"])
    assert not chaos.is_right(cell("flaky", "NodeLost", None), ["passes"], [])
    assert not chaos.is_right(cell("passed", "OSError", None), ["port_always_taken", "passes"], [])
    assert not chaos.is_right(cell("failed", "OSError"), ["port_always_taken", "fails"], [])
    assert not chaos.is_right(cell("passed", None), ["escapes"], [])
