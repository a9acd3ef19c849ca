"""Chooses which of a repository's files to download, and tells whether a folder has all of its weights."""

import json
import re
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

MISTRAL_WEIGHTS = "consolidated*.safetensors"
_TORCH_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")
# Exports for other runtimes, the remains of training, and media.
_UNUSED = re.compile(
    r"(^|/)(onnx|openvino|coreml|original|metal|runs|checkpoint-\d+)/"
    r"|(^|/)(training_args|optimizer|scheduler|rng_state|openvino_)[^/]*\.(safetensors|bin|pth?)$"
    r"|\.(ckpt|h5|msgpack|ot|onnx(_data)?|gguf|tflite|mlmodel|nemo|png|jpe?g|gif|mp4|pdf)$"
)
_DENSE_LAYER = "*_Dense/"  # A further layer of a Sentence Transformers model.


def select_files(files: Sequence[str], weights: Sequence[str]) -> list[str]:
    """Select the small files, the main weights in one format, and one copy of all other weights.

    A model's class may read any other weights, such as a head or an adapter, and vLLM goes on without
    some that it does not find. So weights are left out only if they are a copy in another format.
    """
    files = [file for file in files if not _UNUSED.search(file)]
    small = [file for file in files if not file.endswith(_TORCH_WEIGHTS)]
    others = [file for file in files if file.endswith(_TORCH_WEIGHTS)]
    if not weights:
        # Even with random weights, vLLM leaves out a dense layer whose file is missing.
        others = [file for file in others if fnmatch(file, f"{_DENSE_LAYER}*")]
    chosen = match_weights(files, weights)
    for suffix in _TORCH_WEIGHTS:
        covered = set(map(_checkpoint, chosen))
        chosen += [file for file in others if file.endswith(suffix) and _checkpoint(file) not in covered]
    return small + chosen


def match_weights(files: Sequence[str], weights: Sequence[str]) -> list[str]:
    """Return the top-level files of the first pattern that matches any. Mistral's match only their own."""
    files = [file for file in files if "/" not in file and not _UNUSED.search(file)]
    for pattern in weights:
        matches = [
            file
            for file in files
            if fnmatch(file, pattern) and (pattern == MISTRAL_WEIGHTS or not fnmatch(file, MISTRAL_WEIGHTS))
        ]
        if matches:
            return matches
    return []


def has_weights(folder: Path, weights: Sequence[str]) -> bool:
    """Whether the folder has weights, every shard that their index lists, and those of its further parts."""
    for config in (*folder.glob(f"{_DENSE_LAYER}config.json"), *folder.glob("*/**/adapter_config.json")):
        is_used = not _UNUSED.search(str(config.relative_to(folder)))
        if is_used and not any(path.suffix in _TORCH_WEIGHTS for path in config.parent.iterdir()):
            return False
    present = set(match_weights([path.name for path in folder.iterdir() if path.exists()], weights))
    for index in folder.glob("*.index.json"):
        shards = set(json.loads(index.read_bytes()).get("weight_map", {}).values())
        if shards & present:
            return shards <= present
    return bool(present)


def _checkpoint(file: str) -> PurePosixPath:
    """Return a name that all formats and shards of the same weights have in common."""
    path = PurePosixPath(file)
    name = re.sub(r"[-_]\d+-of-\d+", "", path.stem)
    return path.parent / re.sub(r"^(model|pytorch_model|consolidated)(\..*)?$", "model", name)
