"""Runs a workload on vLLM's offline engine."""

from matrixrun.cell.driver import Config, Driver


class Vllm(Driver):
    def requires(self, config: Config) -> tuple[str, ...]:
        return ("vllm",)
