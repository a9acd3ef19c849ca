"""Fills in the sizes of each cell's model that its config leaves unset."""

import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from matrixrun.cell.driver import loads_model
from matrixrun.cell.sizing import ranks
from matrixrun.cell.sizing.gpu_budget import draft_model
from matrixrun.cell.sizing.model_config import apply_overrides, read_sizes
from matrixrun.cell.sizing.shape import SIZES
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig, ModelConfig
from matrixrun.core.roles import roles_of
from matrixrun.matrix.expand import Matrix
from matrixrun.matrix.model_files import ModelFiles, ModelSource, read_models

# The entries of each packaged model's config.json that its sizes are computed from, by the model's id.
PACKAGED_CONFIGS = Path(__file__).with_name("packaged_configs.json")
# The engine arguments that change which model is loaded, or how large it is.
_ENGINE_KEYS = (
    *("config", "hf_overrides", "hf_config_path", "load_format", "revision", "download_dir"),
    "speculative_config",
)
_SIZE_KEYS = {name: f"model.{name}" for name in SIZES}
_ModelKey = tuple[Any, ...] | None


def with_model_sizes(matrix: Matrix, cwd: Path, *, for_run: bool) -> Matrix:
    """Return the matrix with the sizes filled in, and with the reason for each model that was not read.

    A model whose sizes are all configured is read only for a GPU budget or for a parallel layout that depends
    on its shape, and only a run asks the hub for it.
    """
    keys_by_cell = []
    configs: dict[_ModelKey, CellConfig] = {}
    for cell in matrix.cells:
        variants = _config_variants(cell)
        keys = list(map(_model_key, variants))
        keys_by_cell.append(keys)
        configs.update(zip(keys, variants, strict=True))
    configs.pop(None, None)
    if not configs:
        return matrix
    sources: set[ModelSource] = set()
    may_ask_hub: set[ModelSource] = set()
    for config in configs.values():
        sources.update(_sources(config))
        if for_run or not _states_all_sizes(config.model):
            may_ask_hub.update(_sources(config))
    files = read_models(sources, cwd, may_ask_hub)
    models = {key: _complete_model(config, files) for key, config in configs.items()}
    cells = [_with_sizes(cell, keys, models) for cell, keys in zip(matrix.cells, keys_by_cell, strict=True)]
    read_errors = {source.name: model.problem for source, model in files.items() if model.problem}
    return replace(matrix, cells=tuple(cells), read_errors=read_errors)


def _config_variants(cell: Cell) -> list[CellConfig]:
    """Return the cell's config, and then its config under each workaround, which may choose another model."""
    return [CellConfig(cell.config), *[CellConfig(cell.config_with([name])) for name in cell.patches]]


def _states_all_sizes(model: ModelConfig) -> bool:
    return all(map(model.raw.get, SIZES))


def _model_key(config: CellConfig) -> _ModelKey:
    """Return a key that is equal for models of the same sizes, or None if nothing needs to be read."""
    if not loads_model(config):
        return None
    model, engine = config.model, config.engine
    needs_shape = any(_needs_shape(role.config) for role in roles_of(config))
    if not model.id or (not needs_shape and _states_all_sizes(model)):
        return None
    return (*model.raw.values(), *[f"{name}={engine[name]}" for name in _ENGINE_KEYS if name in engine])


def _needs_shape(config: CellConfig) -> bool:
    return bool(config.resources.gpu_memory and config.device != "cpu") or ranks.depend_on_model(config)


def _sources(config: CellConfig) -> Iterator[ModelSource]:
    if not _inline_config(config):
        yield from (_weights_source(config), _config_source(config))
    if draft := _draft_source(config):
        yield draft


def _weights_source(config: CellConfig) -> ModelSource:
    revision = config.engine.get("revision") or config.model.revision
    download_dir = config.engine.get("download_dir")
    return ModelSource(str(config.model.id), revision and str(revision), download_dir and str(download_dir))


def _config_source(config: CellConfig) -> ModelSource:
    path = config.engine.get("hf_config_path")
    return replace(_weights_source(config), name=str(path)) if path else _weights_source(config)


def _draft_source(config: CellConfig) -> ModelSource | None:
    if not (name := draft_model(config)):
        return None
    revision = config.engine["speculative_config"].get("revision")
    return replace(_weights_source(config), name=name, revision=revision and str(revision))


def _inline_config(config: CellConfig) -> dict[str, Any]:
    """Return `engine.config`, which takes the place of a config.json, or {} if it is unset."""
    inline = config.engine.get("config")
    return inline if isinstance(inline, dict) else {}


@functools.cache
def _packaged_configs() -> dict[str, dict[str, Any]]:
    configs: dict[str, dict[str, Any]] = json.loads(PACKAGED_CONFIGS.read_bytes())
    return configs


def _complete_model(config: CellConfig, files: Mapping[ModelSource, ModelFiles]) -> dict[str, Any]:
    """Return the config's `model` section, with the sizes that the model's files add to it."""
    if inline := _inline_config(config):
        # transformers makes a model in float32 unless its config names a type.
        main = ModelFiles(inline if "torch_dtype" in inline else {"dtype": "float32", **inline})
    else:
        source = _config_source(config)
        main = replace(files[_weights_source(config)], config=files[source].config)
        if main.config is None and _states_all_sizes(config.model) and not source.revision:
            # A budget from the configured sizes alone would miss an encoder or a large vocabulary.
            main = replace(main, config=_packaged_configs().get(source.name))
    overrides, is_dummy = config.engine.get("hf_overrides"), config.engine.get("load_format") == "dummy"
    sizes = _compute_sizes(main, overrides if isinstance(overrides, dict) else {}, is_dummy)
    if "shape" in sizes and (draft_source := _draft_source(config)):
        draft = _compute_sizes(files[draft_source], {}, is_dummy)
        if draft["weights"]:
            sizes["shape"]["draft"] = draft
    configured = config.model.raw
    return {**configured, **{name: value for name, value in sizes.items() if configured.get(name) is None}}


def _compute_sizes(files: ModelFiles, overrides: Mapping[str, Any], is_dummy: bool) -> dict[str, Any]:
    if files.config is None:
        # The overrides alone are not enough: what they leave out is in the config that could not be read.
        return {**dict.fromkeys(SIZES), "weights": None if is_dummy else files.weights}
    sizes = read_sizes(apply_overrides(files.config, overrides), None if is_dummy else files.dtype)
    if files.weights and not is_dummy:
        # With an override such as fewer layers, the engine loads only a part of the files.
        full_weights = read_sizes(files.config, sizes["dtype"])["weights"]
        loaded_fraction = sizes["weights"] / full_weights if sizes["weights"] and full_weights else 1
        sizes["weights"] = round(files.weights * loaded_fraction)
    return sizes


def _with_sizes(cell: Cell, keys: list[_ModelKey], models: Mapping[_ModelKey, dict[str, Any]]) -> Cell:
    """Return the cell with the sizes in its config, and in the patch of a workaround that changes them."""
    if not any(keys):
        return cell
    configured = CellConfig(cell.config).model.raw
    model, patches = models.get(keys[0], configured), cell.patches
    for rule_name, key in zip(cell.patches, keys[1:], strict=True):
        if key != keys[0]:
            patched = models.get(key) or CellConfig(cell.config_with([rule_name])).model.raw
            changed = [name for name in (*SIZES, "shape") if patched.get(name) != model.get(name)]
            size_patch = {f"model.{name}": patched.get(name) for name in changed}
            patches = {**patches, rule_name: {**patches[rule_name], **size_patch}}
    if model == configured and patches is cell.patches:
        return cell
    inferred = [
        key for name, key in _SIZE_KEYS.items() if configured[name] is None and model[name] is not None
    ]
    return replace(cell, config={**cell.config, "model": model}, patches=patches, inferred=tuple(inferred))
