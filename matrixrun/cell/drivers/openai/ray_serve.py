"""The program that `server=ray_serve` runs: Ray Serve LLM, on a Ray instance that belongs to the cell.

`serve run` would join any Ray that it finds, and takes its port only from a file.
"""

import json
import signal
import sys
from pathlib import Path
from typing import Any

from matrixrun.cell import channel, private_ray
from matrixrun.cell.drivers.openai.server import HOST
from matrixrun.core.config import CellConfig

_SERVE_CPUS = 8  # Logical cores for Serve's controller, proxy and ingress replicas.


def llm_config(config: CellConfig, engine: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of Ray's `LLMConfig`."""
    parallel = {"tensor_parallel_size": config.parallel.tp, "pipeline_parallel_size": config.parallel.pp}
    return {
        "model_loading_config": {"model_id": config.model.id, "model_source": config.model.id},
        "engine_kwargs": {**parallel, **engine},
        **({"accelerator_config": {"kind": "cpu"}} if config.device == "cpu" else {}),
    }


def main(port: str, engine_file: str) -> None:
    config = CellConfig(channel.read_config())
    arguments = {"llm_configs": [llm_config(config, json.loads(Path(engine_file).read_bytes()))]}
    with private_ray.start(
        cpus=config.parallel.world_size + _SERVE_CPUS, store_bytes=private_ray.MIN_STORE_BYTES
    ):
        import ray
        from ray import serve
        from ray.serve.llm import build_openai_app

        ray.init()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        serve.start(http_options={"host": HOST, "port": int(port)})
        serve.run(build_openai_app(arguments))
        while True:
            signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
