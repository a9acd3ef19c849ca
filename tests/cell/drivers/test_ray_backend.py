"""vLLM's real `ray` backend, which is for GPUs, on a CPU whose logical GPUs a plugin makes it accept."""

import network_isolation
import pytest
from project import Project

pytestmark = [pytest.mark.engine, pytest.mark.slow]

PLATFORM = """
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    ray_device_key = "GPU"
"""
SUITE = """
defaults: [_cpu, _self_]
set:
  model: distilgpt2
  model.needs_gpu: true
  parallel.tp: 2
  engine.distributed_executor_backend: ray
  workload.data: [{prompt: "One, two, three, four,", expected: five}]
  workload.sampling.max_tokens: 4
  retry.attempts: 1
adjust:
  - when: {driver: ray_data}
    set:
      ray_data: {tokenize_stage: false, detokenize_stage: false}
      ray_data.placement_group_config: {bundles: [{CPU: 1, GPU: 1}, {CPU: 1, GPU: 1}], strategy: STRICT_PACK}
"""


@pytest.mark.parametrize("driver", ["vllm", "vllm_serve", "ray_data"])
def test_its_ranks_are_actors_of_the_cells_own_ray(tmp_path, driver):
    project = Project(tmp_path)
    project.write("site/logical_gpus.py", "def register(): return 'cpu_with_gpus.Platform'")
    project.write("site/cpu_with_gpus.py", PLATFORM)
    project.write("site/logical_gpus-1.dist-info/METADATA", "Name: logical_gpus\nVersion: 1\n")
    points = "[vllm.platform_plugins]\nlogical_gpus = logical_gpus:register"
    project.write("site/logical_gpus-1.dist-info/entry_points.txt", points)
    project.write("suites/backend.yaml", SUITE)
    project.env["PYTHONPATH"] = str(tmp_path / "site")
    arguments = ("suite=backend", f"driver={driver}", "device=cpu", "cluster.gpus=2", "leaks=fail")

    outcome = network_isolation.run(project, "distilbert/distilgpt2", *arguments)

    assert (outcome.code, project.processes()) == (0, []), outcome.output
    (id,) = outcome.cells
    assert "RayWorkerProc" in outcome.log(id)
    if network_isolation.is_possible():
        # vLLM's ranks meet at torch's TCPStore, which looks up its peers' names.
        assert network_isolation.beyond_loopback(project) <= {("connect", "a name server")}
