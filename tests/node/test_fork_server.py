"""What a fork server passes on to its forks."""

import os
import subprocess
import sys

import pytest

_RESET_TIME = "import os; os.utime(os.path.dirname(__file__), (1, 1))"


def test_it_imports_no_module_with_a_hook_that_runs_at_every_fork():
    # The server needs ctypes, which imports threading from Python 3.13 on.
    code = "import ctypes, sys; old = {*sys.modules}; import matrixrun.node.fork_server"
    code += "; print(*{*sys.modules} - old)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "matrixrun.node.supervisor" in modules
    assert not {"logging", "random", "threading"}.intersection(modules)


@pytest.mark.ray
def test_a_cell_finds_a_module_that_was_written_after_the_server_listed_its_folder(workplace):
    # With the folder's time unchanged, as on a file system with coarse times, Python trusts its old list.
    workplace.write("code/cell.py", "def run(config):\n    import late\n")
    workplace.write("code/early.py", "open(__file__.replace('early', 'late'), 'w').close()\n" + _RESET_TIME)
    os.utime(workplace.path / "code", (1, 1))
    outcome = workplace.run(
        "function=cell:run", "environment.paths=[code]", "environment.preload=[early]", "retry.attempts=1"
    )
    assert outcome.verdicts == {"default": "passed"}
