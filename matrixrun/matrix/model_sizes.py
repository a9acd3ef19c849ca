"""Fills in the sizes of each cell's model that its config leaves unset."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from matrixrun.cell.driver import driver_traits
from matrixrun.cell.sizing.gpu_budget import draft_model
from matrixrun.cell.sizing.model_config import apply_overrides, read_sizes
from matrixrun.cell.sizing.shape import SIZES
from matrixrun.core.cell import Cell, Config
from matrixrun.core.config import CellConfig
from matrixrun.matrix.expand import Matrix
from matrixrun.matrix.model_files import ModelFiles, Source, read_models

_ENGINE_KEYS = (
    *("config", "hf_overrides", "hf_config_path", "load_format", "revision", "download_dir"),
    "speculative_config",
)
_DOTTED = [(name, f"model.{name}") for name in SIZES]
_Key = tuple[Any, ...] | None


def with_model_sizes(matrix: Matrix, cwd: Path, *, for_run: bool) -> Matrix:
    """Returns the matrix with the sizes filled in, and with the reason for each model that gave none."""
    keys = []
    examples: dict[_Key, Config] = {}
    for cell in matrix.cells:
        forms = _forms(cell)
        keys.append(own := list(map(_key, forms)))
        examples.update(zip(own, forms, strict=True))
    examples.pop(None, None)
    if not examples:
        return matrix
    sources: set[Source] = set()
    may_ask_hub: set[Source] = set()
    for config in examples.values():
        sources.update(_sources(config))
        if for_run or not all(map(config["model"].get, SIZES)):
            may_ask_hub.update(_sources(config))
    files = read_models(sources, cwd, may_ask_hub)
    models = {key: _model(config, files) for key, config in examples.items()}
    cells = [_filled(cell, own, models) for cell, own in zip(matrix.cells, keys, strict=True)]
    unread = {source.name: each.problem for source, each in files.items() if each.problem}
    return replace(matrix, cells=tuple(cells), unread=unread)


def _forms(cell: Cell) -> list[Config]:
    """The cell's config, and then its config under each workaround, which may choose another model."""
    return [cell.config, *[cell.config_with([name]) for name in cell.patches]]


def _key(config: Config) -> _Key:
    """Equal for configs whose models have the same sizes, and None if nothing needs to be read."""
    if not driver_traits(config["driver"]).needs_model:
        return None
    model, engine = config["model"], config["engine"]
    has_budget = config["resources"]["gpu_memory"] and config["device"] != "cpu"
    if not model["id"] or (not has_budget and all(map(model.get, SIZES))):
        return None
    return (*model.values(), *[f"{name}={engine[name]}" for name in _ENGINE_KEYS if name in engine])


def _source(config: Config) -> Source:
    model, engine = config["model"], config["engine"]
    revision, cache = engine.get("revision") or model["revision"], engine.get("download_dir")
    return Source(model["id"], revision and str(revision), cache and str(cache))


def _config_source(config: Config) -> Source:
    path = config["engine"].get("hf_config_path")
    return replace(_source(config), name=str(path)) if path else _source(config)


def _draft_source(config: Config) -> Source | None:
    if not (name := draft_model(CellConfig(config))):
        return None
    revision = config["engine"]["speculative_config"].get("revision")
    return replace(_source(config), name=name, revision=revision and str(revision))


def _stated_config(config: Config) -> dict[str, Any]:
    stated = config["engine"].get("config")
    return stated if isinstance(stated, dict) else {}


def _sources(config: Config) -> Iterator[Source]:
    if not _stated_config(config):
        yield from (_source(config), _config_source(config))
    if draft := _draft_source(config):
        yield draft


def _model(config: Config, files: Mapping[Source, ModelFiles]) -> dict[str, Any]:
    """Returns the config's `model` with what the files add to it."""
    model, engine = config["model"], config["engine"]
    if stated := _stated_config(config):
        # transformers makes a model in float32 unless its config names a type.
        own = ModelFiles(stated if "torch_dtype" in stated else {"dtype": "float32", **stated})
    else:
        own = replace(files[_source(config)], config=files[_config_source(config)].config)
    overrides, is_dummy = engine.get("hf_overrides"), engine.get("load_format") == "dummy"
    read = _sizes(own, overrides if isinstance(overrides, dict) else {}, is_dummy)
    if "shape" in read and (source := _draft_source(config)):
        draft = _sizes(files[source], {}, is_dummy)
        if draft["weights"]:
            read["shape"]["draft"] = draft
    return {**model, **{name: value for name, value in read.items() if model.get(name) is None}}


def _sizes(files: ModelFiles, overrides: Mapping[str, Any], is_dummy: bool) -> dict[str, Any]:
    if files.config is None:
        # Overrides alone say too little: what they leave out is in the config that could not be read.
        return {**dict.fromkeys(SIZES), "weights": None if is_dummy else files.weights}
    sizes = read_sizes(apply_overrides(files.config, overrides), None if is_dummy else files.dtype)
    if files.weights and not is_dummy:
        # An override such as fewer layers loads only that part of the files.
        whole = read_sizes(files.config, sizes["dtype"])["weights"]
        sizes["weights"] = round(
            files.weights * (sizes["weights"] / whole if sizes["weights"] and whole else 1)
        )
    return sizes


def _filled(cell: Cell, keys: list[_Key], models: Mapping[_Key, dict[str, Any]]) -> Cell:
    if not any(keys):
        return cell
    stated = cell.config["model"]
    model, patches = models.get(keys[0], stated), cell.patches
    for name, key in zip(cell.patches, keys[1:], strict=True):
        if key != keys[0]:
            other = models.get(key) or cell.config_with([name])["model"]
            changed = [size for size in (*SIZES, "shape") if other.get(size) != model.get(size)]
            patches = {**patches, name: {**patches[name], **{f"model.{n}": other.get(n) for n in changed}}}
    if model == stated and patches is cell.patches:
        return cell
    inferred = tuple([key for name, key in _DOTTED if stated[name] is None and model[name] is not None])
    return replace(cell, config={**cell.config, "model": model}, patches=patches, inferred=inferred)
