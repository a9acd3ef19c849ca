"""Matching the conditions of `when`, `exclude` and `--only`."""

import pytest

from matrixrun.core.when import UNKNOWN, matches

GIB = 2**30


@pytest.mark.parametrize(
    ("key", "expected", "accepted", "rejected"),
    [
        ("parallel.tp", 2, [2, 2.0], [1, None]),
        ("parallel.tp", [1, ">=4"], [1, 4, 8], [2]),
        ("parallel.tp", ">=2,<8", [2, 4], [1, 8, None]),
        ("parallel.replicas", ">=2", [2, {"min": 1, "max": 2}], [{"min": 1, "max": 1}]),
        ("engine.backend", "!=mp", ["ray", None], ["mp"]),
        ("engine.backend", None, [None], ["mp", 0, False]),
        ("engine.backend", "!=null", ["mp"], [None]),
        ("engine.eager", True, [True], [1, False, None]),
        ("engine.eager", "!=false", [True, None], [False]),
        ("engine", None, [{"seed": 1}], ["eager"]),
        ("model", "llava*", ["llava_7b"], ["smolvlm", None]),
        ("vars.token", "<image>", ["<image>"], ["a"]),
        ("vars.version", "2.10", ["2.10"], ["2.1", 2.1]),
        ("vars.n", "010", ["010"], [10, 8]),
        ("vars.version", "!=2.10", [2.1], ["2.10"]),
        ("vars.version", ">=2.10.0", ["2.10", 3], [2.9, 2.1]),
        ("env.VERSION", "2.10", ["2.10"], [2.1]),
        ("engine.share", "0.50", [0.5], [0.05]),
        ("engine.config", None, [None], [{"seed": 1}]),
        ("vars.n", "==2", [2], [3]),
        ("env.EAGER", True, ["true", "True"], ["false", "1"]),
        ("engine.size", ">=1", [1, 1.5, "2GiB"], [True, [2]]),
        ("engine.share", "<0.5", [1e-07, -1], [0.75]),
        ("gpu.memory", ">=40GB", [40 * GIB], [39 * GIB]),
        ("gpu.capability", ">=9", ["9.0", "10.0"], ["8.9", None]),
        ("gpu.capability", "9", ["9.0"], ["8.9"]),
        ("timeout.total", "<=10m", [600], [601]),
        ("environment.packages.vllm", ">=0.9", ["0.10", "0.9.0"], ["0.8.5"]),
    ],
)
def test_a_condition_accepts_these_values_only(key, expected, accepted, rejected):
    results = [matches([{key: expected}], {key: actual}.get) for actual in accepted + rejected]
    assert results == [True] * len(accepted) + [False] * len(rejected)


def test_unknown_hardware_matters_only_when_nothing_else_decides():
    get_value = {"gpu.name": UNKNOWN, "device": "cuda"}.get
    assert matches([], get_value) is True
    assert matches([{"gpu.name": "*H100*", "device": "cuda"}], get_value) is None
    assert matches([{"gpu.name": "*H100*", "device": "cpu"}], get_value) is False
    assert matches([{"gpu.name": "*H100*"}, {"device": "cuda"}], get_value) is True
