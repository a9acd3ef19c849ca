"""A vLLM worker with a planted fault, for the suite `long_batches`. Only an engine imports this."""

from typing import Any

from vllm.platforms import current_platform

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker


class CountingWorker(Worker):  # type: ignore[misc]
    """Counts its steps by size, with one slot too few. Only a step that is full reaches the missing one."""

    steps_by_size: list[int] | None = None

    def compile_or_warm_up_model(self) -> Any:
        result = super().compile_or_warm_up_model()
        self.steps_by_size = [0] * self.scheduler_config.max_num_batched_tokens
        return result

    def execute_model(self, scheduler_output: Any) -> Any:
        if self.steps_by_size is not None:
            self.steps_by_size[scheduler_output.total_num_scheduled_tokens] += 1
        return super().execute_model(scheduler_output)
