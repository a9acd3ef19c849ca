"""The driver that runs a workload on vLLM's offline engine, `vllm.LLM`."""

import math
import multiprocessing
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from matrixrun.cell import channel, private_ray, processes
from matrixrun.cell.driver import Config
from matrixrun.cell.drivers.vllm import patches, preloading, releases
from matrixrun.cell.drivers.vllm.arguments import engine_arguments
from matrixrun.cell.model_driver import Engine, ModelDriver
from matrixrun.cell.outputs import Answer
from matrixrun.cell.workload import adapters
from matrixrun.cell.workload.rows import POOLING, Batch, Row
from matrixrun.core.config import CellConfig

_SETTLE_SECONDS = 0.1
_SEGMENT_NAME = r"(?:psm_\w+|\S+-cpushm_\d+)$"


class Vllm(ModelDriver):
    required_key = "model.id"
    fills_gpu_budget = True
    has_repro_script = True

    def requires(self, config: Config) -> tuple[str, ...]:
        return ("vllm",)

    def variables(self, config: Config) -> dict[str, str]:
        # A cell fits on one node, so its ranks have no reason to listen beyond loopback.
        return {
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "VLLM_NO_USAGE_STATS": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            **(private_ray.VARIABLES if private_ray.is_backend(CellConfig(config)) else {}),
        }

    def preload(self, config: Config) -> None:
        preloading.preload_vllm()

    @contextmanager
    def engine(self, config: Config) -> Iterator[Engine]:
        cell = CellConfig(config)
        patches.use_attempt_temp_folder()
        with private_ray.for_backend(cell):
            skip_garbage_collection = patches.install_fast_exit()
            earlier_children = multiprocessing.active_children()
            llm = _start_engine(cell)
            segments = find_shared_memory()
            try:
                yield _OfflineEngine(llm, adapters.adapter_folders(cell))
            finally:
                skip_garbage_collection()
                children = set(multiprocessing.active_children()) - set(earlier_children)
                _shut_down(llm, children, segments)


def _start_engine(config: CellConfig) -> Any:
    from vllm import LLM

    try:
        return LLM(**engine_arguments(config))
    except BaseException:
        # Nothing else would stop an engine core that did start, and this process would join it at exit.
        for child in multiprocessing.active_children():
            child.terminate()
        raise


def _shut_down(llm: Any, children: Iterable[BaseProcess], segments: set[Path]) -> None:
    """Stop the engine. If vLLM's own shutdown raises, its processes and shared memory are removed anyway."""
    tree = processes.live_descendants()
    roots = {child.pid for child in children}
    engine = [process for process in tree if roots.intersection(processes.ancestors(process.pid))]
    try:
        # vLLM stops its engine core with one SIGTERM. If that lands just as the core goes to
        # sleep after its last answer, Python runs no handler, and vLLM kills it 5 s later.
        time.sleep(_SETTLE_SECONDS)
        # The V0 engine, which vLLM removed in 0.11, has no core and owns its executor directly.
        (getattr(llm.llm_engine, "engine_core", None) or llm.llm_engine.model_executor).shutdown()
    except BaseException:
        processes.kill(engine)
        raise
    finally:
        for segment in segments:
            segment.unlink(missing_ok=True)


def find_shared_memory() -> set[Path]:
    """Return the engine's shared memory segments. A rank that was forked or killed leaves some behind."""
    pids = [process.pid for process in processes.live_descendants()]
    return {processes.SHM_FOLDER / name for name, _ in processes.mapped_shared_memory(pids, _SEGMENT_NAME)}


class _OfflineEngine:
    def __init__(self, llm: Any, adapter_folders: dict[str, str]) -> None:
        from vllm.lora.request import LoRARequest

        self._llm = llm
        self._adapters = {
            name: LoRARequest(name, adapter_id, folder)
            for adapter_id, (name, folder) in enumerate(adapter_folders.items(), 1)
        }
        patches.call_after_each_step(llm, channel.Heartbeat().beat)

    def answer(self, batch: Batch) -> list[Answer]:
        from vllm import PoolingParams

        options: dict[str, Any] = {"use_tqdm": False}
        if any(row.adapter for row in batch.rows):
            options["lora_request"] = [
                self._adapters[row.adapter] if row.adapter else None for row in batch.rows
            ]
        prompts = [to_prompt(row, batch.task) for row in batch.rows]
        # Each task is a method of the engine, of the same name.
        run_task = getattr(self._llm, batch.task)
        if batch.task in POOLING:
            if batch.sampling:  # In vLLM 0.8 and 0.9, `classify` has no such argument.
                options["pooling_params"] = PoolingParams(**batch.sampling)
            results = run_task(prompts, **options)
        else:
            results = run_task(prompts, _sampling_params(batch), **options)
        to_answer = _pooling_answer if batch.task in POOLING else _generation_answer
        return [to_answer(row.number, result) for row, result in zip(batch.rows, results, strict=True)]


def to_prompt(row: Row, task: str) -> Any:
    if row.tokens:
        return {"prompt_token_ids": list(row.tokens)}
    return row.conversation() if task == "chat" else row.prompt


def _sampling_params(batch: Batch) -> Any:
    from vllm import sampling_params

    sampling = dict(batch.sampling)
    if structured := sampling.pop("structured_outputs", None):
        if releases.lacks(releases.STRUCTURED_OUTPUTS):
            sampling["guided_decoding"] = sampling_params.GuidedDecodingParams(**structured)
        else:
            sampling["structured_outputs"] = sampling_params.StructuredOutputsParams(**structured)
    return sampling_params.SamplingParams(**sampling)


def _pooling_answer(row: int, result: Any) -> Answer:
    return Answer(
        row=row,
        prompt_tokens=len(result.prompt_token_ids or ()),
        embedding=getattr(result.outputs, "embedding", None),
        probabilities=getattr(result.outputs, "probs", None),
    )


def _generation_answer(row: int, result: Any) -> Answer:
    output = result.outputs[0]
    return Answer(
        row=row,
        text=output.text,
        finish_reason=output.finish_reason,
        prompt_tokens=len(result.prompt_token_ids or ()),
        token_ids=list(output.token_ids),
        top_logprobs=None if output.logprobs is None else [_top_logprobs(entry) for entry in output.logprobs],
    )


def _top_logprobs(candidates: dict[int, Any]) -> list[list[float]]:
    # A token that sampling forbids has -inf, which JSON cannot hold.
    finite = [[token, entry.logprob] for token, entry in candidates.items() if math.isfinite(entry.logprob)]
    return sorted(finite, key=lambda pair: -pair[1])
