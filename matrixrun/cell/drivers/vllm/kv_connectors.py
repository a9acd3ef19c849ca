"""Configures the connector that moves the KV cache from the role `prefill` to the role `decode`."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from matrixrun.cell import parts
from matrixrun.cell.drivers.vllm import nodes
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.core.cell import digest
from matrixrun.core.config import CellConfig

PREFILL, DECODE = "prefill", "decode"
KEY = "engine.kv_transfer_config"

_KV_ROLES = {PREFILL: "kv_producer", DECODE: "kv_consumer"}
_DEFAULT_CONNECTOR = "NixlConnector"
_FILE_CONNECTOR = "ExampleConnector"
_NIXL_HOST, _NIXL_PORT = "VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"
_EXTRA, _FOLDER = "kv_connector_extra_config", "shared_storage_path"


def validate(config: CellConfig) -> None:
    for key, value in ((KEY, _stated(config)), (f"{KEY}.{_EXTRA}", _stated_extra(config))):
        if not isinstance(value, Mapping):
            raise WorkloadError(key, f"it must be a mapping, not {value!r}")


def why_refused(config: CellConfig) -> str | None:
    if name(config) == _FILE_CONNECTOR and config.parallel.tp > 1:
        return f"{_FILE_CONNECTOR} stores each layer in one file, which the ranks of tp would overwrite"
    return None


def name(config: CellConfig) -> str:
    stated = _stated(config)
    return str((isinstance(stated, Mapping) and stated.get("kv_connector")) or _DEFAULT_CONNECTOR)


def requires(config: CellConfig) -> tuple[str, ...]:
    if not name(config).startswith("Nixl"):
        return ()
    return ("nixl_rocm" if config.device == "rocm" else "nixl",)


def prepare(config: CellConfig) -> dict[str, Any]:
    """Set up what this part's connector needs, and return its `kv_transfer_config`."""
    part = parts.this_part()
    for variable, value in ((_NIXL_HOST, part.host), (_NIXL_PORT, nodes.first_nixl_port())):
        os.environ[variable] = config.env.get(variable, str(value))
    if part.host == parts.LOOPBACK:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")  # UCX would listen on every interface.
    transfer = {
        "kv_role": _KV_ROLES[part.role],
        **_stated(config),
        "kv_connector": name(config),
    }
    if folder := _attempt_folder(config):
        transfer[_EXTRA] = {**_stated_extra(config), _FOLDER: str(folder)}
        if part.role == PREFILL:
            _create_folder(folder, is_stated=bool(_stated_extra(config).get(_FOLDER)))
    return transfer


def require_shared_folder(config: CellConfig) -> None:
    """Call this in the role `decode` once `prefill` is ready. Otherwise it could read files of its own."""
    if (folder := _attempt_folder(config)) and not folder.is_dir():
        problem = (
            f"{_FILE_CONNECTOR} needs a folder that both roles' nodes share, and {folder.parent} is none"
        )
        raise WorkloadError(f"{KEY}.{_EXTRA}.{_FOLDER}", problem)


@contextmanager
def removing_folder(config: CellConfig) -> Iterator[None]:
    try:
        yield
    finally:
        if folder := _attempt_folder(config):
            if folder.is_symlink():
                folder.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)


def _attempt_folder(config: CellConfig) -> Path | None:
    """Return a new folder for each attempt, since an earlier attempt's files would count as a transfer."""
    if name(config) != _FILE_CONNECTOR:
        return None
    parent = _stated_extra(config).get(_FOLDER) or "/tmp"
    return Path(str(parent), f"matrixrun-kv-{digest(parts.token())}").absolute()


def _create_folder(folder: Path, *, is_stated: bool) -> None:
    with suppress(FileExistsError):  # Another replica was first.
        if is_stated:
            folder.mkdir(0o700, parents=True)
        else:
            # The node removes this part's temp folder even if the part is killed.
            folder.symlink_to(tempfile.mkdtemp())


def _stated(config: CellConfig) -> Any:
    return config.engine.get("kv_transfer_config") or {}


def _stated_extra(config: CellConfig) -> Any:
    stated = _stated(config)
    return (isinstance(stated, Mapping) and stated.get(_EXTRA)) or {}
