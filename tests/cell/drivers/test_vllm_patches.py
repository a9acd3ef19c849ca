"""The patches of vLLM and torch, against stubs that have or lack their targets."""

import importlib.metadata
import logging
import multiprocessing
import os
import sys
import tempfile
import threading
from types import SimpleNamespace

import pytest

from matrixrun.cell.drivers.vllm import patches, preloading

REGISTRY = "vllm.model_executor.models.registry"


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, logger=patches.__name__)
    return caplog


def test_every_engine_step_sends_a_heartbeat():
    beats, llm = [], SimpleNamespace(llm_engine=SimpleNamespace(step=lambda: "outputs"))
    patches.call_after_each_step(llm, lambda: beats.append(1))
    assert ([llm.llm_engine.step(), llm.llm_engine.step()], beats) == (["outputs"] * 2, [1, 1])


def test_a_safety_patch_without_its_target_is_an_error(monkeypatch):
    with pytest.raises(RuntimeError, match=r"safely: .*\.step does not exist"):
        patches.call_after_each_step(SimpleNamespace(llm_engine=SimpleNamespace()), print)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=SimpleNamespace()))
    with pytest.raises(RuntimeError, match=r"safely: .*\._lazy_init does not exist"):
        preloading.import_without_cuda("json")


def test_a_speed_patch_without_its_target_is_logged(monkeypatch, log):
    for module in (REGISTRY, "triton.runtime.cache", "torch._inductor.codecache"):
        monkeypatch.setitem(sys.modules, module, SimpleNamespace())
    patches.inspect_models_in_forks()
    patches.keep_start_method(type("Platform", (), {}))
    with patches.hashing_compilers_meanwhile():
        pass
    targets = ("_run_in_subprocess", "Platform.check_and_update_config", "triton_key", "torch_key")
    assert all(target in message for target, message in zip(targets, log.messages, strict=True))


def test_compilers_are_hashed_during_the_block_and_no_thread_is_left_for_a_fork(monkeypatch, log):
    entered, hashed, threads = threading.Event(), [], threading.enumerate()
    triton = SimpleNamespace(triton_key=lambda: hashed.append(entered.wait(30)))
    monkeypatch.setitem(sys.modules, "triton.runtime.cache", triton)
    monkeypatch.setitem(sys.modules, "torch._inductor.codecache", SimpleNamespace(torch_key=lambda: 1 / 0))
    with patches.hashing_compilers_meanwhile():
        entered.set()
    assert hashed == [True]
    assert set(threading.enumerate()) <= set(threads)
    (message,) = log.messages
    assert "torch_key failed: ZeroDivisionError" in message


def test_packages_are_listed_in_a_fork_that_leaves_nothing_behind(monkeypatch):
    monkeypatch.delitem(sys.modules, "transformers", raising=False)
    monkeypatch.setattr(importlib.metadata, "packages_distributions", os.getpid)
    threads, children = threading.enumerate(), multiprocessing.active_children()
    with patches.listing_packages_meanwhile():
        kept = importlib.metadata.packages_distributions
        assert kept() in {child.pid for child in multiprocessing.active_children()}
    assert importlib.metadata.packages_distributions is os.getpid
    assert kept() == os.getpid()
    assert set(threading.enumerate()) <= set(threads)
    assert set(multiprocessing.active_children()) <= set(children)


def test_packages_are_listed_in_this_process_if_the_fork_dies(monkeypatch, log):
    parent = os.getpid()
    monkeypatch.delitem(sys.modules, "transformers", raising=False)
    monkeypatch.setattr(
        importlib.metadata,
        "packages_distributions",
        lambda: "listed" if os.getpid() == parent else os._exit(1),
    )
    with patches.listing_packages_meanwhile():
        assert importlib.metadata.packages_distributions() == "listed"
    (message,) = log.messages
    assert "packages_distributions failed: BrokenProcessPool" in message


def test_packages_are_not_listed_once_transformers_is_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace())
    children = multiprocessing.active_children()
    with patches.listing_packages_meanwhile():
        assert set(multiprocessing.active_children()) <= set(children)


def test_a_model_is_inspected_in_a_fork_and_again_by_vllm_if_that_fails(monkeypatch, log):
    registry = SimpleNamespace(_run_in_subprocess=lambda inspect: "by vLLM")
    monkeypatch.setitem(sys.modules, REGISTRY, registry)
    patches.inspect_models_in_forks()
    assert registry._run_in_subprocess(os.getppid) == os.getpid()
    assert registry._run_in_subprocess(lambda: 1 / 0) == "by vLLM"
    assert log.messages == []


@pytest.fixture
def vllm_start(monkeypatch):
    """Stubs of the two modules, and the steps that they have taken. The wait ends once the copies exist."""
    steps, copied = [], threading.Event()

    def make_copies(tokenizer, copies, error=None):
        try:
            if error:
                raise error
            steps.append((tokenizer, copies))
        finally:
            copied.set()

    def wait():
        assert copied.wait(30)
        return "ready"

    renderers = SimpleNamespace(maybe_make_thread_pool=make_copies)
    launcher = SimpleNamespace(wait_for_engine_startup=wait)
    monkeypatch.setitem(sys.modules, "vllm.renderers.hf", renderers)
    monkeypatch.setitem(sys.modules, "vllm.v1.engine.utils", launcher)
    yield renderers, launcher, steps
    assert (renderers.maybe_make_thread_pool, launcher.wait_for_engine_startup) == (make_copies, wait)


def test_the_tokenizer_is_copied_once_and_while_the_core_starts(vllm_start):
    renderers, launcher, steps = vllm_start
    with patches.copying_tokenizers_meanwhile():
        assert renderers.maybe_make_thread_pool("tokenizer", copies=2) == "tokenizer"
        steps.append("fork")
        assert launcher.wait_for_engine_startup() == "ready"
    assert steps == ["fork", ("tokenizer", 1)]


def test_an_engine_that_waits_for_no_core_gets_its_copy_too(vllm_start):
    renderers, _, steps = vllm_start
    with patches.copying_tokenizers_meanwhile():
        renderers.maybe_make_thread_pool("tokenizer", 2)
    assert steps == [("tokenizer", 1)]


def test_an_error_in_copying_the_tokenizer_fails_the_start(vllm_start):
    renderers, launcher, _ = vllm_start
    with patches.copying_tokenizers_meanwhile():
        renderers.maybe_make_thread_pool("tokenizer", 2, error=ValueError("no copy"))
        with pytest.raises(ValueError, match="no copy"):
            launcher.wait_for_engine_startup()


@pytest.mark.parametrize("requested", [None, "spawn"])
def test_the_cpu_platform_forks_unless_the_cell_asks_for_spawn(monkeypatch, requested):
    class Platform:
        @classmethod
        def check_and_update_config(cls, config):
            config.append("updated")
            os.environ[patches.START_METHOD_VARIABLE] = "spawn"

    monkeypatch.setattr(os, "environ", {patches.START_METHOD_VARIABLE: requested} if requested else {})
    patches.keep_start_method(Platform)
    Platform.check_and_update_config(config := [])
    assert (config, os.environ[patches.START_METHOD_VARIABLE]) == (["updated"], requested or "fork")


def test_paths_in_the_servers_temp_folder_move_to_the_attempts(monkeypatch, tmp_path):
    codecache = SimpleNamespace(_HEADER_DIR="/server/headers")
    monkeypatch.setitem(sys.modules, "torch._inductor.codecache", codecache)
    monkeypatch.setattr(patches, "_server_temp_folder", None)
    monkeypatch.setattr(tempfile, "tempdir", "/server")
    patches.record_server_temp_folder()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    patches.use_attempt_temp_folder()
    assert vars(codecache) == {"_HEADER_DIR": f"{tmp_path}/headers"}


def test_preloading_leaves_out_modules_that_need_cuda_or_flashinfer(monkeypatch, tmp_path):
    sources = {
        "stub_plain": "import torch; init = torch.cuda._lazy_init",
        "stub_cuda": "import torch\ntry: torch.cuda._lazy_init()\nexcept Exception: pass",
        "stub_kernels": "import flashinfer",
        "flashinfer": "",
    }
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    calls = []
    cuda = SimpleNamespace(_lazy_init=lambda: calls.append("init"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))

    preloading.import_without_cuda("stub_cuda", "stub_kernels", "stub_plain")

    assert (sources.keys() & sys.modules.keys(), calls) == ({"stub_plain"}, [])
    sys.modules.pop("stub_plain").init()
    cuda._lazy_init()
    assert calls == ["init", "init"]
