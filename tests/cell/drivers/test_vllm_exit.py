"""vLLM's processes freeze their heap at exit, however they were started."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.engine

# The spawned process loads plugins as vLLM's engine core and workers do.
SCRIPT = """
import gc, multiprocessing, sys
from matrixrun.cell.drivers.vllm import patches

def worker(pipe, method):
    if method == "spawn":
        from vllm.plugins import load_general_plugins
        load_general_plugins()
    for _ in range(2):
        pipe.recv()
        gc.unfreeze()
        pipe.send(gc.get_freeze_count() > 0)

if __name__ == "__main__":
    skip_garbage_collection = patches.install_fast_exit()
    context = multiprocessing.get_context(sys.argv[1])
    parent_end, child_end = context.Pipe()
    context.Process(target=worker, args=(child_end, sys.argv[1])).start()
    child_end.close()
    for step in (lambda: None, skip_garbage_collection):
        step()
        parent_end.send(None)
        print("frozen:", parent_end.recv())
"""


@pytest.mark.parametrize(
    ("method", "variables"), [("fork", {}), ("spawn", {}), ("spawn", {"VLLM_PLUGINS": "another"})]
)
def test_unfreezing_works_until_the_engine_is_stopped(tmp_path, method, variables):
    (tmp_path / "engine.py").write_text(SCRIPT)
    env = {**os.environ, **variables, "TMPDIR": str(tmp_path), "VLLM_NO_USAGE_STATS": "1"}
    done = subprocess.run(
        [sys.executable, tmp_path / "engine.py", method], env=env, capture_output=True, text=True
    )
    lines = [line for line in done.stdout.splitlines() if line.startswith("frozen:")]
    assert lines == ["frozen: False", "frozen: True"], done.stderr
