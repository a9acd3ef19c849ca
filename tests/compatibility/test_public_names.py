"""The names that users import, and the cell ids that their CI systems have recorded."""

import dataclasses
import importlib.util
import json
import pkgutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import matrixrun

ROOT = Path(__file__).parents[2]
CELL_IDS = json.loads(Path(__file__).with_name("samples").joinpath("cell_ids.json").read_text())
DRIVER_METHODS = "validate requires variables fetch_key fetch preload run"
ATTRIBUTES = {
    "matrixrun.cell.driver": "Config Metrics Driver Skip Failed",
    "matrixrun.cell.driver:Driver": DRIVER_METHODS,
    "matrixrun.cell.model_driver": "Engine ModelDriver Batch",
    "matrixrun.cell.model_driver:ModelDriver": f"{DRIVER_METHODS} engine measure copies batches",
    "matrixrun.cell.model_driver:Batch": "task phase rows sampling",
    "matrixrun.cell.outputs": "Answer FILE FORMAT begin append read",
    "matrixrun.cell.outputs:Answer": "row text finish_reason prompt_tokens token_ids top_logprobs embedding "
    "probabilities vector cosine",
    "matrixrun.cell.mistakes": "WorkloadError require_keys texts_of whole",
    "matrixrun.cell.smoke": "fresh_process",
    "matrixrun.cli.main": "main",
}
ENGINES = {"vllm", "torch", "transformers", "ray", "pytest"}
IMPORT_ALL = """
import importlib, sys
for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        print(name, error.name)
"""


def attributes(value):
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return {*dir(value), *(field.name for field in fields)}


def test_the_package_exports_the_same_names():
    names = "Cause Cell CellResult ConfigError Plan PlannedCell RunError RunResult Selection load"
    assert set(names.split()) <= set(matrixrun.__all__)
    assert all(getattr(matrixrun, name).__name__ == name for name in matrixrun.__all__)


@pytest.mark.parametrize("path", ATTRIBUTES)
def test_the_sdk_has_the_same_attributes(path):
    assert set(ATTRIBUTES[path].split()) <= attributes(pkgutil.resolve_name(path))


def test_a_row_has_the_same_attributes():
    config = matrixrun.load("model=distilgpt2", "workload=generate", "device=cpu", cwd=ROOT).cells[0].config
    row = pkgutil.resolve_name("matrixrun.cell.model_driver:ModelDriver")().batches(config)[0].rows[0]
    names = "number prompt messages images tokens adapter expected asked conversation question"
    assert set(names.split()) <= attributes(row)


def test_the_example_worker_is_where_suites_name_it():
    source = Path(importlib.util.find_spec("matrixrun.cell.example_worker").origin).read_text()
    assert "class CountingWorker(" in source


@pytest.mark.parametrize("name", CELL_IDS)
def test_a_packaged_suite_still_has_its_cell_ids(tmp_path, name):
    suite, device = name.split()
    machine = ["cluster=h100_x8"] if device == "cuda" else []
    cells = matrixrun.load(f"suite={suite}", f"device={device}", *machine, cwd=tmp_path).cells
    assert set(CELL_IDS[name]) <= {cell.id for cell in cells}


def test_code_that_runs_on_a_node_imports_only_the_standard_library_and_its_engine():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    packages = next(c["source_modules"] for c in contracts if c["name"].startswith("What runs on a node"))
    files = [file for package in packages for file in (ROOT / package.replace(".", "/")).rglob("*.py")]
    modules = [".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files]
    assert "matrixrun.cell.model_driver" in modules
    # With -S, the interpreter sees no installed package.
    done = subprocess.run([sys.executable, "-S", "-c", IMPORT_ALL, *modules], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    missing = dict(line.split() for line in done.stdout.decode().splitlines())
    assert missing.pop("matrixrun.cell.example_worker") == "vllm"
    assert all(".drivers." in module and name in ENGINES for module, name in missing.items()), missing
