"""The driver that runs a workload through `ray.data.llm`, on a private Ray instance."""

import json
import logging
import math
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

from matrixrun.cell import channel, outputs, private_ray, shutdown
from matrixrun.cell.driver import Config, Metrics
from matrixrun.cell.drivers.ray_data import processor_config, row_conversion
from matrixrun.cell.drivers.vllm import parallel_limits, patches
from matrixrun.cell.drivers.vllm.arguments import engine_arguments, release_first_port
from matrixrun.cell.drivers.vllm.offline import Vllm
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.model_driver import import_available, labelled, labels_of, tokens_of
from matrixrun.cell.sizing import memory
from matrixrun.cell.workload import adapters
from matrixrun.cell.workload.rows import POOLING, Batch, load_batches
from matrixrun.core.config import CellConfig

_MODULES = ("ray.data.llm", "ray.llm._internal.batch.stages.vllm_engine_stage")
# Before Ray had a config for each stage, it had these flags.
_LEGACY_STAGE_FLAGS = {
    "chat_template_stage": "apply_chat_template",
    "tokenize_stage": "tokenize",
    "detokenize_stage": "detokenize",
}
_MULTIMODAL_STAGE_ARGUMENTS = ("trust_remote_code", "limit_mm_per_prompt", "allowed_local_media_path")
# An actor's last lines reach the log through Ray's monitor, after its failure has been raised.
_LOG_FLUSH_SECONDS = 2.0
_UNLIMITED_SECONDS = 10**6


class RayData(Vllm):
    # Ray Data loads its engines in new interpreters, however the cell was started.
    warm_start_phases = ("start",)
    memory_model = "vllm_engine"
    simpler_driver = "vllm"
    has_repro_script = False
    # Ray Data keeps only the first of a request's answers.
    supports = ("row_sampling", "prompt_logprobs")

    @classmethod
    def why_refused(cls, config: CellConfig) -> str | None:
        return parallel_limits.why_refused(config) or parallel_limits.why_not_on_ray_backend(config)

    def validate(self, config: Config) -> None:
        cell = CellConfig(config)
        super().validate(config)
        batches = load_batches(cell.workload)
        processor_config.processor_arguments(cell, batches)
        row_conversion.validate(batches)

    def requires(self, config: Config) -> tuple[str, ...]:
        return ("vllm", "ray", "pyarrow", "pandas")

    def variables(self, config: Config) -> dict[str, str]:
        return {**super().variables(config), **private_ray.VARIABLES, "RAY_DATA_DISABLE_PROGRESS_BARS": "1"}

    def preload(self, config: Config) -> None:
        import_available(_MODULES)
        super().preload(config)

    def run(self, config: Config) -> Metrics:
        """Run all batches as one dataset, because Ray Data starts new engines for each dataset."""
        cell = CellConfig(config)
        batches, out, labels = self.batches(config), outputs.begin(), labels_of(config)
        requests = [(batch, row) for batch in batches for row in batch.rows]
        start, first_start, last_end, tokens, replicas = time.time(), math.inf, 0.0, 0, 0
        unanswered = set(range(len(requests)))
        with shutdown.Shutdown() as stopping, closing(_run_pipeline(cell, batches)) as results:
            for count, result in enumerate(results, 1):
                batch, row = requests[result["id"]]
                answer = row_conversion.to_answer(result, batch, row, cell.engine.get("max_model_len"))
                outputs.append(out, [labelled(answer, labels)], phase=batch.phase, replica=0)
                first_start, last_end = min(first_start, result["start"]), max(last_end, result["end"])
                tokens += tokens_of(answer, batch)
                replicas += result["first_of_replica"]  # This is true for one row of each replica.
                unanswered.discard(result["id"])
                channel.send(channel.PhaseStarted("run" if unanswered else "shutdown"))
                channel.send(channel.Progress(count))
                if not unanswered:
                    stopping.begin()
        if not last_end:
            return {}
        return {
            "load_seconds": round(first_start - start, 3),
            "tokens_per_second": round(tokens / (last_end - first_start), 3),
            "replicas_used": replicas,
        }


def _run_pipeline(config: CellConfig, batches: Sequence[Batch]) -> Generator[dict[str, Any], None, None]:
    """Start Ray, and yield each row's result as it arrives."""
    import ray

    processors = processor_config.processor_arguments(config, batches)
    engine = engine_arguments(config)
    ranks = memory.ranks_per_replica(config)
    if ranks > config.parallel.world_size or (config.device == "cpu" and ranks > 1):
        # Ray Data picks the backend from tp and pp alone, and it picks `ray`, which vLLM lacks on a CPU.
        engine.setdefault("distributed_executor_backend", "mp")
    release_first_port(config)
    patches.use_attempt_temp_folder()
    patches.keep_stores_on_loopback()
    _cache_model_info(config, engine)
    cpus = processor_config.required_cpus(config, processors)
    store = processor_config.object_store_bytes(config, processors)
    with private_ray.start(cpus=cpus, store_bytes=store) as address:
        # An engine core is a child of an actor, and makes its own connection to Ray for vLLM's ray backend.
        runtime_env = {"env_vars": {"RAY_ADDRESS": address}}
        ray.init(address=address, logging_level=logging.WARNING, runtime_env=runtime_env)
        channel.send(channel.PhaseStarted("load"))
        try:
            for row in _build_dataset(config, batches, processors, engine).iter_rows():
                yield json.loads(row["result"])
        except Exception:
            time.sleep(_LOG_FLUSH_SECONDS)
            raise
        finally:
            ray.shutdown()


def _cache_model_info(config: CellConfig, engine: Mapping[str, Any]) -> None:
    """Fill vLLM's cache of model classes, so that no actor starts an interpreter to inspect one."""
    if config.start == "warm":
        from vllm import EngineArgs

        # Whatever is wrong with the arguments, the engine reports it.
        with suppress(Exception):
            EngineArgs(**engine).create_model_config()


def _build_dataset(
    config: CellConfig,
    batches: Sequence[Batch],
    processors: Sequence[Mapping[str, Any]],
    engine: Mapping[str, Any],
) -> Any:
    import ray.data.llm
    from vllm import PoolingParams, SamplingParams

    defaults = PoolingParams() if batches[0].task in POOLING else SamplingParams()
    records = row_conversion.to_records(batches, defaults, engine["model"], adapters.adapter_folders(config))
    ballast = config.ray_data.get("ballast") or 0
    if any(arguments["concurrency"][0] > 1 for arguments in processors):
        # Otherwise the first replica to load may answer every row, and a fault in the others goes unseen.
        ray.data.DataContext.get_current().wait_for_min_actors_s = _UNLIMITED_SECONDS
    blocks = math.ceil(len(records) / processors[0]["batch_size"])
    dataset = ray.data.range(len(records), override_num_blocks=blocks)
    build = getattr(ray.data.llm, "build_processor", None) or ray.data.llm.build_llm_processor
    for key, arguments in zip(processor_config.KEYS, processors, strict=False):
        is_last = arguments is processors[-1]
        postprocess = row_conversion.postprocess if is_last else row_conversion.postprocess_intermediate
        processor = build(
            _processor_config(ray.data.llm.vLLMEngineProcessorConfig, key, arguments, engine),
            preprocess=partial(row_conversion.preprocess, records, ballast),
            postprocess=partial(postprocess, ballast),
        )
        # Ray would restart a dead engine for ever, and so hide the fault or turn it into a timeout.
        for stage in processor.stages.values():
            stage.map_batches_kwargs["max_restarts"] = 0
        dataset = processor(dataset)
    return dataset


def _processor_config(
    config_type: Any, key: str, arguments: Mapping[str, Any], engine: Mapping[str, Any]
) -> Any:
    arguments = adapt_to_ray_version(config_type.model_fields, key, arguments)
    if stage := arguments.get("prepare_multimodal_stage"):
        # The stage reads the model's config for itself.
        shared = {name: engine[name] for name in _MULTIMODAL_STAGE_ARGUMENTS if name in engine}
        arguments["prepare_multimodal_stage"] = {"model_config_kwargs": shared, **stage}
    keywords = {name: value for name, value in engine.items() if name != "model"}
    return config_type(model_source=engine["model"], engine_kwargs=keywords, **arguments)


def adapt_to_ray_version(fields: Mapping[str, Any], key: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Rewrite the arguments for the version of Ray whose processor config has these fields."""
    adapted = dict(arguments)
    for name, legacy_flag in _LEGACY_STAGE_FLAGS.items():
        if name not in fields:
            stage = adapted.pop(name) or {}
            adapted[legacy_flag] = bool(stage)
            adapted |= {option: value for option, value in stage.items() if option == "chat_template"}
    if not adapted["prepare_multimodal_stage"]:
        del adapted["prepare_multimodal_stage"]
    if unknown := sorted(adapted.keys() - fields.keys()):
        raise WorkloadError(
            f"{key}.{unknown[0]}", f"the processor of this version of Ray takes {', '.join(sorted(fields))}"
        )
    return adapted
