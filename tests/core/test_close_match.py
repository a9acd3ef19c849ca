from pathlib import Path

import pytest
from suite_project import COMMAND, Project

import matrixrun
from matrixrun.core.close_match import closest
from matrixrun.core.errors import ConfigError

KNOWN = [
    *("run", "rerun", "estimate", "model", "parallel.tp", "parallel.pp", "timeout.total", "environment"),
    *("engine.max_model_len", "engine.max_num_seqs", "engine.enable_lora", "engine.enable_prefix_caching"),
]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("rnu", "run"),
        ("Model", "model"),
        ("paralel.tp", "parallel.tp"),
        ("parallel.tpp", "parallel.tp"),
        ("timout.totl", "timeout.total"),
        ("environ", "environment"),
        ("engine.max-modle-len", "engine.max_model_len"),
        ("engine.enable_prefix_cache", "engine.enable_prefix_caching"),
        *((far, None) for far in ("", "x", "dataset", "experiment", "parallel.ep", "timeout.load")),
        *((far, None) for far in ("engine.seed", "engine.enable_foo", "engine.max_tokens")),
    ],
)
def test_only_a_close_name_is_suggested(typed, meant):
    assert closest(typed, KNOWN) == meant


@pytest.mark.parametrize("key", ["temperature", "batch_size", "max_tokens", "seed", "timeout.load", "dtypes"])
def test_a_key_that_is_like_no_other_gets_no_guess(tmp_path, key):
    with pytest.raises(ConfigError) as raised:
        Project(tmp_path).matrix(COMMAND, f"{key}=1")
    assert "did you mean" not in str(raised.value)


def test_no_other_module_guesses_names():
    sources = Path(matrixrun.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "get_close_matches" in path.read_text()] == []
