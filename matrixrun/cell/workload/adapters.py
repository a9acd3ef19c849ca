"""Provides the LoRA adapters that rows name: a folder, a repository, or `random`, which is generated."""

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

_RANDOM_NAME = re.compile(r"random(?:-(\d+))?")
_RANK = 8
# This makes the update about half as large as the projection's output, so answers change but remain text.
_STRENGTH = 1.0


def adapter_folders(config: CellConfig) -> dict[str, str]:
    """Return each adapter's folder by its name, in order of first use. Random adapters are written here."""
    folders = {}
    for name in adapter_names(config):
        if match := _RANDOM_NAME.fullmatch(name):
            folders[name] = tempfile.mkdtemp(prefix=f"{name}-")
            write_random_adapter(Path(folders[name]), hub.model_config(config), seed=int(match[1] or 0))
        elif hub.is_repository(name):
            folders[name] = hub.locate(_download(config, name)) or name
        else:
            folders[name] = str(Path(name).expanduser().resolve())
    return folders


def list_downloads(config: CellConfig) -> list[hub.Download]:
    """Return the adapters that must be downloaded from the hub."""
    # Reading the rows of every cell of a large matrix is slow, so it is done only when LoRA is enabled.
    names = adapter_names(config) if config.engine.get("enable_lora") else []
    return [
        _download(config, name)
        for name in names
        if hub.is_repository(name) and not _RANDOM_NAME.fullmatch(name)
    ]


def write_random_adapter(folder: Path, model: dict[str, Any], *, seed: int) -> None:
    """Write a random adapter in PEFT's format for `v_proj`, as Llama, Mistral and Qwen name it."""
    text = text_config(model)
    try:
        hidden, heads, layers = (
            text[name] for name in ("hidden_size", "num_attention_heads", "num_hidden_layers")
        )
    except KeyError as missing:
        raise ValueError(f"a random adapter needs a model like Llama, whose config has {missing}") from None
    output_size = (text.get("num_key_value_heads") or heads) * (text.get("head_dim") or hidden // heads)
    draw, module = random.Random(seed).random, _language_model_module(model)
    header, data = {}, bytearray()
    for layer in range(layers):
        for part, (rows, columns) in {"A": (_RANK, hidden), "B": (output_size, _RANK)}.items():
            start, bound = len(data), (3 * _STRENGTH / columns) ** 0.5
            data += struct.pack(
                f"<{rows * columns}f", *((2 * draw() - 1) * bound for _ in range(rows * columns))
            )
            name = f"base_model.model.{module}.layers.{layer}.self_attn.v_proj.lora_{part}.weight"
            header[name] = {"dtype": "F32", "shape": [rows, columns], "data_offsets": [start, len(data)]}
    # A safetensors file is the header's length, the header padded to 8 bytes, and the data.
    encoded_header = json.dumps(header).encode()
    encoded_header += b" " * (-len(encoded_header) % 8)
    (folder / "adapter_model.safetensors").write_bytes(
        struct.pack("<Q", len(encoded_header)) + encoded_header + data
    )
    settings = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def _language_model_module(model: dict[str, Any]) -> str:
    """Return vLLM's name for the module that holds the language model's layers."""
    if model.get("model_type") in ("idefics3", "smolvlm"):
        return "model.text_model"
    return "language_model.model" if text_section(model) is not model else "model"


def adapter_names(config: CellConfig) -> list[str]:
    rows = (row for batch in load_batches(config.workload) for row in batch.rows)
    return list(dict.fromkeys(row.adapter for row in rows if row.adapter))


def _download(config: CellConfig, name: str) -> hub.Download:
    return hub.Download(name, None, ("*.safetensors", "*.bin"), config.engine.get("download_dir"))
