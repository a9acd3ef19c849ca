"""Downloads a model ahead of its cells, and finds it again without the network."""

import glob
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from matrixrun.cell.sizing.model_config import apply_overrides
from matrixrun.core.config import CellConfig

_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LIST_SECONDS = 20
_BULKY = re.compile(
    r"(^|/)(onnx|openvino|coreml|original|metal|runs)/"
    r"|\.(safetensors|bin|pth?|ckpt|h5|msgpack|ot|onnx(_data)?|gguf|tflite|mlmodel|nemo|png|jpe?g|gif|mp4|pdf)$"
)
# By `engine.load_format`, in the order of vLLM's own preference: the first that a repository has is taken.
_WEIGHTS = {
    "auto": ("consolidated*.safetensors", "*.safetensors", "*.bin", "*.pt"),
    "mistral": ("consolidated*.safetensors",),
    "pt": ("*.pt",),
    "npcache": ("*.bin",),
    "dummy": (),
}
_HF_WEIGHTS = ("*.safetensors", "*.bin", "*.pt")


@dataclass(frozen=True)
class Download:
    """`weights` are patterns of files, of which one format is taken. Empty: only config and tokenizer."""

    repository: str
    revision: str | None
    weights: tuple[str, ...]
    cache: str | None


def list_downloads(config: CellConfig) -> dict[str, Download]:
    """By the engine argument that names each. Folders and URLs are the engine's to read."""
    engine = config.engine
    revision = engine.get("revision") or config.model.revision
    wanted = (
        (
            "model",
            None if engine.get("config") else config.model.id,
            revision,
            _WEIGHTS.get(engine.get("load_format", "auto"), _HF_WEIGHTS),
        ),
        ("tokenizer", engine.get("tokenizer"), engine.get("tokenizer_revision"), ()),
    )
    return {
        argument: Download(name, revision, weights, engine.get("download_dir"))
        for argument, name, revision, weights in wanted
        if name and is_repository(name)
    }


def is_repository(name: object) -> bool:
    return isinstance(name, str) and bool(_REPOSITORY.fullmatch(name)) and not Path(name).exists()


def local_paths(config: CellConfig) -> dict[str, str]:
    """`model`, and `tokenizer` if it has its own: the cached folder, or else the name as it was given."""
    given = {"model": config.model.id, "tokenizer": config.engine.get("tokenizer")}
    found = {argument: locate(download) for argument, download in list_downloads(config).items()}
    return {argument: found.get(argument) or name for argument, name in given.items() if name}


def model_config(config: CellConfig) -> dict[str, Any]:
    """The model's config.json under `engine.hf_overrides`, as far as it is at hand."""
    engine = config.engine
    if not (stated := engine.get("config")):
        file = Path(local_paths(config)["model"], "config.json")
        stated = json.loads(file.read_bytes()) if file.is_file() else {}
    return apply_overrides(stated, engine.get("hf_overrides") or {})


def stored_weight_bytes(folder: Path) -> int | None:
    """The size of a model's weights. Its index gives the size of shards that are not all there."""
    names = [path.name for path in folder.iterdir() if path.exists()] if folder.is_dir() else []
    present = weight_files(names)
    for index in sorted(folder.glob("*.index.json")):
        match json.loads(index.read_bytes()):
            case {"weight_map": dict(tensors), "metadata": {"total_size": int(total)}}:
                shards = set(map(str, tensors.values()))
                if not present or (shards & set(present) and shards - set(present)):
                    return total
    return sum((folder / name).stat().st_size for name in present) or None


def weight_files(files: Sequence[str]) -> list[str]:
    """The files that vLLM loads by default, without further copies such as `model.fp16.safetensors`."""
    found = _weight_files(files, _WEIGHTS["auto"])
    for usual in (r"(pytorch_)?model-\d+-of-\d+\.\w+", r"(pytorch_)?model\.\w+"):
        if chosen := [name for name in found if re.fullmatch(usual, name)]:
            return chosen
    return found


def fetch(download: Download) -> None:
    from huggingface_hub import model_info, snapshot_download

    try:
        info = model_info(download.repository, revision=download.revision, timeout=_LIST_SECONDS)
    except Exception as error:
        if locate(download) is None:
            raise
        print(
            f"Using the cached {download.repository}: the hub gave {type(error).__name__}.", file=sys.stderr
        )
        return
    files = choose([each.rfilename for each in info.siblings or ()], download.weights)
    patterns = [glob.escape(file) for file in files]
    snapshot_download(
        download.repository, revision=download.revision, cache_dir=download.cache, allow_patterns=patterns
    )


def locate(download: Download) -> str | None:
    """The cached folder, if it has the weights that are wanted. An engine given it asks the hub nothing."""
    from huggingface_hub import try_to_load_from_cache

    for name in ("config.json", "params.json", "adapter_config.json", "tokenizer_config.json"):
        found = try_to_load_from_cache(download.repository, name, download.cache, download.revision)
        if isinstance(found, str):
            folder = Path(found).parent
            return str(folder) if not download.weights or _has_weights(folder, download.weights) else None
    return None


def choose(files: Sequence[str], weights: Sequence[str]) -> list[str]:
    """The small files, and the weights in one format."""
    chosen = [file for file in files if not _BULKY.search(file)]
    if top := _weight_files(files, weights):
        # Sentence Transformers keeps further layers in numbered folders.
        chosen += top + [file for file in files if re.fullmatch(rf"\d+_\w+/.*\{Path(top[0]).suffix}", file)]
    return chosen


def _weight_files(files: Sequence[str], weights: Sequence[str]) -> list[str]:
    for pattern in weights:
        found = [file for file in files if "/" not in file and fnmatch(file, pattern)]
        if found := [
            file for file in found if not file.startswith(("training_args", "optimizer", "scheduler"))
        ]:
            return [file for file in found if not file.startswith("consolidated")] or found
    return []


def _has_weights(folder: Path, weights: Sequence[str]) -> bool:
    present = set(_weight_files([path.name for path in folder.iterdir() if path.exists()], weights))
    for index in folder.glob("*.index.json"):
        shards = set(json.loads(index.read_bytes()).get("weight_map", {}).values())
        if shards & present:
            return shards <= present
    return bool(present)
