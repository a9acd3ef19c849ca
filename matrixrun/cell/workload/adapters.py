"""The LoRA adapters that rows name: a folder, a repository, or `random`, which is made for the model."""

import json
import random
import re
import struct
import tempfile
from pathlib import Path
from typing import Any

from matrixrun.cell import hub
from matrixrun.cell.sizing.model_config import text_config, text_section
from matrixrun.cell.workload.rows import load_batches
from matrixrun.core.config import CellConfig

_RANDOM = re.compile(r"random(?:-(\d+))?")
_RANK = 8
# An update about half the size of the projection's own output: it changes answers and leaves them text.
_STRENGTH = 1.0


def adapter_folders(config: CellConfig) -> dict[str, str]:
    """The folder of each adapter, by the name that rows give it, in the order in which they do."""
    folders = {}
    for name in _names(config):
        if match := _RANDOM.fullmatch(name):
            folders[name] = tempfile.mkdtemp(prefix=f"{name}-")
            write_random(Path(folders[name]), hub.model_config(config), seed=int(match[1] or 0))
        elif hub.is_repository(name):
            folders[name] = hub.locate(_download(config, name)) or name
        else:
            folders[name] = str(Path(name).expanduser().resolve())
    return folders


def list_downloads(config: CellConfig) -> list[hub.Download]:
    # Only then are the rows worth reading, which is slow for every cell of a large matrix.
    names = _names(config) if config.engine.get("enable_lora") else []
    return [
        _download(config, name) for name in names if hub.is_repository(name) and not _RANDOM.fullmatch(name)
    ]


def write_random(folder: Path, model: dict[str, Any], *, seed: int) -> None:
    """An adapter in PEFT's format on each layer's `v_proj`, as Llama, Mistral and Qwen name it."""
    text = text_config(model)
    try:
        hidden, heads, layers = (text[k] for k in ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    except KeyError as missing:
        raise ValueError(f"a random adapter needs a model like Llama, whose config has {missing}") from None
    width = (text.get("num_key_value_heads") or heads) * (text.get("head_dim") or hidden // heads)
    draw, module = random.Random(seed).random, _language_model(model)
    header, data = {}, bytearray()
    for layer in range(layers):
        for part, (rows, columns) in {"A": (_RANK, hidden), "B": (width, _RANK)}.items():
            start, bound = len(data), (3 * _STRENGTH / columns) ** 0.5
            data += struct.pack(
                f"<{rows * columns}f", *((2 * draw() - 1) * bound for _ in range(rows * columns))
            )
            name = f"base_model.model.{module}.layers.{layer}.self_attn.v_proj.lora_{part}.weight"
            header[name] = {"dtype": "F32", "shape": [rows, columns], "data_offsets": [start, len(data)]}
    index = json.dumps(header).encode()
    index += b" " * (-len(index) % 8)
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(index)) + index + data)
    settings = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def _language_model(model: dict[str, Any]) -> str:
    """The name of the module that holds the language model's layers, as vLLM has it."""
    if model.get("model_type") in ("idefics3", "smolvlm"):
        return "model.text_model"
    return "language_model.model" if text_section(model) is not model else "model"


def _names(config: CellConfig) -> list[str]:
    rows = (row for batch in load_batches(config.workload) for row in batch.rows)
    return list(dict.fromkeys(row.adapter for row in rows if row.adapter))


def _download(config: CellConfig, name: str) -> hub.Download:
    return hub.Download(name, None, ("*.safetensors", "*.bin"), config.engine.get("download_dir"))
