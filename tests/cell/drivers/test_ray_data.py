"""What the driver asks of Ray Data, and its two suites. Real pipelines are marked `engine`."""

import json

import pytest
from cell_runner import COLD, cell_config, run_cell
from project import Project

from matrixrun.cell import private_ray
from matrixrun.cell.drivers.ray_data import processor_config, row_conversion
from matrixrun.cell.drivers.ray_data.driver import adapt_to_ray_version
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.workload.rows import load_batches
from matrixrun.core.config import CellConfig
from matrixrun.core.errors import ConfigError
from matrixrun.runner.request import RunRequest

# Runs in a cell, with logical GPUs. The actor leaves a process and shared memory, as a killed engine does.
NESTED = """
import os, subprocess, sys

from matrixrun.cell import private_ray
from matrixrun.core.config import CellConfig


def probe(config):
    with private_ray.for_backend(CellConfig(config)):
        import ray

        ray.init()

        @ray.remote(num_gpus=1)
        class Rank:
            def start(self):
                code = "import multiprocessing.shared_memory as m, time; s = m.SharedMemory(None, True, 9)"
                child = subprocess.Popen(
                    [sys.executable, "-c", code + "; print(flush=True); time.sleep(999)"],
                    stdout=subprocess.PIPE,
                    start_new_session=True,
                )
                child.stdout.readline()
                return os.environ["CUDA_VISIBLE_DEVICES"]

        rank = Rank.remote()
        assert ray.get(rank.start.remote()) == os.environ["CUDA_VISIBLE_DEVICES"]
        assert ray.cluster_resources()["GPU"] == 1
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert ray.get_runtime_context().gcs_address == os.environ["RAY_ADDRESS"]
"""
FAULTY = """
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def execute_model(self, step):
        [0][step.total_num_scheduled_tokens]
        return super().execute_model(step)
"""
DYING = """
defaults: [_cpu, _self_]
set:
  driver: ray_data
  model: distilgpt2
  ray_data: {tokenize_stage: false, detokenize_stage: false}
  engine.worker_cls: faulty.Worker
  env.VLLM_ENABLE_V1_MULTIPROCESSING: "0"
  retry.attempts: 1
"""


def build_config(folder, device, overrides):
    arguments = ["driver=ray_data", "model=smollm", *overrides.split()]
    (cell,) = RunRequest(overrides=arguments, cwd=folder).matrix(device).cells
    return cell.config


def processors(folder, device, overrides):
    config = build_config(folder, device, overrides)
    return processor_config.processor_arguments(CellConfig(config), load_batches(CellConfig(config).workload))


@pytest.mark.parametrize(
    ("overrides", "stages"),
    [
        ("workload=generate", "tokenize detokenize"),
        ("workload=chat ray_data.tokenize_stage=false", "chat_template detokenize"),
        ("workload=vision", "prepare_multimodal chat_template tokenize detokenize"),
        ("workload.data.generator=tokens", "detokenize"),
        ("workload.task=embed", "tokenize"),
    ],
)
def test_the_workload_decides_the_stages(tmp_path, overrides, stages):
    (found,) = processors(tmp_path, "cuda", overrides)
    assert [name.removesuffix("_stage") for name in processor_config.STAGES if found[name]] == stages.split()


@pytest.mark.parametrize(("replicas", "concurrency"), [("2", (2, 2)), ("{min:1,max:3}", (1, 3))])
def test_replicas_are_the_concurrency(tmp_path, replicas, concurrency):
    assert processors(tmp_path, "cuda", f"parallel.replicas={replicas}")[0]["concurrency"] == concurrency


@pytest.mark.parametrize(("written", "concurrency", "cpus"), [("3", 3, 8), ("{min:1,max:4}", (1, 4), 9)])
def test_a_stage_has_a_concurrency_of_its_own(tmp_path, written, concurrency, cpus):
    overrides = f"ray_data.tokenize_stage.concurrency={written}"
    found, config = processors(tmp_path, "cuda", overrides), build_config(tmp_path, "cuda", overrides)
    assert found[0]["tokenize_stage"]["concurrency"] == concurrency
    assert processor_config.required_cpus(CellConfig(config), found) == cpus


def test_bundles_keep_their_gpus_only_where_the_cell_has_some(tmp_path):
    overrides = "parallel.pp=2 ray_data.placement_group_config={bundle_per_worker:{GPU:1},strategy:PACK}"
    on_gpus, on_cpu = (
        processors(tmp_path, d, overrides)[0]["placement_group_config"] for d in ("cuda", "cpu")
    )
    assert on_gpus == {"bundle_per_worker": {"GPU": 1}, "strategy": "PACK"}
    assert on_cpu == {"bundles": [{"CPU": 1, "GPU": 0}] * 2, "strategy": "PACK"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("workload=chat ray_data.chat_template_stage=false", "chat_template_stage: .* needs that stage"),
        ("workload=vision ray_data.prepare_multimodal_stage.enabled=false", "needs that stage"),
        ("ray_data.chat_template_stage=true", "has no input for that stage"),
        ("ray_data.tokenize_stage=3", "true, false or a mapping"),
        ("ray_data.batch_size=0", "batch_size: it must be a whole number"),
        ("ray_data.second_processor.batch_size=0", "second_processor.batch_size: it must be a whole"),
        ("ray_data.second_processor.tokenize_stage=3", "second_processor.tokenize_stage: it must be true"),
        ("ray_data.second_processor.placement_group_config=3", "second_processor.placement_group_config"),
        ("ray_data.tokenize_stage.concurrency=many", "tokenize_stage: concurrency must be a whole"),
        ("ray_data.tokenize_stage.concurrency=[2]", "tokenize_stage: .* needs a min and a max"),
        ("ray_data.tokenize_stage.concurrency=[2,1]", "concurrency.max must be a whole number from 2"),
        ("ray_data.ballast=big", "ballast: the number of bytes"),
        ("ray_data.engine_kwargs.seed=1", "matrixrun sets it from engine"),
        ("ray_data.placement_group_config.bundles=[{GPU:2}]", "take 2 GPUs, and the cell has 1"),
        ("ray_data.placement_group_config.bundles=[a]", "it needs bundles"),
        ("ray_data.second_processor.concurrency=1", "take 2 GPUs, and the cell has 1"),
        ("workload=chat ray_data.second_processor.concurrency=1", "needs prompts to generate"),
        ("workload.sampling.stream=true", "only driver=vllm_serve streams"),
    ],
)
def test_what_would_hang_or_fail_late_is_refused_at_once(tmp_path, overrides, message):
    with pytest.raises(ConfigError, match=message):
        build_config(tmp_path, "cuda", overrides)


def test_arguments_are_adapted_to_an_older_ray_and_unknown_ones_are_refused(tmp_path):
    (new,) = processors(
        tmp_path,
        "cuda",
        "workload=chat ray_data={tokenize_stage:false,chat_template_stage:{chat_template:T}}",
    )
    old = {"apply_chat_template": True, "chat_template": "T", "tokenize": False, "detokenize": True}
    old |= {"batch_size": 32, "concurrency": (1, 1), "task_type": "generate"}
    assert adapt_to_ray_version(old, "ray_data", new) == old
    with pytest.raises(WorkloadError, match=r"second_processor\.batchsize: .* takes batch_size, "):
        adapt_to_ray_version(new, "ray_data.second_processor", {**new, "batchsize": 1})


def test_a_row_that_lost_its_ballast_or_its_first_answer_fails():
    row = {"id": 4, "generated_text": " ", "ballast": "xx"}
    with pytest.raises(AssertionError, match="row 5: expected 3 bytes of ballast, found 2"):
        row_conversion.postprocess(3, row)
    with pytest.raises(AssertionError, match="row 5: expected an answer from the first processor"):
        row_conversion.postprocess_intermediate(2, row)


def test_no_ray_starts_outside_a_cell(monkeypatch):
    monkeypatch.delenv("MATRIXRUN_CELL", raising=False)
    with pytest.raises(RuntimeError, match="in a cell"), private_ray.start(cpus=1, store_bytes=1):
        pass


@pytest.mark.ray
def test_the_ray_of_the_ray_backend_has_the_cells_gpus_and_leaves_nothing(tmp_path):
    project = Project(tmp_path)
    project.write("nested.py", NESTED)
    cell = ("function=nested:probe", "engine.distributed_executor_backend=ray", "resources.gpus=1")
    outcome = project.run(*cell, "device=cuda", "cluster.gpus=2", "leaks=fail", "retry.attempts=1")
    assert outcome.code == 0, outcome.output
    assert project.processes() == []


@pytest.mark.ray
def test_all_of_batch_fits_four_gpus_and_each_case_is_on_its_page(tmp_path, request):
    outcome = Project(tmp_path).run("plan", "suite=batch", "device=cuda", "cluster=l4_x4", "--json")
    cells = json.loads(outcome.output)["cells"]
    assert [cell["id"] for cell in cells if cell["skip"]] == []
    page = (request.config.rootpath / "docs" / "ray-cases.md").read_text()
    assert [cell["id"] for cell in cells if f"`{cell['id']}`" not in page] == []


@pytest.mark.engine
@pytest.mark.slow
def test_an_engine_that_dies_is_not_restarted_and_its_own_error_is_the_cause(tmp_path):
    project = Project(tmp_path)
    project.write("faulty.py", FAULTY)
    project.write("suites/dying.yaml", DYING)
    outcome = project.run("suite=dying", "device=cpu", timeout=1800)
    (attempt,) = outcome.cells["default"]["attempts"]
    assert (outcome.verdicts["default"], attempt["cause"]["type"]) == ("failed", "IndexError"), outcome.output
    assert (attempt["leaks"], project.processes()) == ([], [])


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize(("suite", "passed", "xfailed"), [("batch", 4, 0), ("serve", 6, 1)])
def test_the_suite_passes_on_a_cpu_and_leaves_nothing(tmp_path, suite, passed, xfailed):
    project = Project(tmp_path)
    outcome = project.run(f"suite={suite}", "device=cpu", "leaks=fail", timeout=3600)
    verdicts = list(outcome.verdicts.values())
    assert (outcome.code, verdicts.count("passed"), verdicts.count("xfailed")) == (0, passed, xfailed), (
        outcome.output
    )
    assert project.processes() == []


# Stands in for a pipeline that fails after it has given these rows.
FAILS_AFTER = """
from matrixrun.cell.drivers.ray_data import driver as ray_data

def results(config, batches):
    for id in config.vars["ids"]:
        answer = {"generated_text": "a", "generated_tokens": [1], "logprobs": None, "num_input_tokens": 1}
        yield {"id": id, "start": 1.0, "end": 2.0, "first_of_replica": False, **answer}
    raise OSError("an actor did not stop")

ray_data._run_pipeline = results
"""


@pytest.mark.parametrize(("ids", "status", "leaks"), [([1, 0], 0, 1), ([0], 1, 0), ([0, 0], 1, 0)])
def test_an_error_of_the_pipeline_is_a_leak_only_once_every_row_is_answered(tmp_path, ids, status, leaks):
    config = cell_config(driver="ray_data", workload={"rows": 2}, vars={"ids": ids})
    ran = run_cell(tmp_path, config, script=FAILS_AFTER + COLD)
    assert (ran.status, [leak["kind"] for leak in ran.leaks]) == (status, ["shutdown"] * leaks), ran.log
    assert "an actor did not stop" in ran.log
