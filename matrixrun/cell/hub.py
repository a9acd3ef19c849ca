"""Downloads a model from the Hugging Face Hub before its cells run, and finds it in the cache."""

import glob
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from matrixrun.cell.driver import driver_traits
from matrixrun.cell.sizing.model_config import apply_overrides
from matrixrun.cell.weight_selection import MISTRAL_WEIGHTS, has_weights, match_weights, select_files
from matrixrun.core.config import CellConfig

_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LIST_TIMEOUT = 20
# For each `engine.load_format`, in vLLM's order of preference. The first pattern that matches is used.
_WEIGHT_PATTERNS = {
    "auto": (MISTRAL_WEIGHTS, "*.safetensors", "*.bin", "*.pt"),
    "mistral": (MISTRAL_WEIGHTS,),
    "pt": ("*.pt",),
    "npcache": ("*.bin",),
    "dummy": (),
}
_DEFAULT_WEIGHT_PATTERNS = ("*.safetensors", MISTRAL_WEIGHTS, "*.bin", "*.pt")


@dataclass(frozen=True)
class Download:
    """The files to download from one repository."""

    repository: str
    revision: str | None
    weights: tuple[str, ...]  # Globs, of which the first that matches is used. Empty for no weights.
    cache: str | None  # The cache folder, or None for the hub's default.


def list_downloads(config: CellConfig) -> dict[str, Download]:
    """Return the cell's downloads by engine argument. Folders and URLs are left for the engine to read."""
    engine = config.engine
    revision = engine.get("revision") or config.model.revision
    cache, downloads = engine.get("download_dir"), {}
    if (model := config.model.id) and not engine.get("config") and is_repository(model):
        weights = _WEIGHT_PATTERNS.get(engine.get("load_format", "auto"), _DEFAULT_WEIGHT_PATTERNS)
        if weights:
            weights = driver_traits(config.driver).weight_patterns or weights
        downloads["model"] = Download(model, revision, weights, cache)
    if (tokenizer := engine.get("tokenizer")) and is_repository(tokenizer):
        downloads["tokenizer"] = Download(tokenizer, engine.get("tokenizer_revision"), (), cache)
    return downloads


def is_repository(name: object) -> bool:
    """Whether the name is a repository id, and not a local path or a URL."""
    return isinstance(name, str) and bool(_REPOSITORY.fullmatch(name)) and not Path(name).exists()


def local_paths(config: CellConfig) -> dict[str, str]:
    """Return the engine arguments `model` and `tokenizer`, if set, as cached folders where possible."""
    names = {"model": config.model.id, "tokenizer": config.engine.get("tokenizer")}
    cached = {argument: locate(download) for argument, download in list_downloads(config).items()}
    return {argument: cached.get(argument) or name for argument, name in names.items() if name}


def vllm_paths(config: CellConfig) -> dict[str, str]:
    """Return `local_paths`, but with the repository's id for a Mistral model that has no weights here.

    vLLM chooses Mistral's config and tokenizer by the names of the weights, which only the hub can list.
    """
    paths = local_paths(config)
    for argument, download in list_downloads(config).items():
        if not download.weights and Path(paths[argument], "params.json").exists():
            paths[argument] = download.repository
    return paths


def model_config(config: CellConfig) -> dict[str, Any]:
    """Return the model's config.json, if it is on this machine, with `engine.hf_overrides` applied."""
    engine = config.engine
    if not (hf_config := engine.get("config")):
        file = Path(local_paths(config)["model"], "config.json")
        hf_config = json.loads(file.read_bytes()) if file.is_file() else {}
    return apply_overrides(hf_config, engine.get("hf_overrides") or {})


def stored_weight_bytes(folder: Path) -> int | None:
    """Return the size of the weights in a folder. If shards are missing, the size comes from the index."""
    names = [path.name for path in folder.iterdir() if path.exists()] if folder.is_dir() else []
    present = weight_files(names)
    for index in sorted(folder.glob("*.index.json")):
        match json.loads(index.read_bytes()):
            case {"weight_map": dict(tensors), "metadata": {"total_size": int(total)}}:
                shards = set(map(str, tensors.values()))
                is_partial = shards & set(present) and shards - set(present)
                if not present or is_partial:
                    return total
    return sum((folder / name).stat().st_size for name in present) or None


def weight_files(files: Sequence[str]) -> list[str]:
    """Return the files that vLLM loads by default, without variants such as `model.fp16.safetensors`."""
    matches = match_weights(files, _WEIGHT_PATTERNS["auto"])
    for pattern in (r"(pytorch_)?model-\d+-of-\d+\.\w+", r"(pytorch_)?model\.\w+"):
        if chosen := [name for name in matches if re.fullmatch(pattern, name)]:
            return chosen
    return matches


def fetch(download: Download) -> None:
    """Download the files. If the hub cannot be reached or denies access, a cached copy is accepted."""
    from huggingface_hub import model_info, snapshot_download

    info = None
    try:
        info = model_info(download.repository, revision=download.revision, timeout=_LIST_TIMEOUT)
        files = select_files([sibling.rfilename for sibling in info.siblings or ()], download.weights)
        patterns = [glob.escape(file) for file in files]
        # Given a branch, the client points the cache at the new commit before it has any file of it, and a
        # failure would then lose the cached copy. So the commit comes first, and the branch is moved after.
        for revision in dict.fromkeys([info.sha, download.revision]):
            snapshot_download(
                download.repository, revision=revision, cache_dir=download.cache, allow_patterns=patterns
            )
    except Exception as error:
        # Anyone can list a gated repository, which refuses only its files.
        if (info is not None and not _is_refusal(error)) or locate(download) is None:
            raise
        print(
            f"Using the cached {download.repository}: the hub raised {type(error).__name__}.", file=sys.stderr
        )


def locate(download: Download) -> str | None:
    """Return the cached folder if it has the weights, so that an engine can load it without the hub."""
    from huggingface_hub import try_to_load_from_cache

    for name in ("config.json", "params.json", "adapter_config.json", "tokenizer_config.json"):
        path = try_to_load_from_cache(download.repository, name, download.cache, download.revision)
        if isinstance(path, str):
            folder = Path(path).parent
            return str(folder) if not download.weights or has_weights(folder, download.weights) else None
    return None


def _is_refusal(error: BaseException | None) -> bool:
    """Whether the hub denied access. Its client wraps some of these errors in another."""
    if error is None:
        return False
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) or _is_refusal(error.__cause__)
