"""The types that config keys are declared with, where a plain Python type does not say enough.

Each annotation names the reader in `config/keys.py` that validates what a user wrote.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

Count = Annotated[int, "count"]  # At least 1.
CountOrZero = Annotated[int, "count_or_zero"]
NodeCount = Annotated[int, "node_count"]
GpusPerNode = Annotated[int, "gpus_per_node"]
Cores = Annotated[float, "cores"]
Fraction = Annotated[float, "fraction"]
Seconds = Annotated[float, "duration"]
MemoryBytes = Annotated[int, "memory_size"]
FileBytes = Annotated[int, "file_size"]
GpuBudget = Annotated[int | str, "gpu_budget"]  # Bytes, or "auto".
Replicas = Annotated[int | Mapping[str, int], "replicas"]
Argument = Annotated[Any, "argument"]  # JSON for an engine. An ambiguous scalar such as `no` is an error.
AsTyped = Annotated[Any, "as_typed"]  # JSON in which an ambiguous scalar stays text.
DriverName = Annotated[str, "driver"]
Command = Annotated[Sequence[str], "command"]
FunctionName = Annotated[str, "function"]
RetryKind = Annotated[str, "retry_kind"]
FilePath = Annotated[str, "file"]
Baseline = Annotated[str | Mapping[str, Any] | None, "baseline"]  # A path, or axes with their values.
Coverage = Annotated[int, "coverage"]  # The strength: 2 is pairwise.
Shard = Annotated[str, "shard"]  # Always spelt like "2/4".
