"""Settings for older releases of vLLM, which is a stub here. tests/versions runs the real ones."""

import os
import sys

import pytest

from matrixrun.cell.drivers.openai.replies import parse_answers
from matrixrun.cell.drivers.openai.server import Server, local_address
from matrixrun.cell.drivers.vllm import releases
from matrixrun.cell.drivers.vllm.serve import VllmApi, command_line
from matrixrun.cell.workload.rows import Row
from matrixrun.core.config import CellConfig


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(*version):
        (tmp_path / "vllm").mkdir()
        (tmp_path / "vllm/__init__.py").write_text("raise AssertionError('vLLM was imported')")
        if version:
            (tmp_path / "vllm/_version.py").write_text(f"__version_tuple__ = {version}")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "vllm", raising=False)
        monkeypatch.setattr(os, "environ", {"VLLM_CPU_OMP_THREADS_BIND": "nobind"})
        releases.installed_release.cache_clear()

    yield install
    releases.installed_release.cache_clear()


def adapt(arguments, *, device="cpu", stated=(), task="generate"):
    raw = {
        "device": device,
        "engine": {name: arguments[name] for name in stated},
        "parallel": {"tp": 2, "pp": 1},
        "workload": {"task": task},
    }
    return releases.adapt_engine(arguments, CellConfig(raw))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("version", [(0, 26, 0), (1, 0, 0), (0, 1, "dev9", "g1a2b3c"), ()])
def test_a_recent_or_unnumbered_release_gets_everything_unchanged(install, version, device, capsys):
    install(*version)
    arguments = {"runner": "pooling", "kv_cache_memory_bytes": 2**27, "skip_mm_profiling": True}

    assert adapt(arguments, device=device) == arguments
    assert os.environ == {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("version", "binding"), [((0, 8, 5, "post1"), "all|all"), ((0, 11, 0), "all|all"), ((0, 19, 1), "nobind")]
)
def test_an_older_cpu_engine_gets_variables_and_says_so(install, version, binding, capsys):
    install(*version)

    assert adapt({"kv_cache_memory_bytes": 2**30 + 1}, stated=["kv_cache_memory_bytes"]) == {}
    assert os.environ == {"VLLM_CPU_OMP_THREADS_BIND": binding, "VLLM_CPU_KVCACHE_SPACE": "2"}
    assert "VLLM_CPU_KVCACHE_SPACE=2" in capsys.readouterr().out


def test_on_a_gpu_only_the_arguments_that_matrixrun_added_are_dropped(install, capsys):
    install(0, 9, 2)
    arguments = {"kv_cache_memory_bytes": 5, "skip_mm_profiling": True}

    assert adapt(arguments, device="cuda", stated=["kv_cache_memory_bytes"]) == {"kv_cache_memory_bytes": 5}
    assert "no skip_mm_profiling" in capsys.readouterr().out
    assert adapt(arguments, device="cuda") == {}


@pytest.mark.parametrize(
    ("version", "expected"), [((0, 10, 0), {"task": "classify"}), ((0, 10, 1), {"runner": "pooling"})]
)
def test_a_pooling_runner_was_a_task(install, version, expected):
    install(*version)

    assert adapt({"runner": "pooling"}, task="classify") == expected


@pytest.mark.parametrize(("version", "negated"), [((0, 8, 5), False), ((0, 9, 0), True)])
def test_a_flag_is_negated_only_where_that_form_exists(install, version, negated):
    install(*version)

    words = command_line({"model": "m", "enforce_eager": False, "enable_prefix_caching": False}, {}, 1)

    assert ("--no-enforce-eager" in words) == negated
    assert "--no-enable-prefix-caching" in words


def test_an_older_server_is_asked_for_guided_decoding_and_for_tokens_through_logprobs(install, monkeypatch):
    monkeypatch.setattr(Server, "read_optional", lambda *_: b"")
    install(0, 9, 2)
    row = Row(number=1, prompt="Hi")
    sampling = {"structured_outputs": {"regex": "a+"}}

    body = VllmApi(Server(local_address(1, None)), "generate", None).build_request(row, sampling)

    assert body == {"prompt": "Hi", "guided_regex": "a+", "logprobs": 0, "return_tokens_as_token_ids": True}
    reply = {"choices": [{"text": "aa", "logprobs": {"tokens": ["token_id:7", "token_id:0"]}}]}
    assert parse_answers("generate", 1, [reply])[0].token_ids == [7, 0]
