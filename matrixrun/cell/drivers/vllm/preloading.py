"""Imports vLLM in a fork server, so that attempts start quickly. A cold start uses none of this."""

import gc
import importlib
import logging
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

from matrixrun.cell.drivers.vllm import patches
from matrixrun.core.garbage import gc_paused

logger = logging.getLogger(__name__)

# The driver, the engine core and the workers would otherwise each import these in every attempt.
_MODULES = (
    "vllm.v1.engine.llm_engine",
    "vllm.v1.engine.core",
    "vllm.v1.core.sched.scheduler",
    "vllm.v1.core.sched.async_scheduler",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu_model_runner",
    "vllm.distributed.elastic_ep.elastic_execute",
    "vllm.entrypoints.launchers.cli_args",
    "vllm.entrypoints.openai.cli_args",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.llama",
    "transformers.tokenization_mistral_common",
    "ray.dag",  # vLLM imports Ray, whose exit hook imports this.
)
# `torch._inductor.fx_passes.pad_mm` must not be here: its import fixes a path in the compile cache.
_CUDA_MODULES = (
    "vllm.v1.worker.gpu.model_runner",
    "vllm.v1.worker.gpu.model_states.default",
    "vllm.v1.attention.backends.flash_attn",
    "vllm.v1.attention.ops.triton_turboquant_decode",
    "vllm.v1.attention.ops.triton_turboquant_store",
    "vllm.model_executor.warmup.minimax_m3_msa_warmup",
    "vllm.compilation.backends",
    "vllm.compilation.caching",
    "vllm.compilation.compiler_interface",
    "vllm.compilation.piecewise_backend",
    "torch._inductor.compile_fx",
    "torch._inductor.fx_passes.joint_graph",
    "torch._inductor.runtime.triton_heuristics",
    "torch._dynamo.aot_compile",
    "torch._inductor.codegen.cpp_wrapper_gpu",
    "torch._inductor.codegen.cuda_combined_scheduling",
    "torch._inductor.codegen.halide",
    "torch._inductor.codegen.pallas",
    "torch._inductor.codegen.wrapper_fxir",
    "torch._inductor.fx_passes.fuse_attention",
    "torch._inductor.fx_passes.quantization",
    "torch.fx.experimental.validator",
    "sympy.tensor.tensor",
    "triton.experimental.gluon",
)
_CPU_MODULES = (
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.distributed.device_communicators.cpu_communicator",
)
# Importing FlashInfer queries CUDA for the GPUs, and fixes the path of its compile cache.
_NEVER_PRELOADED = ("flashinfer",)


class _ImportDeferred(BaseException):
    """Aborts an import. It is not an Exception, which a module could catch and treat as a missing feature."""


@gc_paused()
def preload_vllm(*, forks_cpu_workers: bool = True) -> None:
    """Import vLLM, and patch it to run in forks of this process.

    On a CPU, vLLM spawns its workers. With `forks_cpu_workers` it forks them, which is faster. A user's
    own tests do without that, since they expect what vLLM itself would do.
    """
    with patches.listing_packages_meanwhile():
        from vllm.platforms import current_platform

        is_cpu = current_platform.is_cpu()
        with nullcontext() if is_cpu else patches.hashing_compilers_meanwhile():
            from vllm import LLM  # noqa: F401
    import_without_cuda(*_MODULES, *(_CPU_MODULES if is_cpu else _CUDA_MODULES))
    if is_cpu and forks_cpu_workers:
        patches.keep_start_method(type(current_platform))
    patches.inspect_models_in_forks()
    patches.clear_device_caches(type(current_platform))
    # Otherwise the collector, which has been paused, would examine all that was imported.
    gc.freeze()
    patches.record_server_temp_folder()


def import_without_cuda(*names: str) -> None:
    """Import each module that does not need CUDA. An attempt imports the others, and reports their errors."""
    finder = _DeferringFinder()
    with patches.block_cuda_init(_ImportDeferred):
        sys.meta_path.insert(0, finder)
        try:
            for name in names:
                try:
                    importlib.import_module(name)
                except (Exception, _ImportDeferred) as error:
                    logger.debug("Did not preload %s: %r", name, error)
        finally:
            sys.meta_path.remove(finder)


class _DeferringFinder:
    """Lets a module see that one of `_NEVER_PRELOADED` is installed, but aborts its import."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _NEVER_PRELOADED else None
        if spec and spec.loader:
            spec.loader.exec_module = _defer_import  # type: ignore[method-assign]
        return spec


def _defer_import(module: ModuleType) -> NoReturn:
    raise _ImportDeferred
