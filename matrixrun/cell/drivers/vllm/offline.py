"""The driver that runs a workload on vLLM's offline engine, `vllm.LLM`."""

import functools
import json
import math
import multiprocessing
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, ClassVar

from matrixrun.cell import channel, counters, private_ray, processes
from matrixrun.cell.driver import Config
from matrixrun.cell.drivers.vllm import (
    data_parallel,
    parallel_limits,
    patches,
    preloading,
    releases,
    tool_calls,
)
from matrixrun.cell.drivers.vllm.arguments import engine_arguments
from matrixrun.cell.measurements import Measurements
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.model_driver import Engine, MeasuringEngine, ModelDriver
from matrixrun.cell.outputs import Answer
from matrixrun.cell.sizing import gpu_budget
from matrixrun.cell.workload import adapters
from matrixrun.cell.workload.rows import POOLING, Batch, Row, load_batches
from matrixrun.core.config import CellConfig, WorkloadConfig

_SETTLE_SECONDS = 0.1
# The names of Python's shared memory, and of vLLM's CPU communicator.
_SEGMENT_PATTERN = r"(?:psm_\w+|\S+-cpushm_\d+)$"
# The ranks of an engine on one node have no reason to listen beyond loopback.
LOOPBACK_VARIABLES = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# The fields of a chat request that `LLM.chat` takes once for all of its conversations.
CHAT_ARGUMENTS = ("tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")
NOT_SAMPLING = (*CHAT_ARGUMENTS, "tool_choice", "parallel_tool_calls")


class Vllm(ModelDriver):
    required_key = "model.id"
    fills_gpu_budget = True
    has_repro_script = True
    supports: ClassVar[tuple[str, ...]] = ("row_sampling", "n", "prompt_logprobs", "share_engine")

    @classmethod
    def why_refused(cls, config: CellConfig) -> str | None:
        return parallel_limits.why_refused(config) or parallel_limits.why_no_offline_data_parallel(config)

    def validate(self, config: Config) -> None:
        cell = CellConfig(config)
        # The drivers that extend this one send their requests in other ways.
        if cell.driver == "vllm":
            for sampling in _distinct_samplings(json.dumps(cell.workload.raw)):
                _validate_sampling(sampling, cell.engine)

    def requires(self, config: Config) -> tuple[str, ...]:
        return ("vllm",)

    def variables(self, config: Config) -> dict[str, str]:
        return {
            **LOOPBACK_VARIABLES,
            "VLLM_NO_USAGE_STATS": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            **(private_ray.VARIABLES if private_ray.backend_argument(CellConfig(config)) else {}),
        }

    def preload(self, config: Config) -> None:
        preloading.preload_vllm()

    @contextmanager
    def engine(self, config: Config) -> Iterator[Engine]:
        cell = CellConfig(config)
        patches.use_attempt_temp_folder()
        patches.keep_stores_on_loopback()
        open_llm, dp = functools.partial(_open_llm, cell), cell.parallel.dp
        with (
            private_ray.for_backend(cell),
            data_parallel.start(open_llm, dp, _split_calls) if dp > 1 else open_llm() as engine,
        ):
            yield engine

    def reuse_engine(self, engine: Engine, config: Config) -> Engine:
        assert isinstance(engine, _OfflineEngine | data_parallel.DataParallelEngine)
        engine.reuse(config)
        return engine

    def engine_settings(self, config: CellConfig) -> dict[str, object]:
        settings = super().engine_settings(config)
        # Within a budget, the KV cache gets what is left after the workload's images are encoded.
        if config.resources.gpu_memory:
            reserved = gpu_budget.memory_by_purpose(config, gpu_budget.batch_limits(config))
            settings["the GPU memory that is kept for the workload"] = reserved
        return settings


@contextmanager
def _open_llm(config: CellConfig) -> Iterator[MeasuringEngine]:
    skip_garbage_collection = patches.install_fast_exit()
    earlier_children = multiprocessing.active_children()
    llm = _start_engine(config)
    segments = find_shared_memory()
    try:
        yield _OfflineEngine(llm, adapters.adapter_folders(config), config.engine)
    finally:
        skip_garbage_collection()
        children = set(multiprocessing.active_children()) - set(earlier_children)
        _shut_down(llm, children, segments)


@functools.lru_cache(maxsize=16)
def _distinct_samplings(workload: str) -> list[Mapping[str, Any]]:
    """Return the requests that differ in what is validated. The workload is JSON, as the cache's key."""
    batches = load_batches(WorkloadConfig(json.loads(workload)))
    samplings = (batch.sampling_for(row) for batch in batches for row in batch.rows)
    names = ("n", "temperature", "tool_choice", "parallel_tool_calls")
    return list({repr([bool(each.get("tools")), *map(each.get, names)]): each for each in samplings}.values())


def _validate_sampling(sampling: Mapping[str, Any], engine: Mapping[str, Any]) -> None:
    tool_calls.require_parser(sampling, engine, "vllm")
    if sampling.get("n", 1) > 1 and not sampling.get("temperature"):
        raise WorkloadError("workload.sampling.n", "vLLM needs a temperature above 0 for several answers")


def _start_engine(config: CellConfig) -> Any:
    from vllm import LLM

    # `LLM` keeps no counters by default.
    arguments = {"disable_log_stats": False, **engine_arguments(config)}
    arguments.pop("data_parallel_size", None)  # `LLM` refuses it, and reads VLLM_DP_SIZE.
    arguments = {name: arguments[name] for name in arguments if name not in tool_calls.SERVER_ARGUMENTS}
    try:
        with patches.copying_tokenizers_meanwhile():
            return LLM(**arguments)
    except BaseException:
        # Nothing else would stop an engine core that did start, and this process would join it at exit.
        for child in multiprocessing.active_children():
            child.terminate()
        raise


def _shut_down(llm: Any, children: Iterable[BaseProcess], segments: set[Path]) -> None:
    """Stop the engine. If vLLM's own shutdown raises, its processes and shared memory are removed anyway."""
    tree = processes.live_descendants()
    roots = {child.pid for child in children}
    engine_processes = [process for process in tree if roots.intersection(processes.ancestors(process.pid))]
    try:
        # vLLM stops its engine core with one SIGTERM. If that lands just as the core goes to
        # sleep after its last answer, Python runs no handler, and vLLM kills it 5 s later.
        time.sleep(_SETTLE_SECONDS)
        # The V0 engine, which vLLM removed in 0.11, has no core and owns its executor directly.
        (getattr(llm.llm_engine, "engine_core", None) or llm.llm_engine.model_executor).shutdown()
    except BaseException:
        processes.kill(engine_processes)
        raise
    finally:
        for segment in segments:
            segment.unlink(missing_ok=True)


def find_shared_memory() -> set[Path]:
    """Return the engine's shared memory segments. A rank that was forked or killed leaves some behind."""
    pids = [process.pid for process in processes.live_descendants()]
    return {processes.SHM_FOLDER / name for name, _ in processes.mapped_shared_memory(pids, _SEGMENT_PATTERN)}


class _OfflineEngine:
    def __init__(self, llm: Any, adapter_folders: dict[str, str], arguments: Mapping[str, Any]) -> None:
        self._llm, self._arguments = llm, arguments
        self._adapters: dict[str, Any] = {}
        self._add_adapters(adapter_folders)
        patches.call_after_each_step(llm, channel.Heartbeat().beat)
        self._first_counters: dict[str, float] = {}

    def reuse(self, config: Config) -> None:
        self._add_adapters(adapters.adapter_folders(CellConfig(config)))
        if self._llm.reset_prefix_cache() is False:  # Older releases return None.
            channel.note("vLLM could not empty its prefix cache of the earlier cells' prompts.")
        # Older releases lack these caches of images.
        for owner, name in ((self._llm, "reset_mm_cache"), (self._llm.llm_engine, "reset_encoder_cache")):
            if reset := getattr(owner, name, None):
                reset()

    def _add_adapters(self, folders: Mapping[str, str]) -> None:
        from vllm.lora.request import LoRARequest

        # The engine knows an adapter by its id, which must therefore never be given to another.
        for name, folder in folders.items():
            self._adapters.setdefault(name, LoRARequest(name, len(self._adapters) + 1, folder))

    def begin(self, batches: Sequence[Batch]) -> None:
        self._first_counters = self._read_counters()

    def end(self, totals: Measurements) -> Measurements:
        return replace(totals, counters=counters.increase(self._first_counters, self._read_counters()))

    def _read_counters(self) -> dict[str, float]:
        # Older releases lack the method, and with `disable_log_stats` it would raise.
        if not hasattr(self._llm.llm_engine, "get_metrics") or not self._llm.llm_engine.log_stats:
            return {}
        metrics = self._llm.get_metrics()
        return counters.from_samples((each.name, each.value) for each in metrics if hasattr(each, "value"))

    def answer(self, batch: Batch) -> list[Answer]:
        if batch.task in POOLING:
            return self._pool(batch)
        return [answer for call in _split_calls(batch) for answer in self._generate(call)]

    def _pool(self, batch: Batch) -> list[Answer]:
        from vllm import PoolingParams

        options: dict[str, Any] = {}
        if any(row.sampling for row in batch.rows):
            options["pooling_params"] = [PoolingParams(**batch.sampling_for(row)) for row in batch.rows]
        elif batch.sampling:  # In vLLM 0.8 and 0.9, `classify` has no such argument.
            options["pooling_params"] = PoolingParams(**batch.sampling)
        results = self._run(batch.task, batch.rows, **options)
        return [_pooling_answer(row.number, result) for row, result in zip(batch.rows, results, strict=True)]

    def _generate(self, batch: Batch) -> list[Answer]:
        """Answer rows that have the same chat arguments."""
        rows = batch.rows
        chat, parser, defaults = _chat_arguments(batch.sampling_for(rows[0])), None, {}
        if chat.get("tools"):
            name = self._arguments["tool_call_parser"]
            parser = tool_calls.ToolCallParser(name, self._llm.get_tokenizer(), chat["tools"])
            defaults["skip_special_tokens"] = parser.skip_special_tokens
        if any(row.sampling for row in rows):
            parameters = [_sampling_params({**defaults, **batch.sampling_for(row)}) for row in rows]
        else:
            parameters = _sampling_params({**defaults, **batch.sampling})
        results = self._run(batch.task, rows, parameters, **chat)
        answers = [
            answer
            for row, result in zip(rows, results, strict=True)
            for answer in _generation_answers(row.number, result)
        ]
        return list(map(parser.parse, answers)) if parser else answers

    def _run(self, task: str, rows: Sequence[Row], *arguments: Any, **options: Any) -> Any:
        if any(row.adapter for row in rows):
            options["lora_request"] = [self._adapters[row.adapter] if row.adapter else None for row in rows]
        # Each task is a method of the engine, of the same name.
        return getattr(self._llm, task)(
            [to_prompt(row, task) for row in rows], *arguments, use_tqdm=False, **options
        )


def _split_calls(batch: Batch) -> list[Batch]:
    """Return a batch for each call of `LLM`, whose rows have the same chat arguments."""
    calls: dict[str, list[Row]] = {}
    for row in batch.rows:
        calls.setdefault(json.dumps(_chat_arguments(batch.sampling_for(row))), []).append(row)
    return [replace(batch, rows=tuple(rows)) for rows in calls.values()]


def _chat_arguments(sampling: Mapping[str, Any]) -> dict[str, Any]:
    return {name: sampling[name] for name in CHAT_ARGUMENTS if name in sampling}


def to_prompt(row: Row, task: str) -> Any:
    if row.tokens:
        return {"prompt_token_ids": list(row.tokens)}
    return row.conversation() if task == "chat" else row.prompt


def _sampling_params(request: Mapping[str, Any]) -> Any:
    from vllm import sampling_params

    sampling = {name: value for name, value in request.items() if name not in NOT_SAMPLING}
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


def _generation_answers(row: int, result: Any) -> Iterator[Answer]:
    tokens, prompt_logprobs = result.prompt_token_ids or (), None
    if result.prompt_logprobs:
        steps = zip(tokens, result.prompt_logprobs, strict=True)
        prompt_logprobs = [candidates[token].logprob if candidates else None for token, candidates in steps]
    for output in result.outputs:
        yield Answer(
            row=row,
            index=output.index,
            text=output.text,
            finish_reason=output.finish_reason,
            prompt_tokens=len(tokens),
            token_ids=list(output.token_ids),
            top_logprobs=None if output.logprobs is None else list(map(_top_logprobs, output.logprobs)),
            prompt_logprobs=prompt_logprobs,
        )


def _top_logprobs(candidates: dict[int, Any]) -> list[list[float]]:
    # A token that sampling forbids has -inf, which JSON cannot hold.
    finite = [[token, entry.logprob] for token, entry in candidates.items() if math.isfinite(entry.logprob)]
    return sorted(finite, key=lambda pair: -pair[1])
