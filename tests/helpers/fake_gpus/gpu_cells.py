import os
import subprocess
import sys
import time
from pathlib import Path

from pynvml import GIB, allocate, fail, nvmlDeviceGetMemoryInfo


def run(config):
    globals()[config["vars"]["do"]]()


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.02)


def leaks():
    holder = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    allocate(70, linger=2, pid=holder.pid)


def dirties():
    allocate(70, linger=3600)
    time.sleep(0.6)


def needs_most():
    allocate(60)
    time.sleep(0.6)


def meets_a_foreign_process():
    if os.environ["MATRIXRUN_ATTEMPT"] == "1":
        Path("started").touch()
        wait_for("filled")
    allocate(60)


def stays():
    allocate(30)
    Path("staying").touch()
    wait_for("leave")


def outgrows_its_budget():
    wait_for("staying")
    try:
        allocate(60)
    finally:
        Path("leave").touch()


def hogs():
    wait_for("waiting")
    allocate(70)
    Path("hogging").touch()
    wait_for("leave")


def keeps_its_budget():
    Path("waiting").touch()
    wait_for("hogging")
    allocate(20)


def hogs_too():
    allocate(8)
    Path("waiting").touch()
    wait_for("hogging")
    time.sleep(0.6)
    try:
        allocate(20)
    finally:
        Path("leave").touch()


def waits_beside_a_foreign_process():
    Path("started").touch()
    wait_for("filled")
    time.sleep(0.6)


def starts_like_vllm():
    if os.environ["MATRIXRUN_ATTEMPT"] == "1":
        Path("started").touch()
        wait_for("filled")
    memory = nvmlDeviceGetMemoryInfo(0)
    free = (memory.total - memory.used) / GIB - 0.5  # What is left after its CUDA context.
    if free < 73.6:
        raise ValueError(
            f"Free memory on device cuda:0 ({free}/80.0 GiB) on startup is less than desired GPU memory"
            " utilization (0.92, 73.6 GiB)."
        )


def loses_its_gpu():
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    if os.environ["MATRIXRUN_ATTEMPT"] == "1":
        fail(os.environ["CUDA_VISIBLE_DEVICES"])
        raise RuntimeError("CUDA error: unspecified launch failure")
