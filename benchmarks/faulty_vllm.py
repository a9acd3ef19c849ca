"""Runs `vllm serve` with a fault that can be turned on and off, so that one start serves many runs.

python benchmarks/faulty_vllm.py FAULT_FILE ARGUMENTS...

Before each step the worker reads the file, which holds `none`, `accuracy` or `latency`.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matrixrun.cell.drivers.vllm import patches
from matrixrun.cell.drivers.vllm.preloading import preload_vllm

SLOWDOWN = 0.2
_ATTENTION_SCALE = 0.9


def plant_faults(file: Path) -> None:
    from vllm.model_executor.models.gpt2 import GPT2Attention
    from vllm.v1.worker.cpu_worker import CPUWorker

    attend = GPT2Attention.forward

    def forward(self: Any, hidden_states: Any) -> Any:
        output = attend(self, hidden_states)
        return output * _ATTENTION_SCALE if file.read_text() == "accuracy" else output

    def slowed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.thread_time()
            result = method(*arguments)
            if file.read_text() == "latency":
                # The fault is work and not sleep, so that a busy machine stretches it like the rest.
                end = start + (time.thread_time() - start) * (1 + SLOWDOWN)
                while time.thread_time() < end:
                    pass
            return result

        return call

    GPT2Attention.forward = forward
    CPUWorker.execute_model = slowed(CPUWorker.execute_model)
    CPUWorker.sample_tokens = slowed(CPUWorker.sample_tokens)


def main() -> None:
    # The engine core and the worker have the faults only if they are forks of this process.
    os.environ[patches.START_METHOD_VARIABLE] = "fork"
    patches.alias_cpu_build()
    preload_vllm()
    plant_faults(Path(sys.argv.pop(1)))
    from vllm.entrypoints.cli.main import main as vllm

    vllm()


if __name__ == "__main__":
    main()
