"""A finished cell is validated once, and an error names the place that set the key at fault."""

import pytest

import matrixrun
from matrixrun.cell import outputs
from matrixrun.core.config import CellConfig
from matrixrun.core.errors import ConfigError
from matrixrun.core.roles import roles_of
from matrixrun.results.checks.evaluate import run_checks
from matrixrun.runner.prefetch import Prefetcher
from matrixrun.runner.request import RunRequest
from matrixrun.scheduler.demand import compute_demand


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("driver: python", "has no function, which the driver python needs"),
        ("workload.sampling.temperature: 1", "compare needs greedy sampling"),
        ("workload.phases: [{}, {sampling: {temperature: 1}}]", "compare needs greedy sampling"),
        ("workload.task: chta", "did you mean 'chat'?"),
        ("workload.checks.adapters: true", "it applies to no row"),
        ("engine.config: 1\n  driver: transformers", "it must be a mapping with a model_type"),
    ],
)
def test_an_error_names_the_line_that_set_the_key(tmp_path, setting, problem):
    suite = f"set:\n  model: distilgpt2\n  compare: {{parallel.tp: 1}}\n  {setting}\n"
    (tmp_path / "s.yaml").write_text(suite)
    with pytest.raises(ConfigError) as caught:
        RunRequest(overrides=["suite=./s.yaml"], cwd=tmp_path).matrix("cpu")
    assert caught.value.where.endswith("s.yaml:4")
    assert problem in str(caught.value)


@pytest.mark.parametrize("driver", ["vllm", "transformers", "ray_data"])
def test_a_prompt_file_and_its_images_are_found_from_the_given_folder(tmp_path, driver):
    (tmp_path / "p.csv").write_text("prompt,images,expected\nColour?,a.png,red\n")
    overrides = ("model=distilgpt2", f"driver={driver}", "workload.task=chat", "workload.data=p.csv")
    with pytest.raises(ConfigError, match=r"p\.csv:2: there is no image file a\.png"):
        matrixrun.load(*overrides, cwd=tmp_path)
    (tmp_path / "a.png").touch()
    if driver == "transformers":
        (tmp_path / "p.csv").write_text("prompt,expected\nColour?,red\n")

    (cell,) = matrixrun.load(*overrides, cwd=tmp_path).cells

    assert cell.config["workload"]["data"] == "p.csv"
    assert "cwd" not in cell.config["workload"]
    outputs.append(tmp_path, [outputs.Answer(row=1, text="blue")], phase=1, replica=0)
    assert (
        "expected 'red', found 'blue'" in run_checks(CellConfig(cell.config), tmp_path, {}, tmp_path).message
    )


def test_the_adapters_to_prefetch_are_read_from_a_prompt_file_in_the_given_folder(tmp_path):
    overrides = ("model=distilgpt2", "engine.enable_lora=true", "workload.data=p.csv")
    prefetcher, tags = Prefetcher(tmp_path), []
    for adapter in ("org/one", "org/two"):
        (tmp_path / "p.csv").write_text(f"prompt,adapter\nHello,{adapter}\n")
        config = CellConfig(matrixrun.load(*overrides, cwd=tmp_path).cells[0].config)
        tags.append(prefetcher.add_cell(adapter, roles_of(config), compute_demand(config), [()]).needs)
    assert tags[0] != tags[1]
