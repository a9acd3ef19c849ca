"""Reports the model sizes that a plan could not determine, and the effect on the plan."""

from collections import Counter
from collections.abc import Mapping, Sequence

from matrixrun.cell.driver import loads_model
from matrixrun.cell.sizing import gpu_budget
from matrixrun.core.accelerators import accelerator
from matrixrun.core.config import CellConfig
from matrixrun.core.machine import Node
from matrixrun.core.plural import plural
from matrixrun.core.units import format_size
from matrixrun.scheduler.demand import Demand, needs_whole_gpus

_CHECKED_SIZES = ("heads", "layers", "weights")


class Unknowns:
    """Counts the cells that a missing size affects, so that it is reported once for each model."""

    def __init__(self, read_errors: Mapping[str, str], nodes: Sequence[Node]) -> None:
        self._read_errors = read_errors  # Why a model's config could not be read, by model id.
        self._nodes = nodes
        self._whole_gpus: Counter[tuple[str, str]] = Counter()
        self._unchecked: Counter[tuple[str, str]] = Counter()
        self._guessed: Counter[str] = Counter()
        self._unmonitored: Counter[str] = Counter()

    def add(self, config: CellConfig, demand: Demand) -> None:
        """Record a cell that is going to run with this demand."""
        if demand.gpus and config.resources.gpu_memory and not accelerator(config.device).is_monitored:
            self._unmonitored[config.device] += 1
        if not loads_model(config) or not (name := config.model.id):
            return
        is_auto = demand.gpus and config.resources.gpu_memory == "auto"
        if is_auto and demand.gpu_memory is None and not needs_whole_gpus(config):
            self._whole_gpus[name, self._why_no_budget(config)] += 1
        elif missing := [f"model.{size}" for size in _CHECKED_SIZES if getattr(config.model, size) is None]:
            self._unchecked[name, ", ".join(missing)] += 1
        elif is_auto and demand.gpu_memory and not config.model.raw.get("shape"):
            self._guessed[name] += 1

    def warnings(self) -> list[str]:
        """Return a message for each model or device whose cells cannot share GPUs as the suite asks."""
        unmonitored = [
            f"resources.gpu_memory is set for {plural(count, 'cell')}, but device={device} is never shared,"
            " because its memory use cannot be read."
            for device, count in self._unmonitored.items()
        ]
        return unmonitored + [
            f"resources.gpu_memory=auto takes whole GPUs for {plural(count, 'cell')} of {name}: {why}"
            for (name, why), count in self._whole_gpus.items()
        ]

    def notices(self) -> list[str]:
        """Return a message for each model whose missing sizes only make the plan less certain."""
        unchecked = [
            f"The fit of {plural(count, 'cell')} of {name} was not fully checked. Not known: {missing}."
            + self._describe_read_error(name)
            for (name, missing), count in self._unchecked.items()
        ]
        guessed = [
            f"The GPU budget of {plural(count, 'cell')} of {name} assumes a Llama's shape and no encoder."
            + self._describe_read_error(name)
            for name, count in self._guessed.items()
        ]
        return [*unchecked, *guessed]

    def _why_no_budget(self, config: CellConfig) -> str:
        if missing := gpu_budget.unknowns(config):
            names = (config.model.id, gpu_budget.draft_model(config))
            errors = "".join(self._describe_read_error(name) for name in dict.fromkeys(names) if name)
            return f"it does not know {', '.join(missing)}.{errors} State what is missing, or a budget."
        budget = gpu_budget.gpu_budget(config, [gpu for node in self._nodes for gpu in node.gpus[:1]]) or 0
        return (
            f"its estimate of {format_size(budget)} is more than a card has. "
            "A lower engine.max_model_len may help."
        )

    def _describe_read_error(self, name: str) -> str:
        error = self._read_errors.get(name)
        return f" The config of {name} was not read: {error}." if error else ""
