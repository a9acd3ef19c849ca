"""Runs `vllm serve` with a planted fault that each request chooses, so that one start serves many runs.

python benchmarks/faulty_vllm.py serve ARGUMENTS...

A path such as /latency/v1/completions turns that fault on for the whole engine, until the next request.
"""

import multiprocessing
import os
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from matrixrun.cell.drivers.vllm import patches
from matrixrun.cell.drivers.vllm.preloading import preload_vllm

SLOWDOWN = 0.2
ATTENTION_SCALE = 0.9
_FAULTS = ("none", "accuracy", "latency")
_fault = multiprocessing.RawArray("c", 16)  # The server writes it, and the worker reads it.


@dataclass
class FaultChooser:
    """An ASGI middleware that takes the fault's name off the path."""

    app: Callable[..., Awaitable[None]]

    async def __call__(self, scope: dict[str, Any], *channels: Any) -> None:
        name, _, rest = scope.get("path", "").lstrip("/").partition("/")
        if name in _FAULTS:
            _fault.value, scope = name.encode(), {**scope, "path": f"/{rest}"}
        await self.app(scope, *channels)


def plant_faults() -> None:
    from vllm.model_executor.models.gpt2 import GPT2Attention
    from vllm.v1.worker.cpu_worker import CPUWorker

    attend = GPT2Attention.forward

    def forward(self: Any, hidden_states: Any) -> Any:
        output = attend(self, hidden_states)
        return output * ATTENTION_SCALE if _fault.value == b"accuracy" else output

    def slowed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.thread_time()
            result = method(*arguments)
            if _fault.value == b"latency":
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
    plant_faults()
    sys.argv += ["--middleware", f"{__name__}.{FaultChooser.__name__}"]
    from vllm.entrypoints.cli.main import main as vllm

    vllm()


if __name__ == "__main__":
    main()
