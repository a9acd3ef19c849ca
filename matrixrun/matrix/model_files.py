"""Finds a model's config and the size of its weights: in its folder, in a cache, or on the hub."""

import contextlib
import json
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from matrixrun.cell import hub
from matrixrun.cell.sizing.shape import positive_int
from matrixrun.core.cell import digest, lookup
from matrixrun.core.files import atomic_write
from matrixrun.node.folders import cache_folder

# All models are asked for at once, so a hub that does not answer costs this much in all.
_HUB_SECONDS = 8.0
_FRESH_SECONDS = 24 * 3600
_CONFIGS = ("config.json", "params.json")
_INDEX = "model.safetensors.index.json"
_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.


@dataclass(frozen=True)
class Source:
    """A hub id or a folder. `cache` is the engine's `download_dir`."""

    name: str
    revision: str | None = None
    cache: str | None = None


@dataclass(frozen=True)
class ModelFiles:
    """`weights` and `dtype` describe the weight files. Without a `config`, `problem` gives the reason."""

    config: dict[str, Any] | None = None
    weights: int | None = None
    dtype: str | None = None
    problem: str = ""


def read_models(
    sources: Iterable[Source], cwd: Path, may_ask_hub: Container[Source]
) -> dict[Source, ModelFiles]:
    """Reads each model once. No weights are downloaded, and nothing is written to the hub's own cache."""
    found, threads = {}, []
    for source in sources:
        folder = cwd / os.path.expanduser(source.name)  # noqa: PTH111  (Path raises for an unknown user)
        if os.path.exists(folder) or not hub.is_repository(source.name):  # noqa: PTH110
            found[source] = _from_folder(folder)
            continue
        found[source], is_final = _from_caches(source)
        if source not in may_ask_hub:
            if not is_final and not found[source].config:
                found[source] = ModelFiles(problem="it is not cached, and only a run asks the hub for it")
        elif not is_final:
            # The hub's client does not limit name lookups and retries, but a thread can be abandoned.
            threads.append(threading.Thread(target=_ask_hub, args=(source, found), daemon=True))
    deadline = time.monotonic() + _HUB_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return dict(found)


def _from_folder(folder: Path) -> ModelFiles:
    try:
        weights = hub.stored_weight_bytes(folder)
        for name in _CONFIGS:
            if (folder / name).is_file():
                return ModelFiles(_parse(name, (folder / name).read_bytes()), weights, _stored_dtype(folder))
    except (OSError, ValueError) as error:
        return ModelFiles(problem=f"its files cannot be read: {error}")
    problem = "it has no config.json or params.json" if folder.exists() else "there is no such folder here"
    return ModelFiles(weights=weights, problem=problem)


def _parse(name: str, content: bytes) -> dict[str, Any]:
    try:
        config = json.loads(content)
    except ValueError as error:
        raise ValueError(f"{name} is not JSON ({error})") from None
    if not isinstance(config, dict):
        raise ValueError(f"{name} is not a JSON object")
    return config


def _stored_dtype(folder: Path) -> str | None:
    """Reads the header of the first safetensors file. A config may name another type, or none."""
    values: Counter[str] = Counter()
    # A file that is damaged or only a Git LFS pointer leaves the type to the config.
    with contextlib.suppress(StopIteration, OSError, ValueError):
        with next(iter(sorted(folder.glob("*.safetensors")))).open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES))
        for tensor in _parse("the header", header).values():
            match tensor:
                case {"dtype": str(dtype), "shape": list(shape)}:
                    values[dtype] += math.prod(shape)
    return _commonest_dtype(values)


def _commonest_dtype(values: Mapping[str, int]) -> str | None:
    return _DTYPES.get(max(values, key=values.__getitem__, default=""))


def _from_caches(source: Source) -> tuple[ModelFiles, bool]:
    """Returns the best that this machine has, and whether the hub need not be asked."""
    best = ModelFiles(problem=f"the hub did not answer within {_HUB_SECONDS:g} s")
    with contextlib.suppress(OSError, ValueError, TypeError):
        file = _saved_file(source)
        best = ModelFiles(**json.loads(file.read_bytes()))
        if time.time() - file.stat().st_mtime < _FRESH_SECONDS:
            return best, True
    from huggingface_hub import constants

    # The hub's client is slow to import, so it is asked only about a model that its cache has a folder for.
    repository = Path(source.cache or constants.HF_HUB_CACHE, "models--" + source.name.replace("/", "--"))
    download = hub.Download(source.name, source.revision, (), source.cache)
    with contextlib.suppress(OSError, ValueError):
        if repository.exists() and (folder := hub.locate(download)):
            cached = _from_folder(Path(folder))
            if cached.config and (cached.weights or not best.config):
                best = cached
            if cached.config and cached.weights:
                return best, True
    if constants.HF_HUB_OFFLINE and not best.config:
        best = ModelFiles(problem="it is not cached, and HF_HUB_OFFLINE is set")
    return best, constants.HF_HUB_OFFLINE


def _ask_hub(source: Source, found: dict[Source, ModelFiles]) -> None:
    try:
        found[source] = files = _from_hub(source)
    except Exception as error:
        if not found[source].config:
            found[source] = ModelFiles(problem=f"it is not cached, and the hub gave {type(error).__name__}")
        return
    # The saved copy only spares the next plan a request, so a cache that cannot be written is no fault.
    with contextlib.suppress(OSError):
        if files.config:
            _saved_file(source).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(_saved_file(source)) as file:
                file.write(json.dumps(asdict(files)).encode())


def _from_hub(source: Source) -> ModelFiles:
    from huggingface_hub import HfApi

    info = HfApi(os.environ.get("HF_ENDPOINT")).model_info(
        source.name, revision=source.revision, files_metadata=True, timeout=_HUB_SECONDS
    )
    sizes = {each.rfilename: each.size or 0 for each in info.siblings or ()}
    weights = sum(sizes[name] for name in hub.weight_files(list(sizes))) or None
    # A mirror may list the files without their sizes.
    if not weights and _INDEX in sizes:
        weights = positive_int(lookup(_get(source, _INDEX), "metadata.total_size"))
    if not (name := next((name for name in _CONFIGS if name in sizes), None)):
        return ModelFiles(weights=weights, problem="it has no config.json or params.json")
    dtype = _commonest_dtype(info.safetensors.parameters) if info.safetensors else None
    return ModelFiles(_get(source, name), weights, dtype)


def _get(source: Source, name: str) -> dict[str, Any]:
    """Reads a file past the hub's cache, where a download would hide a model cached at an older commit."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url = hf_hub_url(source.name, name, revision=source.revision, endpoint=os.environ.get("HF_ENDPOINT"))
    response = get_session().get(url, headers=build_hf_headers(), timeout=_HUB_SECONDS)
    hf_raise_for_status(response)
    return _parse(name, response.content)


def _saved_file(source: Source) -> Path:
    key = digest([os.environ.get("HF_ENDPOINT"), source.name, source.revision])
    return cache_folder(os.environ) / "models" / f"{key}.json"
