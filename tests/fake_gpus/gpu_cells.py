import os
import subprocess
import sys
import time
from pathlib import Path

from pynvml import allocate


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


def meets_a_stranger():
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
