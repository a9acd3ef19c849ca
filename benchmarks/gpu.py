"""Times 24 transformers cells of mixed memory on one real GPU, against pytest."""

import sys
import tempfile
from pathlib import Path

from measuring import MATRIXRUN, Row, pytest_command, speedup_row, wall_time, write_configs

from matrixrun.node.devices.host import cores
from matrixrun.node.devices.nvidia import find_gpus

# As in real suites, small models are the most common. The largest takes half of an 80 GB card.
_SUITE = """
defaults: [transformers, _self_]
set: {cluster.gpus: 1, history: null}
matrix:
  engine.attn_implementation: [eager]
  vars.size: [300m, 1b, 3b, 7b, 18b]
  engine.seed: [1, 2, 3, 4, 5, 6, 7, 8]
exclude:
  - {vars.size: 1b, engine.seed: ">6"}
  - {vars.size: 3b, engine.seed: ">4"}
  - {vars.size: [7b, 18b], engine.seed: ">3"}
adjust:
  - when: {vars.size: 18b}
    set:
      engine.config: {hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 84}
      model: {head_dim: 128, layers: 84, weights: 34.6GiB}
      resources.gpu_memory: 39GiB
"""
# The peer runs the driver's own code with no memory cap, and frees the GPU memory after each test.
_PEER = """
import gc, json, pathlib, pytest
from matrixrun.cell.driver import driver_of

CONFIGS = json.loads(pathlib.Path("cells.json").read_text())

@pytest.mark.parametrize("n", range(len(CONFIGS)))
def test_cell(n, tmp_path, monkeypatch):
    import torch
    monkeypatch.setenv("MATRIXRUN_OUT", str(tmp_path))
    config = {**CONFIGS[n], "resources": {**CONFIGS[n]["resources"], "gpu_memory": None}}
    try:
        assert driver_of(config).run(config)["tokens_per_second"] > 0
    finally:
        gc.collect()
        torch.cuda.empty_cache()
"""
_CELLS = 24
_WORK = f"{_CELLS} transformers cells on one GPU"


def measure(quick: bool) -> list[Row]:
    if not find_gpus(None):
        print("Not measured: this machine has no NVIDIA GPU.", file=sys.stderr)
        return []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "suites").mkdir()
        (folder / "suites/mixed.yaml").write_text(_SUITE)
        (folder / "test_peer.py").write_text(_PEER)
        write_configs(folder, "suite=mixed")

        def xdist(workers: int) -> float | None:
            """Return the time with this many workers, or None if they ran out of memory."""
            try:
                return wall_time(pytest_command("-x", "-p", "xdist", f"-n{workers}", "test_peer.py"), folder)
            except RuntimeError as error:
                if "out of memory" not in str(error):
                    raise
                return None

        peers: dict[int, list[float]] = {}
        for workers in range(2, int(cores()) + 1):
            elapsed = xdist(workers)
            print(f"  xdist -n{workers}: {elapsed}", file=sys.stderr, flush=True)
            if elapsed is None:
                break
            peers[workers] = [elapsed]
        # Whether large tests overlap is partly chance, so a count that passed once may fail later.
        times: dict[str, list[float]] = {"matrixrun": []}
        for _ in range(1 if quick else 3):
            times["matrixrun"].append(wall_time([*MATRIXRUN, "suite=mixed"], folder))
            while (elapsed := xdist(workers := max(peers, default=1))) is None:
                del peers[workers]
            times["xdist"] = peers[workers] = [*peers.get(workers, ()), elapsed]
            print(f"  -n{workers}: {times}", file=sys.stderr, flush=True)
        against = f"xdist at `-n{workers}`, the highest that passes"
        rows = [speedup_row(_WORK, against, 1.5, times["matrixrun"], times["xdist"])]
        if not quick:
            per_test = [
                wall_time(pytest_command(f"test_peer.py::test_cell[{n}]"), folder) for n in range(_CELLS)
            ]
            rows.insert(
                0, speedup_row(_WORK, "a process per test, in turn", 8, times["matrixrun"], [sum(per_test)])
            )
        return rows
