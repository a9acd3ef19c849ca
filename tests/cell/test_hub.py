"""Which files are downloaded from the hub, and when the cache is used."""

import hashlib
import http.server
import json
import socket
import threading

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
        ("auto", ["a.bin", "2_Dense/a.bin", "checkpoint-9/a.bin"], ["a.bin", "2_Dense/a.bin"]),
        ("auto", ["model.safetensors", "pytorch_model-00001-of-00002.bin"], ["model.safetensors"]),
        ("auto", ["head/model.safetensors", "head/pytorch_model.bin"], ["head/model.safetensors"]),
        ("dummy", ["model.safetensors", "2_Dense/model.safetensors"], ["2_Dense/model.safetensors"]),
        ("dummy", ["model.safetensors"], []),
    ],
)
def test_weights_come_in_one_format_or_none(load_format, offered, taken):
    weights = download(load_format=load_format).weights
    assert hub.select_files(SMALL + UNWANTED + offered, weights) == SMALL + taken


@pytest.mark.parametrize(
    "files",
    [
        ["model.safetensors", "adapters/retrieval/adapter_model.safetensors"],
        ["model.safetensors", "2_Dense/pytorch_model.bin"],
        ["pytorch_model.bin", "sparse_linear.pt", "colbert_linear.pt"],
        ["transformer/model-00001-of-00002.safetensors", "transformer/model-00002-of-00002.safetensors"],
    ],
)
def test_weights_that_are_no_copy_are_all_downloaded(files):
    assert hub.select_files(files, download().weights) == files


def test_transformers_gets_the_format_that_it_reads():
    config = CellConfig(cell_config(driver="transformers", model={"id": "org/name"}))
    files = ["consolidated.safetensors", "model-00001-of-00001.safetensors"]
    assert hub.select_files(files, hub.list_downloads(config)["model"].weights) == files[1:]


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


def test_a_cached_model_without_the_weights_of_an_adapter_is_incomplete(tmp_path, snapshot):
    adapter = snapshot / "adapters/retrieval"
    adapter.mkdir(parents=True)
    (adapter / "adapter_config.json").touch()
    (snapshot / "2.safetensors").touch()
    assert hub.locate(download(download_dir=str(tmp_path / "cache"))) is None
    (adapter / "adapter_model.safetensors").touch()
    assert hub.locate(download(download_dir=str(tmp_path / "cache"))) == str(snapshot)


def test_vllm_gets_the_id_of_a_mistral_model_without_weights(tmp_path, snapshot):
    engine = {"download_dir": str(tmp_path / "cache"), "load_format": "dummy"}
    config = CellConfig(cell_config(model={"id": "org/name"}, engine=engine))
    assert hub.vllm_paths(config) == {"model": str(snapshot)}
    (snapshot / "params.json").touch()
    assert hub.vllm_paths(config) == {"model": "org/name"}


@pytest.fixture
def newer_hub():
    """A hub that lists a newer commit than the cached one, and answers for its files with `status`."""
    commit, names = "b" * 40, ["config.json", "model.safetensors"]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if "/tree/" in self.path:
                body = [{"type": "file", "path": name, "size": 2, "oid": "c" * 40} for name in names]
            elif self.path.startswith("/api/"):
                body = {"id": "org/name", "sha": commit, "siblings": [{"rfilename": name} for name in names]}
            else:
                body = {}
            data, status = json.dumps(body).encode(), 200 if body else server.status
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(self.path.encode()).hexdigest())
            if status == 401:
                self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(data)

        do_HEAD = do_GET

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("status", "exit_status", "commit"), [(401, 0, "a"), (403, 0, "a"), (404, 1, "a"), (200, 0, "b")]
)
def test_the_cached_model_is_kept_until_a_newer_one_has_arrived(
    tmp_path, snapshot, newer_hub, status, exit_status, commit
):
    (snapshot / "2.safetensors").touch()
    newer_hub.status, cache = status, str(tmp_path / "cache")
    env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{newer_hub.server_port}",
        "HF_HUB_CACHE": cache,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }
    outcome = run_cell(tmp_path, cell_config(model={"id": "org/name"}), script=FETCH, env=env)
    assert outcome.status == exit_status, outcome
    assert hub.locate(download(download_dir=cache)) == str(snapshot.with_name(commit * 40))
