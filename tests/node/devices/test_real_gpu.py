"""GPU memory leaks on a real NVIDIA GPU."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from matrixrun.node.devices.nvidia import find_gpus

pytestmark = [pytest.mark.engine, pytest.mark.skipif(not find_gpus(None), reason="needs an NVIDIA GPU")]

TESTS = """
    import subprocess, sys
    from pathlib import Path

    TAKE = "import torch; x = torch.empty(int(0.7 * torch.cuda.mem_get_info()[1] / 4), device=0)"

    def test_a_leaks():
        code = f"{TAKE}; print(flush=True); import time; time.sleep(600)"
        command = [sys.executable, "-c", code]
        holder = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
        Path("holder").write_text(str(holder.pid))
        assert holder.stdout.readline()

    def test_b_needs_the_memory():
        exec(TAKE)
    """


def test_a_leak_that_fails_the_next_test_under_pytest_is_blamed_on_the_leaker(workplace):
    workplace.write("test_gpu.py", TESTS)
    workplace.write("suites/s.yaml", "set: {driver: pytest, pytest.tests: [test_gpu.py], resources.gpus: 1}")
    run = workplace.run("suite=s", "cluster.gpus=1")
    print(run.output)
    (leaker,), (victim,) = (cell["attempts"] for _, cell in sorted(run.cells.items()))
    assert run.code == 0 and leaker["end"] <= victim["start"]
    assert (["GPU memory" in leak["detail"] for leak in leaker["leaks"]], victim["leaks"]) == ([True], [])

    (workplace.path / "holder").unlink()
    try:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "test_gpu.py"]
        plain = subprocess.run(command, cwd=workplace.path, capture_output=True, text=True, check=False)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.kill(int((workplace.path / "holder").read_text()), signal.SIGKILL)
    print(plain.stdout)
    assert "FAILED test_gpu.py::test_b" in plain.stdout and "OutOfMemoryError" in plain.stdout
    assert "1 failed, 1 passed" in plain.stdout
