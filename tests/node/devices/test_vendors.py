"""Devices other than NVIDIA's, against fakes of their libraries and files. TPUs are only declared."""

import importlib.util
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from matrixrun.cell.replicas import replica_variables
from matrixrun.cli.health_checks import check_gpus
from matrixrun.cluster.local_machine import LocalMachine
from matrixrun.core.accelerators import ACCELERATORS, visibility_variables
from matrixrun.node.devices import amd, ascend, gaudi, intel
from matrixrun.node.launch import can_start_warm

GIB = 2**30
FAKE_AMD = Path(__file__).parents[2] / "helpers/fake_amd"
AMD_CELLS = """
    import os, subprocess, time
    from amdsmi import cards

    def run(config):
        gpu = os.environ["HIP_VISIBLE_DEVICES"]
        assert gpu == os.environ["CUDA_VISIBLE_DEVICES"] == "1"
        holder = subprocess.Popen(["sleep", "600"]) if config["vars"]["leaks"] else None
        cards.allocate(70, linger=2 if holder else 0, gpu=gpu, pid=holder and holder.pid)
        time.sleep(0.6)
    """


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("ROCR_VISIBLE_DEVICES", *(vendor.variable for vendor in ACCELERATORS.values())):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def smi(monkeypatch, tmp_path):
    spec = importlib.util.spec_from_file_location("amdsmi", FAKE_AMD / "amdsmi.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, "amdsmi", module)
    monkeypatch.setenv("FAKE_GPUS", str(tmp_path))
    monkeypatch.setenv("FAKE_COUNT", "4")
    return module


@pytest.mark.parametrize(
    ("environ", "cards"),
    [
        ({}, {"0": 0, "1": 1, "2": 2, "3": 3}),
        ({"HIP_VISIBLE_DEVICES": "3,1,9"}, {"3": 3, "1": 1}),
        ({"CUDA_VISIBLE_DEVICES": "2"}, {"2": 2}),
        ({"ROCR_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "2,3"}, {"0": 2, "1": 3}),
        ({"ROCR_VISIBLE_DEVICES": "1,GPU-a3", "HIP_VISIBLE_DEVICES": "1"}, {"1": 3}),
        ({"HIP_VISIBLE_DEVICES": ""}, {}),
    ],
)
def test_each_amd_id_reads_the_card_that_hip_opens(smi, environ, cards):
    for card in range(4):
        smi.cards.allocate(card + 1, gpu=card)
    readings = {id: device.read() for id, device in amd.scan(environ).devices.items()}
    assert {id: reading.used // GIB - 1 for id, reading in readings.items()} == cards
    assert all(reading.by_pid == {os.getpid(): reading.used} for reading in readings.values())


def test_an_amd_smi_without_hip_ids_is_read_in_its_own_order(smi):
    del smi.amdsmi_get_gpu_enumeration_info
    smi.cards.allocate(5, gpu=3)
    assert amd.scan({}).devices["0"].read().used == 5 * GIB


def test_the_doctor_reports_a_lost_and_a_busy_amd_gpu(smi):
    smi.cards.fail(1)
    smi.cards.allocate(9, gpu=2)
    lost, free, busy, _ = check_gpus(LocalMachine.detect())
    assert lost.text == "GPU 1 does not answer (Error code: 12 | AMDSMI_STATUS_IO - I/O Error)"
    assert "amd-smi" in lost.advice
    assert free.text == "GPU 0: AMD Instinct MI300X, 80 GiB, free"
    assert f"9 GiB held by pid {os.getpid()}" in busy.text and "HIP_VISIBLE_DEVICES" in busy.advice


def test_an_amdsmi_without_its_library_prints_nothing(tmp_path, monkeypatch, capsys):
    (tmp_path / "amdsmi.py").write_text("print('Unable to find libamd_smi.so'); raise KeyError")
    monkeypatch.syspath_prepend(tmp_path)
    assert (amd.scan({}).devices, capsys.readouterr().out) == (None, "")


@pytest.mark.ray
def test_a_leak_on_an_amd_gpu_is_blamed_and_the_next_cell_waits_for_the_memory(workplace):
    (workplace.path / "gpus").mkdir()
    workplace.write("cells.py", AMD_CELLS)
    workplace.write(
        "suites/s.yaml",
        """
        set: {function: 'cells:run', resources: {gpus: 1, cpus: 0.1}}
        cases:
          leaks: {set: {vars.leaks: true, estimate: 100}}
          clean: {set: {vars.leaks: false, estimate: 1}}
        """,
    )
    env = {"PYTHONPATH": str(FAKE_AMD), "FAKE_GPUS": str(workplace.path / "gpus"), "FAKE_COUNT": "3"}
    run = workplace.run("suite=s", "leaks=fail", env={**env, "HIP_VISIBLE_DEVICES": "1"})

    assert run.verdicts == {"leaks": "failed", "clean": "passed"}, run.output
    assert run.results["device"] == "rocm"
    assert "held 70 GiB of GPU memory" in json.dumps(run.cells["leaks"])
    assert [attempt["metrics"]["peak_gpu_memory"] for attempt in run.cells["clean"]["attempts"]] == [70 * GIB]


@pytest.mark.parametrize(
    ("mask", "shown", "ids"), [(None, 2, ["0", "1"]), ("", 2, ["0", "1"]), ("3", 1, ["3"])]
)
def test_intel_gpus_have_the_numbers_of_the_mask(monkeypatch, mask, shown, ids):
    card = SimpleNamespace(name="Intel(R) Data Center GPU Max 1550", global_mem_size=64 * GIB)
    dpctl = SimpleNamespace(get_devices=lambda backend, device_type: [card] * shown)
    monkeypatch.setitem(sys.modules, "dpctl", dpctl)
    devices = intel.scan({} if mask is None else {"ZE_AFFINITY_MASK": mask}).devices
    assert {id: device.gpu.memory for id, device in devices.items()} == dict.fromkeys(ids, 64 * GIB)


def test_ascend_npus_count_from_zero_and_are_locked_by_their_files(monkeypatch, tmp_path):
    for name in ("davinci10", "davinci4", "davinci_manager"):
        (tmp_path / name).touch()
    monkeypatch.setattr(ascend, "_DEVICE_FILES", tmp_path)
    monkeypatch.setitem(sys.modules, "acl", SimpleNamespace(get_soc_name=lambda: "Ascend910B3"))
    machine = LocalMachine.detect()
    assert machine.device == "npu"
    assert {id: device.uuid for id, device in machine.devices.items()} == {"0": "davinci4", "1": "davinci10"}

    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1,5")
    absent, present = check_gpus(LocalMachine.detect())
    assert absent.text == "ASCEND_RT_VISIBLE_DEVICES names GPUs that are not here: 5"
    assert (present.state, present.text) == ("ok", "GPU 1: Ascend910B3")


def test_gaudi_hpus_go_by_module_id_and_need_their_device_file(monkeypatch, tmp_path):
    (tmp_path / "dev").mkdir()
    for index, module in enumerate([5, 4, 7]):
        attributes = tmp_path / f"sys/accel{index}/device"
        attributes.mkdir(parents=True)
        (attributes / "module_id").write_text(f"{module}\n")
        (attributes / "device_type").write_text("GAUDI2\n")
    for name in ("accel0", "accel1", "accel_controlD0", "accel8"):
        (tmp_path / "dev" / name).touch()
    monkeypatch.setattr(gaudi, "_DEVICE_FILES", tmp_path / "dev")
    monkeypatch.setattr(gaudi, "_SYSFS", tmp_path / "sys")
    assert [(id, card.gpu.name) for id, card in gaudi.scan({}).devices.items()] == [
        ("4", "GAUDI2"),
        ("5", "GAUDI2"),
    ]
    assert list(gaudi.scan({"HABANA_VISIBLE_MODULES": "5,7"}).devices) == ["5"]


def test_another_vendors_variables_do_not_make_a_device(monkeypatch):
    """SLURM sets all of these for any GPU."""
    for name in ("ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "HIP_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "0")
    assert LocalMachine.detect().device == "cuda"


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("rocm", {"HIP_VISIBLE_DEVICES": "10,2", "CUDA_VISIBLE_DEVICES": "10,2"}),
        ("xpu", {"ZE_AFFINITY_MASK": "10,2", "CUDA_VISIBLE_DEVICES": ""}),
        ("hpu", {"HABANA_VISIBLE_MODULES": "10,2"}),
        (
            "tpu",
            {"TPU_VISIBLE_CHIPS": "10,2", "TPU_CHIPS_PER_HOST_BOUNDS": "1,2,1", "TPU_HOST_BOUNDS": "1,1,1"},
        ),
    ],
)
def test_a_replica_sees_only_its_own_devices(device, expected):
    attempt = visibility_variables(device, ["0", "1", "10", "2"])
    assert replica_variables(attempt, 1, 2, 2).items() >= expected.items()


def test_ascend_ids_ascend():
    assert visibility_variables("npu", ["10", "2"])["ASCEND_RT_VISIBLE_DEVICES"] == "2,10"


@pytest.mark.parametrize(("device", "warm"), [("rocm", True), ("hpu", False)])
def test_an_engine_is_forked_only_where_its_imports_cannot_open_the_device(device, warm):
    assert can_start_warm({"driver": "vllm", "device": device}) is warm
    assert can_start_warm({"driver": "python", "device": device})


def test_a_plan_takes_declared_tpus_whole_and_in_counts_that_they_allow(workplace):
    workplace.write(
        "suites/s.yaml",
        "{set: {command: ['true'], resources.gpu_memory: 1GiB}, matrix: {resources.gpus: [2, 3]}}",
    )
    env = {"TPU_VISIBLE_CHIPS": "4,5,6,7", "TPU_ACCELERATOR_TYPE": "v6e-8"}
    assert "1 node with 4 TPUs (TPU v6e-8)" in workplace.run("plan", "suite=s", env=env).output
    plan = json.loads(workplace.run("plan", "suite=s", "--json", env=env).output)
    two, three = plan["cells"]
    assert (two["gpus"], two["resources"]["gpu_memory"]) == (["4", "5"], None)
    assert "only 1, 2, 4, 8 can be used together" in three["skip"]
    assert any("device=tpu is never shared" in remark for remark in plan["remarks"])


def test_a_suite_cannot_set_the_visibility_variable_of_its_device(workplace):
    workplace.write("suites/s.yaml", "set: {command: ['true'], env.HIP_VISIBLE_DEVICES: '0'}")
    run = workplace.run("plan", "suite=s", "device=rocm")
    assert run.code == 2 and "s.yaml:1" in run.output and "set resources.gpus instead" in run.output


def test_check_finds_the_cells_of_a_rule_for_another_device(workplace):
    rule = "{issue: 'a/b#1', reason: Broken., when: {device: rocm}, action: skip}"
    workplace.write("suites/s.yaml", f"{{set: {{command: ['true']}}, known_issues: {{amd: {rule}}}}}")
    run = workplace.run("check")
    assert run.code == 0 and "no cell" not in run.output, run.output
