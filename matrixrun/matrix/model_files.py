"""Finds a model's config and the size of its weights: in its folder, in a cache, or on the hub."""

import contextlib
import json
import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tenacity

from matrixrun.cell import hub
from matrixrun.cell.sizing.shape import positive_int
from matrixrun.core.cell import digest, lookup
from matrixrun.core.files import atomic_write
from matrixrun.node.folders import cache_folder

logger = logging.getLogger(__name__)

# All models are requested at once, so this many seconds is the longest wait for all of them together.
_HUB_TIMEOUT = 8.0
_HUB_ATTEMPTS = 3
_CACHE_TTL = 24 * 3600
_CONFIG_FILES = ("config.json", "params.json")
_INDEX_FILE = "model.safetensors.index.json"
_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.


@dataclass(frozen=True)
class ModelSource:
    """Where a model's files are."""

    name: str  # A hub id or a folder.
    revision: str | None = None
    download_dir: str | None = None


@dataclass(frozen=True)
class ModelFiles:
    """What was read from a model's files."""

    config: dict[str, Any] | None = None
    weights: int | None = None  # The size of the weight files, in bytes.
    dtype: str | None = None  # The type of most values in the weight files.
    problem: str = ""  # Why there is no config.


def read_models(
    sources: Iterable[ModelSource], cwd: Path, may_ask_hub: Container[ModelSource]
) -> dict[ModelSource, ModelFiles]:
    """Read each model once. No weights are downloaded, and nothing is written to the hub's own cache."""
    models, threads = {}, []
    for source in sources:
        folder = cwd / os.path.expanduser(source.name)  # noqa: PTH111  (Path raises for an unknown user)
        if os.path.exists(folder) or not hub.is_repository(source.name):  # noqa: PTH110
            models[source] = _read_folder(folder)
            continue
        models[source], is_current = _read_caches(source)
        if source not in may_ask_hub:
            if not is_current and not models[source].config:
                models[source] = ModelFiles(problem="it is not cached, and only a run asks the hub for it")
        elif not is_current:
            # The hub's client does not limit name lookups and retries, but a thread can be abandoned.
            threads.append(threading.Thread(target=_ask_hub, args=(source, models), daemon=True))
    deadline = time.monotonic() + _HUB_TIMEOUT
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return dict(models)


def _read_folder(folder: Path) -> ModelFiles:
    try:
        weights = hub.stored_weight_bytes(folder)
        for name in _CONFIG_FILES:
            if (folder / name).is_file():
                config = _parse_json_object(name, (folder / name).read_bytes())
                return ModelFiles(config, weights, _stored_dtype(folder))
    except (OSError, ValueError) as error:
        return ModelFiles(problem=f"its files cannot be read: {error}")
    problem = "it has no config.json or params.json" if folder.exists() else "there is no such folder here"
    return ModelFiles(weights=weights, problem=problem)


def _parse_json_object(name: str, content: bytes) -> dict[str, Any]:
    try:
        config = json.loads(content)
    except ValueError as error:
        raise ValueError(f"{name} is not JSON ({error})") from None
    if not isinstance(config, dict):
        raise ValueError(f"{name} is not a JSON object")
    return config


def _stored_dtype(folder: Path) -> str | None:
    """Return the type in the first safetensors file's header. The config may name another type, or none."""
    value_counts: Counter[str] = Counter()
    # A file that is missing, damaged or only a Git LFS pointer leaves the type to the config.
    with contextlib.suppress(OSError, ValueError):
        with min(folder.glob("*.safetensors")).open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES))
        for tensor in _parse_json_object("the header", header).values():
            match tensor:
                case {"dtype": str(dtype), "shape": list(shape)}:
                    value_counts[dtype] += math.prod(shape)
    return _most_common_dtype(value_counts)


def _most_common_dtype(value_counts: Mapping[str, int]) -> str | None:
    return _DTYPES.get(max(value_counts, key=value_counts.__getitem__, default=""))


def _read_caches(source: ModelSource) -> tuple[ModelFiles, bool]:
    """Return the best copy on this machine, and whether it makes a request to the hub unnecessary."""
    best = ModelFiles(problem=f"the hub did not answer within {_HUB_TIMEOUT:g} s")
    with contextlib.suppress(OSError, ValueError, TypeError):
        file = _cache_file(source)
        best = ModelFiles(**json.loads(file.read_bytes()))
        if time.time() - file.stat().st_mtime < _CACHE_TTL:
            return best, True
    from huggingface_hub import constants

    # The hub's client is slow to import, so it is asked only about a model that its cache has a folder for.
    repository = Path(
        source.download_dir or constants.HF_HUB_CACHE, "models--" + source.name.replace("/", "--")
    )
    download = hub.Download(source.name, source.revision, (), source.download_dir)
    with contextlib.suppress(OSError, ValueError):
        if repository.exists() and (folder := hub.locate(download)):
            cached = _read_folder(Path(folder))
            if cached.config and (cached.weights or not best.config):
                best = cached
            if cached.config and cached.weights:
                return best, True
    if constants.HF_HUB_OFFLINE and not best.config:
        best = ModelFiles(problem="it is not cached, and HF_HUB_OFFLINE is set")
    return best, constants.HF_HUB_OFFLINE


def _ask_hub(source: ModelSource, models: dict[ModelSource, ModelFiles]) -> None:
    """Put the hub's answer into `models`, and cache it. On an error, keep any config that is there."""
    logger.info("asking the hub for the config of %s", source.name)
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(_HUB_ATTEMPTS) | tenacity.stop_after_delay(_HUB_TIMEOUT),
        wait=tenacity.wait_exponential(multiplier=0.25),
        before_sleep=lambda _: logger.info("asking the hub again for the config of %s", source.name),
        reraise=True,
    )
    try:
        models[source] = files = retrying(_read_hub, source)
    except Exception as error:
        logger.info("the hub gave %s for %s", type(error).__name__, source.name)
        if not models[source].config:
            models[source] = ModelFiles(problem=f"it is not cached, and the hub gave {type(error).__name__}")
        return
    # The cached copy only saves the next plan a request, so a failure to write it is ignored.
    with contextlib.suppress(OSError):
        if files.config:
            _cache_file(source).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(_cache_file(source)) as file:
                file.write(json.dumps(asdict(files)).encode())


def _is_transient(error: BaseException | None) -> bool:
    """Whether a request may succeed if it is repeated. With no network, a plan should not wait for that."""
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return status in (408, 429, 500, 502, 503, 504)
    # The hub's releases use different HTTP clients, whose errors share only their names and causes.
    while error and not isinstance(error, ConnectionResetError | TimeoutError):
        if type(error).__name__ in ("RemoteProtocolError", "ChunkedEncodingError"):
            return True
        error = error.__cause__ or error.__context__
    return error is not None


def _read_hub(source: ModelSource) -> ModelFiles:
    from huggingface_hub import HfApi

    info = HfApi(os.environ.get("HF_ENDPOINT")).model_info(
        source.name, revision=source.revision, files_metadata=True, timeout=_HUB_TIMEOUT
    )
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    weights = sum(sizes[name] for name in hub.weight_files(list(sizes))) or None
    # A mirror may list the files without their sizes.
    if not weights and _INDEX_FILE in sizes:
        weights = positive_int(lookup(_fetch_json(source, _INDEX_FILE), "metadata.total_size"))
    if not (name := next((name for name in _CONFIG_FILES if name in sizes), None)):
        return ModelFiles(weights=weights, problem="it has no config.json or params.json")
    dtype = _most_common_dtype(info.safetensors.parameters) if info.safetensors else None
    return ModelFiles(_fetch_json(source, name), weights, dtype)


def _fetch_json(source: ModelSource, name: str) -> dict[str, Any]:
    """Fetch a file without the hub's cache, where it would hide a model that is cached at an older commit."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url = hf_hub_url(source.name, name, revision=source.revision, endpoint=os.environ.get("HF_ENDPOINT"))
    response = get_session().get(url, headers=build_hf_headers(), timeout=_HUB_TIMEOUT)
    hf_raise_for_status(response)
    return _parse_json_object(name, response.content)


def _cache_file(source: ModelSource) -> Path:
    key = digest([os.environ.get("HF_ENDPOINT"), source.name, source.revision])
    return cache_folder(os.environ) / "models" / f"{key}.json"
