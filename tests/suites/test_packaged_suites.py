"""The packaged suites and workloads, expanded as a run would."""

import pytest
from cell_runner import ROOT, run_cell

from matrixrun.runner.request import RunRequest


def cells(folder, device, *overrides):
    return RunRequest(overrides=overrides, multirun=True, cwd=folder).matrix(device).cells


def test_on_gpus_vlm_runs_at_full_size_with_nothing_meant_for_a_cpu(tmp_path):
    found = cells(tmp_path, "cuda", "suite=vlm")
    assert len(found) == 18
    for config in (cell.config for cell in found):
        assert (config["workload"]["rows"], config["engine"]["max_model_len"], config["env"]) == (
            60,
            4096,
            {},
        )
        assert not {"enforce_eager", "dtype"} & set(config["engine"])


def test_on_a_cpu_vlm_is_small_and_only_random_weights_skip_the_expected_check(tmp_path):
    for cell in cells(tmp_path, "cpu", "suite=vlm", "parallel.tp=1,2"):
        assert (cell.value("workload.rows"), cell.value("engine.dtype")) == (3, "float32")
        assert cell.value("env.TORCHDYNAMO_DISABLE") == "1"
        excused = cell.value("workload.checks.expected") is False
        assert excused == (cell.value("engine.load_format") == "dummy")


def test_a_cpu_cell_compiles_if_it_asks_to(tmp_path):
    found = cells(tmp_path, "cpu", "suite=vlm", "engine.enforce_eager=false")
    assert {cell.value("env.TORCHDYNAMO_DISABLE") for cell in found} == {None}


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "conf" / "workload").glob("*.yaml")))
def test_each_workload_is_valid(tmp_path, name):
    (cell,) = cells(tmp_path, "cpu", "model=smolvlm", f"workload={name}")
    assert cell.groups["workload"] == name


def test_smoke_has_both_drivers_and_its_function_notices_a_shared_process(tmp_path):
    configs = {cell.config["driver"]: cell.config for cell in cells(tmp_path, "cpu", "suite=smoke")}
    assert set(configs) == {"command", "python"}
    twice = "from matrixrun.cell.main import main; print('statuses', main(), main())"
    assert "statuses 0 1" in run_cell(tmp_path, configs["python"], script=twice).log


@pytest.mark.parametrize("suite", ["text", "structured", "lora", "embed", "long_batches", "transformers"])
def test_a_suite_is_valid_on_both_devices_has_its_baselines_and_grows_on_gpus(tmp_path, suite):
    small, full = (cells(tmp_path, device, f"suite={suite}") for device in ("cpu", "cuda"))
    for found in (small, full):
        baselines = {cell.baseline for cell in found} - {None}
        assert baselines <= {cell.key for cell in found}
        assert bool(baselines) == (suite not in ("structured", "long_batches"))
    assert len(small) <= 8
    assert max(cell.value("model.weights") or 0 for cell in full) > 2**30


@pytest.mark.parametrize(
    "suite", ["batch", "embed", "long_batches", "lora", "serve", "structured", "text", "vlm"]
)
def test_a_suite_shares_gpus_and_sets_no_gpu_budget_on_a_cpu(tmp_path, suite):
    for device, budget in (("cuda", "auto"), ("cpu", None)):
        found = cells(tmp_path, device, f"suite={suite}")
        assert {cell.config["resources"]["gpu_memory"] for cell in found} == {budget}


@pytest.mark.parametrize("model", ["smolvlm", "smolvlm_shrunk"])
def test_smolvlm_has_one_tile_for_an_image_and_a_workaround_that_splits_it(tmp_path, model):
    (cell,) = cells(tmp_path, "cuda", f"model={model}")
    (rule,) = cell.rules
    assert (rule.action, rule.versions) == ("workaround", {"vllm": "<0.32"})
    assert [
        config["engine"]["mm_processor_kwargs"] for config in (cell.config, cell.config_with([rule.name]))
    ] == [
        {"do_image_splitting": False, "size": {"longest_edge": 512}},
        {"do_image_splitting": True, "size": {"longest_edge": 1024}},
    ]
