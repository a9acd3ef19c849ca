"""Builds the arguments of Ray Data's processors, and sizes the Ray instance that they need."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matrixrun.cell.mistakes import WorkloadError, whole
from matrixrun.cell.private_ray import MIN_STORE_BYTES
from matrixrun.cell.sizing.memory import ranks_per_replica
from matrixrun.cell.workload.rows import POOLING, Batch, Row
from matrixrun.core.config import CellConfig

STAGES = ("prepare_multimodal_stage", "chat_template_stage", "tokenize_stage", "detokenize_stage")
KEYS = ("ray_data", "ray_data.second_processor")  # Where the options of each processor are written.
_MATRIXRUN_OPTIONS = ("ballast", "second_processor")
_RESERVED_OPTIONS = {"model_source": "model", "engine_kwargs": "engine.*", "task_type": "workload.task"}
_BATCH_SIZE = 32
# Ray sends an engine 16 batches ahead, and lets a dataset use half of the object store.
_BATCHES_IN_STORE = 32


def processor_arguments(config: CellConfig, batches: Sequence[Batch]) -> list[dict[str, Any]]:
    """Return each processor's arguments, without the engine's. Raise WorkloadError for invalid ones."""
    options = {name: value for name, value in config.ray_data.items() if value is not None}
    first = {name: value for name, value in options.items() if name not in _MATRIXRUN_OPTIONS}
    requested = [{**first, "concurrency": config.parallel.replicas}]
    whole("ray_data.ballast", "the number of bytes", options.get("ballast", 0), 0)
    if (second := options.get("second_processor")) is not None:
        if not isinstance(second, Mapping):
            raise WorkloadError(
                "ray_data.second_processor", "it must be a mapping of a processor's arguments"
            )
        if batches[0].task != "generate" or any(row.tokens for batch in batches for row in batch.rows):
            raise WorkloadError(
                "ray_data.second_processor", "it continues text, so it needs prompts to generate"
            )
        requested.append({**first, "concurrency": 1, **second})
    processors = [_build_arguments(config, batches, KEYS[index], own) for index, own in enumerate(requested)]
    needed = sum(
        processor["concurrency"][0] * _per_replica(config, processor, "GPU") for processor in processors
    )
    if needed > (gpus := _gpu_count(config)):
        problem = (
            f"Ray would wait for ever: the fewest replicas take {needed:g} GPUs, and the cell has {gpus}"
        )
        raise WorkloadError("resources.gpus", problem)
    return processors


def required_cpus(config: CellConfig, processors: Sequence[Mapping[str, Any]]) -> int:
    """Return enough logical cores that no actor waits. They are Ray's bookkeeping, and reserve nothing."""
    total = 2.0  # These cores run the tasks before and after a processor.
    for processor in processors:
        total += processor["concurrency"][1] * (_per_replica(config, processor, "CPU") + 1)
        for stage in (processor[name] for name in STAGES if processor[name]):
            maximum = (
                stage["concurrency"] if isinstance(stage["concurrency"], int) else stage["concurrency"][1]
            )
            total += maximum * (stage.get("num_cpus") or 1)
    return math.ceil(total)


def object_store_bytes(config: CellConfig, processors: Sequence[Mapping[str, Any]]) -> int:
    rows: int = sum(
        _BATCHES_IN_STORE * processor["batch_size"] * processor["concurrency"][1] for processor in processors
    )
    return MIN_STORE_BYTES + rows * int(config.ray_data.get("ballast") or 0)


def _build_arguments(
    config: CellConfig, batches: Sequence[Batch], key: str, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Complete one processor's options, which are under `key`, with the stages that the workload needs."""
    for name in options.keys() & _RESERVED_OPTIONS.keys():
        raise WorkloadError(f"{key}.{name}", f"matrixrun sets it from {_RESERVED_OPTIONS[name]}")
    task, rows = batches[0].task, [row for batch in batches for row in batch.rows]
    if any("stream" in batch.sampling for batch in batches):
        raise WorkloadError("workload.sampling.stream", "only driver=vllm_serve streams")
    minimum, maximum = _concurrency_range(key, options["concurrency"])
    task_type = task if task in POOLING else "generate"
    # Concurrency is always a range, because Ray takes a plain number as a maximum and may start only one.
    arguments = {
        "batch_size": _BATCH_SIZE,
        **options,
        "concurrency": (minimum, maximum),
        "task_type": task_type,
    }
    whole(f"{key}.batch_size", "it", arguments["batch_size"])
    # True if the workload needs the stage, False if it has no input for it, and None if the cell may choose.
    needs = {
        "prepare_multimodal_stage": any(map(_has_media, rows)) or (None if task == "chat" else False),
        "chat_template_stage": task == "chat",
        "tokenize_stage": False if any(row.tokens for row in rows) else None,
        "detokenize_stage": False if task in POOLING else None,
    }
    for name, needed in needs.items():
        default = name != "prepare_multimodal_stage" if needed is None else needed
        stage = _stage_options(f"{key}.{name}", options.get(name, default))
        if needed is not None and needed != (stage is not None):
            problem = f"this workload (task {task}) {'needs' if needed else 'has no input for'} that stage"
            raise WorkloadError(f"{key}.{name}", problem)
        arguments[name] = False if stage is None else {"concurrency": maximum, **stage}
    placement = options.get("placement_group_config") or {}
    if not (isinstance(placement, Mapping) and _are_bundles(_bundles(config, placement))):
        raise WorkloadError(f"{key}.placement_group_config", "it needs bundles, as in [{CPU: 1, GPU: 1}]")
    # Ray Data would make a bundle only for each rank of tp and pp, and give each a GPU.
    if not _gpu_count(config) or ranks_per_replica(config) > config.parallel.world_size:
        arguments["placement_group_config"] = _with_bundles(config, placement)
    return arguments


def _concurrency_range(key: str, concurrency: Any) -> tuple[int, int]:
    """Read a number, `{min, max}`, or Ray's own form `[min, max]`."""
    match concurrency:
        case {"min": minimum, "max": maximum} | [minimum, maximum]:
            return whole(key, "concurrency.min", minimum), whole(key, "concurrency.max", maximum, minimum)
        case Mapping() | list():
            raise WorkloadError(key, f"a range of concurrency needs a min and a max, not {concurrency!r}")
    return whole(key, "concurrency", concurrency), concurrency


def _stage_options(key: str, setting: Any) -> dict[str, Any] | None:
    """Return a stage's options, or None if the stage is turned off."""
    if isinstance(setting, bool):
        return {} if setting else None
    if not isinstance(setting, Mapping):
        raise WorkloadError(key, f"it must be true, false or a mapping, not {setting!r}")
    if not setting.get("enabled", True):
        return None
    options = dict(setting)
    if (concurrency := options.pop("concurrency", None)) is not None:
        limits = _concurrency_range(key, concurrency)
        options["concurrency"] = concurrency if isinstance(concurrency, int) else limits
    return options


def _has_media(row: Row) -> bool:
    contents = (message.get("content") for message in row.messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return bool(row.images) or any(
        isinstance(part, dict) and part.get("type", "text") != "text" for part in parts
    )


def _gpu_count(config: CellConfig) -> int:
    if config.device == "cpu" and not config.model.needs_gpu:
        return 0
    gpus = config.resources.gpus
    return ranks_per_replica(config) * config.parallel.max_replicas if gpus is None else int(gpus)


def _bundles(config: CellConfig, placement: Mapping[str, Any]) -> list[Mapping[str, float]]:
    per_rank = placement.get("bundle_per_worker") or {"CPU": 1, "GPU": 1}
    return placement.get("bundles") or [per_rank] * ranks_per_replica(config)


def _are_bundles(bundles: object) -> bool:
    return isinstance(bundles, list) and all(
        isinstance(bundle, Mapping) and all(isinstance(amount, int | float) for amount in bundle.values())
        for bundle in bundles
    )


def _per_replica(config: CellConfig, processor: Mapping[str, Any], resource: str) -> float:
    """Return how much of a resource one replica's placement group takes."""
    bundles = _bundles(config, processor.get("placement_group_config") or {})
    return sum(bundle.get(resource, 0) for bundle in bundles)


def _with_bundles(config: CellConfig, placement: Mapping[str, Any]) -> dict[str, Any]:
    """Return the placement with each rank's bundle spelt out."""
    bundles = _bundles(config, placement)
    if not _gpu_count(config):
        bundles = [{**bundle, "CPU": bundle.get("CPU") or 1, "GPU": 0} for bundle in bundles]
    return {
        **{key: value for key, value in placement.items() if key != "bundle_per_worker"},
        "bundles": bundles,
    }
