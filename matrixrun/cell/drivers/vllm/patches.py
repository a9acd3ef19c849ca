"""Makes vLLM start quickly in forks of a process that has imported it.

A cold start uses none of this. It reaches into vLLM, so a name that another version lacks costs time only.
"""

import gc
import importlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from matrixrun.cell.driver import resolve
from matrixrun.cell.drivers.preloading import import_without_cuda

_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
# What the caller, the engine core and the workers would otherwise each import in every attempt.
_MODULES = (
    "vllm.v1.engine.llm_engine",
    "vllm.v1.engine.core",
    "vllm.v1.core.sched.scheduler",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu_model_runner",
    "vllm.distributed.elastic_ep.elastic_execute",
    "vllm.entrypoints.launchers.cli_args",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.llama",
    "transformers.tokenization_mistral_common",
)
_CUDA_MODULES = (
    "vllm.v1.worker.gpu.model_runner",
    "vllm.v1.attention.backends.flash_attn",
    "vllm.compilation.backends",
    "vllm.compilation.caching",
    "vllm.compilation.compiler_interface",
    "vllm.compilation.piecewise_backend",
    "torch._inductor.compile_fx",
    "torch._inductor.fx_passes.joint_graph",
    "torch._inductor.runtime.triton_heuristics",
    "torch._dynamo.aot_compile",
)
_CPU_MODULES = (
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.distributed.device_communicators.cpu_communicator",
)
# Paths that were worked out from the temporary folder during import.
_TEMPORARY = (
    ("torch._inductor.codecache", "_HEADER_DIR"),
    ("torch._inductor.codecache", "_HEADER_LOCK_DIR"),
    ("vllm.model_executor.model_loader.weight_utils", "temp_dir"),
)

_preloaded_in: str | None = None


def preload() -> None:
    global _preloaded_in
    from vllm import LLM  # noqa: F401
    from vllm.platforms import current_platform

    import_without_cuda(*_MODULES, *(_CPU_MODULES if current_platform.is_cpu() else _CUDA_MODULES))
    if current_platform.is_cpu():
        _fork_children(type(current_platform))
    else:
        _hash_compilers()
    _inspect_models_in_forks()
    _forget_devices(type(current_platform))
    # Otherwise every fork's first collection walks all of these objects, and so copies their pages.
    gc.freeze()
    _preloaded_in = tempfile.gettempdir()


def use_attempt_temp_folder() -> None:
    """Point the paths that modules derived from the fork server's temp folder at this attempt's."""
    if _preloaded_in is None:
        return
    tempfile.tempdir = None
    for module, name in _TEMPORARY:
        if isinstance(path := getattr(sys.modules.get(module), name, None), str):
            setattr(sys.modules[module], name, path.replace(_preloaded_in, tempfile.gettempdir(), 1))


def _hash_compilers() -> None:
    """Triton and Inductor each hash their own files once in a process, for the keys of their caches."""
    for reference in ("triton.runtime.cache:triton_key", "torch._inductor.codecache:torch_key"):
        with suppress(Exception):
            resolve(reference)()


def _fork_children(platform: Any) -> None:
    """Undo the CPU platform's switch to spawn, unless the cell's `env` asks for it."""
    update = platform.check_and_update_config

    def update_but_keep_method(cls: Any, config: Any) -> None:
        method = os.environ.get(_START_METHOD, "fork")
        update(config)
        os.environ[_START_METHOD] = method

    platform.check_and_update_config = classmethod(update_but_keep_method)


def _inspect_models_in_forks() -> None:
    """With an empty cache, vLLM imports itself anew to inspect the model's class."""
    registry: Any = importlib.import_module("vllm.model_executor.models.registry")
    in_subprocess = getattr(registry, "_run_in_subprocess", None)
    if in_subprocess is None:
        return

    # Not in this process, since importing a model may initialise CUDA.
    def in_fork(inspect: Callable[[], Any]) -> Any:
        with tempfile.TemporaryFile() as file:
            if (pid := os.fork()) == 0:
                try:
                    pickle.dump(inspect(), file)
                    file.flush()
                    os._exit(0)
                finally:
                    os._exit(1)
            if os.waitpid(pid, 0)[1] != 0:
                return in_subprocess(inspect)  # So that the error is vLLM's own.
            file.seek(0)
            return pickle.load(file)

    registry._run_in_subprocess = in_fork


def _forget_devices(platform: type) -> None:
    """The platform caches facts about "device 0", which is another GPU in each attempt."""
    for name in dir(platform):
        if clear := getattr(getattr(platform, name, None), "cache_clear", None):
            clear()
