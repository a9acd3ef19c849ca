"""What a cell asks of Ray Data: its processors' arguments, and the Ray that they need."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matrixrun.cell.mistakes import WorkloadError, whole
from matrixrun.cell.private_ray import SMALL_STORE
from matrixrun.cell.workload.rows import POOLING, Batch, Row
from matrixrun.core.config import CellConfig

STAGES = ("prepare_multimodal_stage", "chat_template_stage", "tokenize_stage", "detokenize_stage")
_OURS = ("ballast", "second_processor")
_ELSEWHERE = {"model_source": "model", "engine_kwargs": "engine.*", "task_type": "workload.task"}
_BATCH_SIZE = 32
# Ray sends an engine 16 batches ahead, and lets a dataset use half of the object store.
_BATCHES_IN_STORE = 32


def processor_arguments(config: CellConfig, batches: Sequence[Batch]) -> list[dict[str, Any]]:
    """The arguments of each processor, less the engine's. Raises WorkloadError."""
    given = {name: value for name, value in config.ray_data.items() if value is not None}
    first = {name: value for name, value in given.items() if name not in _OURS}
    wanted = [{**first, "concurrency": config.parallel.replicas}]
    whole("ray_data.ballast", "the number of bytes", given.get("ballast", 0), 0)
    if (second := given.get("second_processor")) is not None:
        if not isinstance(second, Mapping):
            raise WorkloadError(
                "ray_data.second_processor", "it must be a mapping of a processor's arguments"
            )
        if batches[0].task != "generate" or any(row.tokens for batch in batches for row in batch.rows):
            raise WorkloadError(
                "ray_data.second_processor", "it carries on text, so it needs prompts to generate"
            )
        wanted.append({**first, "concurrency": 1, **second})
    processors = [_processor(config, batches, each) for each in wanted]
    needed = sum(each["concurrency"][0] * _per_replica(config, each, "GPU") for each in processors)
    if needed > (gpus := _gpus(config)):
        problem = (
            f"Ray would wait for ever: the fewest replicas take {needed:g} GPUs, and the cell has {gpus}"
        )
        raise WorkloadError("resources.gpus", problem)
    return processors


def cpus_for(config: CellConfig, processors: Sequence[Mapping[str, Any]]) -> int:
    """Logical cores, so that no actor waits for one. They are Ray's bookkeeping, and reserve nothing."""
    total = 2.0  # For the tasks before and after a processor.
    for each in processors:
        total += each["concurrency"][1] * (_per_replica(config, each, "CPU") + 1)
        for stage in (each[name] for name in STAGES if each[name]):
            most = stage["concurrency"] if isinstance(stage["concurrency"], int) else stage["concurrency"][1]
            total += most * (stage.get("num_cpus") or 1)
    return math.ceil(total)


def store_for(config: CellConfig, processors: Sequence[Mapping[str, Any]]) -> int:
    rows: int = sum(_BATCHES_IN_STORE * each["batch_size"] * each["concurrency"][1] for each in processors)
    return SMALL_STORE + rows * int(config.ray_data.get("ballast") or 0)


def _processor(config: CellConfig, batches: Sequence[Batch], given: Mapping[str, Any]) -> dict[str, Any]:
    for name in given.keys() & _ELSEWHERE.keys():
        raise WorkloadError(f"ray_data.{name}", f"matrixrun sets it from {_ELSEWHERE[name]}")
    task, rows = batches[0].task, [row for batch in batches for row in batch.rows]
    if any("stream" in batch.sampling for batch in batches):
        raise WorkloadError("workload.sampling.stream", "only driver=vllm_serve streams")
    least, most = _range(given["concurrency"])
    # A plain number would let Ray make do with one replica.
    arguments = {"batch_size": _BATCH_SIZE, **given, "concurrency": (least, most), "task_type": _task(task)}
    whole("ray_data.batch_size", "it", arguments["batch_size"])
    # None leaves the choice to the cell. For the others, the workload allows one setting only.
    needs = {
        "prepare_multimodal_stage": any(map(_has_media, rows)) or (None if task == "chat" else False),
        "chat_template_stage": task == "chat",
        "tokenize_stage": False if any(row.tokens for row in rows) else None,
        "detokenize_stage": False if task in POOLING else None,
    }
    for name, needed in needs.items():
        default = name != "prepare_multimodal_stage" if needed is None else needed
        stage = _stage(name, given.get(name, default))
        if needed is not None and needed != (stage is not None):
            problem = f"this workload (task {task}) {'needs' if needed else 'has no input for'} that stage"
            raise WorkloadError(f"ray_data.{name}", problem)
        arguments[name] = False if stage is None else {"concurrency": most, **stage}
    if not _gpus(config):
        arguments["placement_group_config"] = _on_cores(config, given.get("placement_group_config") or {})
    return arguments


def _task(task: str) -> str:
    return task if task in POOLING else "generate"


def _range(replicas: Any) -> tuple[int, int]:
    key = "ray_data.second_processor"  # The config has checked parallel.replicas.
    if not isinstance(replicas, Mapping):
        return whole(key, "concurrency", replicas), replicas
    least = whole(key, "concurrency.min", replicas.get("min"))
    return least, whole(key, "concurrency.max", replicas.get("max"), least)


def _stage(name: str, setting: Any) -> dict[str, Any] | None:
    if isinstance(setting, Mapping):
        return dict(setting) if setting.get("enabled", True) else None
    if not isinstance(setting, bool):
        raise WorkloadError(f"ray_data.{name}", f"it must be true, false or a mapping, not {setting!r}")
    return {} if setting else None


def _has_media(row: Row) -> bool:
    contents = (message.get("content") for message in row.messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return bool(row.images) or any(isinstance(p, dict) and p.get("type", "text") != "text" for p in parts)


def _gpus(config: CellConfig) -> int:
    if config.device == "cpu" and not config.model.needs_gpu:
        return 0
    stated = config.resources.gpus
    return config.parallel.world_size * config.parallel.max_replicas if stated is None else int(stated)


def _bundles(config: CellConfig, placement: Any) -> list[Mapping[str, float]]:
    if isinstance(placement, Mapping):
        each = placement.get("bundle_per_worker") or {"CPU": 1, "GPU": 1}
        bundles = placement.get("bundles") or [each] * config.parallel.world_size
        if isinstance(bundles, list) and all(
            isinstance(bundle, Mapping) and all(isinstance(n, int | float) for n in bundle.values())
            for bundle in bundles
        ):
            return bundles
    raise WorkloadError("ray_data.placement_group_config", "it needs bundles, as in [{CPU: 1, GPU: 1}]")


def _per_replica(config: CellConfig, processor: Mapping[str, Any], resource: str) -> float:
    bundles = _bundles(config, processor.get("placement_group_config") or {})
    return sum(bundle.get(resource, 0) for bundle in bundles)


def _on_cores(config: CellConfig, placement: Any) -> dict[str, Any]:
    bundles = [{**each, "CPU": each.get("CPU") or 1, "GPU": 0} for each in _bundles(config, placement)]
    return {**{k: v for k, v in placement.items() if k != "bundle_per_worker"}, "bundles": bundles}
