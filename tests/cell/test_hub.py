"""Which files are downloaded from the hub, and when the cache is used."""

import json
import socket

import pytest
from cell_runner import cell_config, run_cell

from matrixrun.cell import hub
from matrixrun.cell.main import fetch_key
from matrixrun.core.config import CellConfig

SMALL = ["config.json", "tokenizer.model", "1_Pooling/config.json"]
UNWANTED = ["onnx/config.json", "onnx/model.onnx", "tf_model.h5", "original/x.pth", "training_args.bin"]
FETCH = "import json; from matrixrun.cell import main; main.fetch(json.load(open('cell.json')))"


def download(**engine):
    return hub.list_downloads(CellConfig(cell_config(model={"id": "org/name"}, engine=engine)))["model"]


@pytest.mark.parametrize(
    ("load_format", "offered", "taken"),
    [
        ("auto", ["model.safetensors", "pytorch_model.bin"], ["model.safetensors"]),
        ("auto", ["pytorch_model.bin"], ["pytorch_model.bin"]),
        ("auto", ["model.safetensors", "consolidated.safetensors"], ["consolidated.safetensors"]),
        ("safetensors", ["model.safetensors", "consolidated.safetensors"], ["model.safetensors"]),
        ("auto", ["a.bin", "2_Dense/a.bin", "old/a.bin"], ["a.bin", "2_Dense/a.bin"]),
        ("dummy", ["model.safetensors"], []),
    ],
)
def test_weights_come_in_one_format_or_none(load_format, offered, taken):
    weights = download(load_format=load_format).weights
    assert hub.select_files(SMALL + UNWANTED + offered, weights) == SMALL + taken


def test_cells_share_a_key_when_they_share_their_downloads(tmp_path):
    def key(model="org/name", revision=None, **engine):
        return fetch_key(cell_config(model={"id": model, "revision": revision}, engine=engine))

    assert key() == key(max_model_len=8)
    assert (
        len({key(), key("org/other"), key(revision="v2"), key(load_format="dummy"), key(tokenizer="t")}) == 5
    )
    assert key(str(tmp_path)) is key("s3://bucket/model") is None
    assert fetch_key(cell_config(driver="python")) is fetch_key(cell_config(driver="command")) is None


@pytest.fixture
def snapshot(tmp_path):
    """A cached model that has one of its two shards."""
    repository = tmp_path / "cache" / "models--org--name"
    folder = repository / "snapshots" / ("a" * 40)
    folder.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    (folder / "config.json").write_text("{}")
    index = {"weight_map": {"x": "1.safetensors", "y": "2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "1.safetensors").touch()
    return folder


def test_a_cached_model_is_used_only_with_all_the_weights_that_are_wanted(tmp_path, snapshot):
    cache = str(tmp_path / "cache")
    assert hub.locate(download(download_dir=cache)) is None
    assert hub.locate(download(download_dir=cache, load_format="dummy")) == str(snapshot)
    (snapshot / "2.safetensors").touch()
    assert hub.locate(download(download_dir=cache)) == str(snapshot)


@pytest.mark.parametrize("offline", ["0", "1"])
def test_without_the_hub_only_a_complete_cached_model_is_accepted(tmp_path, snapshot, offline):
    config = cell_config(model={"id": "org/name"})
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed_port.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": offline,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        assert run_cell(tmp_path, config, script=FETCH, env=env).status == 1
        (snapshot / "2.safetensors").touch()
        assert run_cell(tmp_path, config, script=FETCH, env=env).status == 0
