"""What a node finds on machines with broken GPUs, MIG, unified memory or nested cgroups."""

import importlib.util
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from matrixrun.cell.drivers.vllm import arguments
from matrixrun.cli.health_checks import check_gpus
from matrixrun.cluster.local_machine import LocalMachine
from matrixrun.core.errors import RunError
from matrixrun.core.settings import ClusterSettings, Settings
from matrixrun.node import env_vars
from matrixrun.node.devices import host, nvidia
from matrixrun.node.devices.gpu_monitor import GpuMonitor
from matrixrun.node.messages import TaskRequest, TaskResult

GIB = 2**30


@pytest.fixture
def nvml(monkeypatch, tmp_path):
    path = Path(__file__).parents[2] / "helpers/fake_gpus/pynvml.py"
    spec = importlib.util.spec_from_file_location("pynvml", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, "pynvml", module)
    monkeypatch.setenv("FAKE_GPUS", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return module


def test_one_lost_gpu_leaves_the_others_and_is_reported_unless_it_is_hidden(nvml, monkeypatch):
    monkeypatch.setenv("FAKE_COUNT", "3")
    nvml.fail(1)
    machine = LocalMachine.detect()
    (node,) = machine.nodes(Settings(), to_run=True)
    assert [gpu.id for gpu in node.gpus] == ["0", "2"]
    assert [check.text for check in check_gpus(machine) if check.state != "ok"] == [
        "GPU 1 does not answer (GPU is lost)"
    ]
    scan = nvidia.scan_gpus(["0", nvml.nvmlDeviceGetUUID(2), "9"])
    assert (len(scan.devices), scan.faults) == (2, {})


@pytest.mark.parametrize(("what", "code"), [(0, 15), (0, 999), ("driver", 18)])
def test_a_machine_whose_gpus_are_all_broken_runs_on_the_cpu_only_if_asked(nvml, what, code):
    nvml.fail(what, code)
    with pytest.raises(RunError, match="does not answer"):
        LocalMachine.detect().nodes(Settings(), to_run=True)
    assert LocalMachine.detect().nodes(Settings(device="cpu"), to_run=True)[0].gpus == ()


@pytest.mark.parametrize(
    ("nodes", "gpus", "expected"),
    [(2, None, ["01", "23"]), (2, 1, ["0", "1"]), (2, 4, ["0123"]), (9, None, ["0", "1", "2", "3"])],
)
def test_logical_nodes_divide_the_real_gpus(nvml, monkeypatch, nodes, gpus, expected):
    monkeypatch.setenv("FAKE_COUNT", "4")
    found = LocalMachine.detect().nodes(
        Settings(cluster=ClusterSettings(nodes=nodes, gpus=gpus)), to_run=True
    )
    assert ["".join(gpu.id for gpu in node.gpus) for node in found] == expected


def test_a_machine_without_a_driver_has_no_gpus(nvml):
    nvml.fail("driver", 9)
    assert nvidia.scan_gpus(None) == nvidia.GpuScan()


@pytest.mark.parametrize("code", [15, 999])
def test_the_monitor_reports_once_that_a_gpu_is_lost_and_once_that_it_is_back(nvml, tmp_path, code):
    sent = []
    monitor = GpuMonitor(nvidia.scan_gpus(None), sent.append)
    nvml.fail(0, code)
    monitor.sample()
    monitor.sample()
    (tmp_path / "error.0").unlink()
    monitor.sample()
    monitor.sample()
    assert [bool(usage.fault) for usage in sent] == [True, False]


def test_what_another_program_held_earlier_is_not_noted_on_an_engines_next_attempt(nvml):
    monitor = GpuMonitor(nvidia.scan_gpus(None), lambda usage: None)
    first, second = (
        TaskRequest(id=id, task="attempt", config={}, path_prefix="", gpus=("0",)) for id in (1, 2)
    )
    memory = nvml.allocate(40, gpu=0)
    monitor.sample()
    monitor.start_task(first)
    monitor.sample()
    memory.unlink()
    monitor.hand_over(1, second)
    assert monitor.finish_task(TaskResult(id=2, start=0, end=0, ending="failed")).foreign_fraction == 0


def engines_gpu_size(monkeypatch, devices, gpu):
    """Return the size that the vLLM drivers find for a GPU about which vLLM cannot ask NVML."""
    platform = SimpleNamespace(get_device_name=lambda index: "card")
    monkeypatch.setitem(sys.modules, "vllm.platforms", SimpleNamespace(current_platform=platform))
    for name, value in {**env_vars.gpu_variables(devices), "CUDA_VISIBLE_DEVICES": gpu}.items():
        monkeypatch.setenv(name, value)
    return arguments._first_gpu().memory


@pytest.mark.parametrize(("slots", "ids"), [("14", ["MIG-0-1", "MIG-0-4"]), ("2", ["0"])])
def test_each_mig_instance_is_a_gpu_of_its_own_size(nvml, monkeypatch, slots, ids):
    monkeypatch.setenv("FAKE_MIG_SLOTS", slots)
    devices = nvidia.find_gpus(None)
    assert {id: device.gpu.memory for id, device in devices.items()} == dict.fromkeys(ids, 10 * GIB)
    assert engines_gpu_size(monkeypatch, devices, ids[-1]) == 10 * GIB


def test_a_gpu_with_unified_memory_is_not_lost_and_has_the_hosts_size(nvml, monkeypatch):
    nvml.fail(0, 3)
    devices = nvidia.find_gpus(None)
    assert devices["0"].read() is None
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert engines_gpu_size(monkeypatch, devices, "0") == size


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/slurm/job/step",
            {
                "slurm/memory.max": "9000",
                "slurm/job/memory.max": "4096",
                "slurm/job/step/memory.max": "max",
                "slurm/job/cpu.max": "150000 100000",
                "slurm/job/step/cpu.max": "max 100000",
            },
        ),
        (
            "4:memory:/slurm/job/step\n3:cpu,cpuacct:/job",
            {
                "memory/slurm/job/memory.limit_in_bytes": "4096",
                "cpu/job/cpu.cfs_quota_us": "75000",
                "cpu/job/cpu.cfs_period_us": "50000",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
            },
        ),
        ("0::/as/the/host/names/it", {"memory.max": "4096", "cpu.max": "150000 100000"}),
    ],
)
def test_the_lowest_limit_of_any_enclosing_cgroup_applies(monkeypatch, tmp_path, own, files):
    for name, text in {**files, "own": own}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_CGROUP_MOUNT", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    assert (host.memory(), host.cores()) == (4096, 1.5)
