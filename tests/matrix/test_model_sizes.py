"""Tests the sizes that a plan reads from a model's folder or the hub, and its notices when it cannot."""

import json
import socket
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from project import Project

from matrixrun.cell.sizing.model_config import apply_overrides, read_sizes
from matrixrun.matrix.model_sizes import PACKAGED_CONFIGS
from matrixrun.runner.planning import plan_request
from matrixrun.runner.request import RunRequest
from matrixrun.storage.history.fingerprints import Fingerprints

GIB = 2**30
PACKAGED_MODELS = Path(__file__).parents[2] / "conf" / "model"
NODE = ("device=cuda", "cluster.gpus=8", "cluster.gpu_memory=80GiB", "cluster.cpus=64", "cluster.memory=1TiB")
AUTO = "resources.gpu_memory=auto"
CONFIG = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 1792,
    "intermediate_size": 4096,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "num_hidden_layers": 8,
    "vocab_size": 1000,
    "max_position_embeddings": 4096,
}
BYTES = 2 * (8 * (2 * 1792 * 64 * 32 + 3 * 1792 * 4096) + 2 * 1000 * 1792)


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("m/config.json", json.dumps(CONFIG))
    project.env = {k: v for k, v in project.env.items() if not k.startswith("HF_")}
    project.env["HF_HOME"] = str(tmp_path / "hf")
    return project


def plan(project, *overrides):
    return plan_request(RunRequest(overrides=["model=m", *NODE, *overrides], multirun=True, cwd=project.path))


def model(project, *overrides):
    return plan(project, *overrides).cells[0].config["model"]


def budget(planned):
    (job,) = planned.schedule.jobs.values()
    return job.demand.gpu_memory


def write_weights(path, dtype, size):
    header = json.dumps({"w": {"dtype": dtype, "shape": [2, 3], "data_offsets": [0, 24]}}).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(size)


def test_a_folder_gives_its_sizes_and_cells_that_do_not_fit_are_skipped(project):
    planned = plan(project, "parallel.tp=4,8")
    sizes = {"heads": 28, "kv_heads": 4, "layers": 8, "head_dim": 64, "weights": BYTES, "dtype": "bfloat16"}
    assert sizes.items() <= planned.cells[0].config["model"].items()
    (skip,) = planned.skips.values()
    assert "28 attention heads are not divisible by tp=8" in skip.reason
    assert planned.unknowns == planned.warnings == ()


def test_the_weight_files_give_the_size_and_the_type_unless_the_weights_are_dummies(project):
    write_weights(project.path / "m/model.safetensors", "F32", 10**6)
    write_weights(project.path / "m/model.fp16.safetensors", "F32", 10**6)
    assert (model(project)["weights"], model(project)["dtype"]) == (10**6, "float32")
    dummy = model(project, "engine.load_format=dummy")
    assert (dummy["weights"], dummy["dtype"]) == (BYTES, "bfloat16")
    assert model(project, "engine.hf_overrides.num_hidden_layers=4")["weights"] == pytest.approx(
        5e5, rel=0.02
    )


def test_an_index_gives_the_size_of_shards_that_are_missing(project):
    shards = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    index = {"metadata": {"total_size": 200 * GIB}, "weight_map": shards}
    project.write("m/model.safetensors.index.json", json.dumps(index))
    write_weights(project.path / "m" / shards["a"], "BF16", 10**6)
    (skip,) = plan(project, AUTO).skips.values()
    assert "needs 200 GiB of GPU memory on its GPU for its weights alone" in skip.reason


def test_stated_sizes_win_and_only_they_are_in_the_history_key(project):
    (cell,) = plan(project, "model.heads=16").cells
    assert (cell.config["model"]["heads"], cell.config["model"]["layers"]) == (16, 8)
    (project.path / "m/config.json").unlink()
    (unread,) = plan(project, "model.heads=16").cells
    assert unread.config["model"]["layers"] is None
    assert (cell.id, Fingerprints().compute(cell)) == (unread.id, Fingerprints().compute(unread))


def test_shards_do_not_depend_on_what_could_be_read(project):
    def shard():
        return [cell.id for cell in plan(project, "model=m,./n", "engine.seed=1,2,3", "shard=1/2").cells]

    project.write("n/config.json", json.dumps(CONFIG))
    before = shard()
    project.write("m/config.json", json.dumps(CONFIG | {"num_hidden_layers": 800}))
    assert shard() == before


def test_engine_config_and_params_json_are_configs_too(project):
    stated = "engine.config={model_type:llama,num_attention_heads:4,hidden_size:64}"
    tokens = "workload.data={generator:tokens}"
    assert model(project, "driver=transformers", stated, tokens)["head_dim"] == 16
    project.write("p/params.json", json.dumps({"dim": 64, "n_layers": 3, "n_heads": 2}))
    assert model(project, "model=p")["layers"] == 3


def test_a_workaround_that_changes_the_model_changes_its_sizes(project):
    rule = {"issue": "a/b#1", "reason": "Too deep.", "action": "workaround", "when": {"driver": "vllm"}}
    rule["set"] = {"engine.hf_overrides.num_hidden_layers": 2}
    project.write("suites/s.yaml", json.dumps({"known_issues": {"shallow": rule}}))
    (cell,) = plan(project, "suite=s").cells
    assert (cell.config["model"]["layers"], cell.config_with(["shallow"])["model"]["layers"]) == (8, 2)


def test_auto_needs_no_stated_size_or_length_and_counts_a_draft_model(project):
    alone = budget(plan(project, AUTO))
    assert BYTES < alone < 4 * GIB
    project.write("d/config.json", json.dumps(CONFIG | {"num_hidden_layers": 80}))
    assert budget(plan(project, AUTO, "engine.speculative_config={model:d}")) > alone + 9 * BYTES
    assert budget(plan(project, AUTO, "engine.speculative_config={model:ngram}")) == alone


@pytest.mark.parametrize(
    ("content", "override", "why"),
    [
        (
            "{",
            "engine.seed=1",
            "The config of m was not read: its files cannot be read: config.json is not JSON",
        ),
        ("[]", "engine.seed=1", "config.json is not a JSON object"),
        ("{}", "engine.seed=1", "it does not know model.weights, model.heads"),
        (json.dumps(CONFIG | {"mamba_d_state": 16}), "engine.seed=1", "the state of its recurrent layers"),
        (
            json.dumps(CONFIG),
            "engine.speculative_config={model:./gone}",
            "the size of the draft model ./gone",
        ),
        (json.dumps(CONFIG), "engine.max_model_len=100000000", "is more than a card has"),
    ],
)
def test_auto_warns_once_when_it_takes_whole_gpus(project, content, override, why):
    project.write("m/config.json", content)
    planned = plan(project, AUTO, override, "vars.n=1,2")
    (warning,) = planned.warnings
    assert [job.demand.gpu_memory for job in planned.schedule.jobs.values()] == [None, None]
    assert warning.startswith("resources.gpu_memory=auto takes whole GPUs for 2 cells of m: ")
    assert why in warning


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.paths.append(path)
        body = json.dumps(self.server.answers.get(path, {})).encode()
        status = 200 if path in self.server.answers else 404
        self.send_response(self.server.faults.pop() if status == 200 and self.server.faults else status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def hub(project):
    files = {"config.json": 9, "model.safetensors": 10 * GIB, "pytorch_model.bin": 10 * GIB}
    listing = {"id": "org/name", "siblings": [{"rfilename": name, "size": n} for name, n in files.items()]}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, server.faults = [], []
        server.answers = {"/api/models/org/name": listing, "/org/name/resolve/main/config.json": CONFIG}
        project.env["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def plan_json(project, *overrides, **options):
    outcome = project.run("plan", "--json", "-m", "model=org/name", AUTO, *NODE, *overrides, **options)
    assert outcome.code == 0, outcome.output
    return json.loads(outcome.output)


@pytest.mark.ray
def test_the_hub_is_asked_once_for_a_model_and_its_answer_is_kept(project, hub):
    first = plan_json(project, "parallel.tp=1,8", "engine.seed=1,2")
    assert [bool(cell["skip"]) for cell in first["cells"]].count(True) == 2
    assert 10 * GIB < first["cells"][0]["resources"]["gpu_memory"] < 14 * GIB
    assert plan_json(project, "parallel.tp=1,8", "engine.seed=1,2") == first
    assert [path for path in hub.paths if "org/name" in path] == list(hub.answers)
    assert not (project.path / "hf/hub").exists()


@pytest.mark.parametrize(
    ("faults", "requests", "known"), [([429, 503], 3, True), ([503] * 9, 3, False), ([403], 1, False)]
)
def test_only_a_transient_fault_of_the_hub_is_retried_and_only_twice(project, hub, faults, requests, known):
    hub.faults = faults
    notices = plan_json(project)["remarks"]
    assert (hub.paths.count("/api/models/org/name"), "the hub gave" not in str(notices)) == (requests, known)


@pytest.mark.ray
def test_a_model_in_the_hubs_cache_needs_no_request(project, hub):
    project.write("hf/hub/models--org--name/refs/main", "a" * 40)
    config = project.write(f"hf/hub/models--org--name/snapshots/{'a' * 40}/config.json", json.dumps(CONFIG))
    write_weights(config.with_name("model.safetensors"), "BF16", 10**6)
    assert plan_json(project)["cells"][0]["resources"]["gpu_memory"] < 4 * GIB
    assert hub.paths == []


@pytest.mark.ray
def test_a_plan_says_what_it_does_not_know_of_a_model_that_the_hub_lacks(project, hub):
    hub.answers.clear()
    (notice,) = plan_json(project, "resources.gpu_memory=null")["remarks"]
    assert "Not known: model.heads, model.layers, model.weights" in notice
    assert "the hub gave" in notice
    hub.paths.clear()
    assert "HF_HUB_OFFLINE is set" in plan_json(project, env={"HF_HUB_OFFLINE": "1"})["remarks"][0]
    assert hub.paths == []


@pytest.mark.ray
def test_a_plan_ends_when_the_hub_never_answers(project):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        project.env["HF_ENDPOINT"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        planned = plan_json(project)
    assert planned["cells"][0]["resources"]["gpu_memory"] is None
    assert "takes whole GPUs for 1 cell of org/name" in planned["remarks"][0]


@pytest.mark.ray
def test_every_report_of_a_run_says_that_auto_took_a_whole_gpu(project):
    project.write("m/config.json", "{}")
    # The cell needs no engine to be planned, and it ends at once in an interpreter that does not exist.
    outcome = project.run("model=m", AUTO, "device=cuda", "cluster.gpus=1", "environment.python=/no/python")
    warning = "auto takes whole GPUs for 1 cell of m"
    assert [notice["warning"] for notice in outcome.results["notices"] if warning in notice["text"]] == [True]
    assert warning in " ".join(outcome.output.split())
    for name in ("summary.md", "report.html"):
        assert warning in (outcome.folder / name).read_text()


STATED = [f"model.{size}" for size in ("heads=28", "kv_heads=4", "layers=8", "head_dim=64", "weights=1GB")]
STATED += ["model.dtype=bfloat16", "engine.max_model_len=512"]
COMPLETE_THE_MATRIX = """
import sys
from pathlib import Path
from matrixrun.matrix.model_sizes import with_model_sizes
from matrixrun.runner.request import RunRequest
with_model_sizes(RunRequest(overrides=sys.argv[1:]).matrix("cuda"), Path.cwd(), for_run=True)
"""


def test_only_a_run_with_a_budget_asks_the_hub_for_a_model_whose_sizes_are_stated(project, hub):
    def complete_for_run(*overrides):
        command = [sys.executable, "-c", COMPLETE_THE_MATRIX, "model=org/name", *STATED, *overrides]
        subprocess.run(command, cwd=project.path, env=project.env, check=True)

    (notice,) = plan_json(project, *STATED)["remarks"]
    assert "only a run asks the hub" in notice
    complete_for_run()
    assert hub.paths == []
    complete_for_run(AUTO)
    assert "/org/name/resolve/main/config.json" in hub.paths
    assert plan_json(project, *STATED)["remarks"] == []


@pytest.mark.parametrize("name", [path.stem for path in sorted(PACKAGED_MODELS.glob("[!_]*.yaml"))])
def test_a_packaged_model_gets_a_budget_from_its_shape_with_nothing_cached(project, monkeypatch, name):
    monkeypatch.setenv("MATRIXRUN_CACHE", str(project.path / "cache"))
    overrides = [f"model={name}", AUTO, f"engine.download_dir={project.path}", "engine.max_model_len=512"]
    if name == "random_llama":
        overrides += ["driver=transformers", "workload.data={generator: tokens}"]
    planned = plan_request(RunRequest(overrides=[*overrides, *NODE], cwd=project.path))
    model = planned.cells[0].config["model"]
    assert budget(planned) > model["weights"]
    assert planned.unknowns == planned.warnings == ()
    assert ("encoders" in model["shape"]) == any(
        part in name for part in ("vl", "llava", "vision", "pixtral")
    )


@pytest.mark.parametrize("name", [path.stem for path in sorted(PACKAGED_MODELS.glob("[!_]*.yaml"))])
def test_a_packaged_config_agrees_with_the_sizes_that_the_model_states(project, name):
    config = RunRequest(overrides=[f"model={name}"], cwd=project.path).matrix("cuda").cells[0].config
    model, engine = config["model"], config["engine"]
    packaged = engine.get("config") or json.loads(PACKAGED_CONFIGS.read_text())[model["id"]]
    sizes = read_sizes(apply_overrides(packaged, engine.get("hf_overrides", {})), model["dtype"])
    for size in ("heads", "kv_heads", "layers", "head_dim"):
        assert sizes[size] == model[size]
    # A stated GB counts as a GiB, which is 7% more, and the files also hold buffers and biases.
    assert sizes["weights"] == pytest.approx(model["weights"], rel=0.12)
