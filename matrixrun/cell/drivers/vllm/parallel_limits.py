"""Finds the parallel layouts that vLLM would refuse, so that planning can skip their cells.

The limits are those of vLLM's `ParallelConfig` and `ModelConfig`. One that depends on the model applies only
if the model's config was read.
"""

from matrixrun.cell import private_ray
from matrixrun.cell.sizing import ranks
from matrixrun.cell.sizing.shape import is_dense, known_shape
from matrixrun.core.config import CellConfig

_DCP = "engine.decode_context_parallel_size"


def why_refused(config: CellConfig) -> str | None:
    """Return why vLLM would refuse the cell under any driver, or None if no reason is known."""
    return _why_no_expert_parallel(config) or _why_no_context_parallel(config)


def why_no_offline_data_parallel(config: CellConfig) -> str | None:
    if config.parallel.dp == 1:
        return None
    if is_dense(config.model):
        return (
            "vLLM's offline engine has data parallelism only for a mixture of experts, and this model is"
            " dense: use the driver vllm_serve, or parallel.replicas"
        )
    return why_not_on_ray_backend(config)


def why_not_on_ray_backend(config: CellConfig) -> str | None:
    """Return a reason if the cell asks Ray to place data parallel ranks that its driver has placed."""
    if config.parallel.dp > 1 and (name := private_ray.backend_argument(config)):
        return f"the driver {config.driver} cannot run parallel.dp with engine.{name}=ray"
    return None


def _why_no_expert_parallel(config: CellConfig) -> str | None:
    engine = config.engine
    if engine.get("enable_expert_parallel") and is_dense(config.model):
        return "engine.enable_expert_parallel needs a mixture of experts, and this model is dense"
    if not engine.get("enable_eplb"):
        return None
    if config.device not in ("cuda", "rocm", "xpu"):
        return f"engine.enable_eplb needs the device cuda, rocm or xpu, and this run has {config.device}"
    if not engine.get("enable_expert_parallel"):
        return "engine.enable_eplb needs engine.enable_expert_parallel"
    if ranks.expert_ranks(config) == 1:
        return "engine.enable_eplb balances experts between ranks, so it needs tp or dp above 1"
    return None


def _why_no_context_parallel(config: CellConfig) -> str | None:
    pcp, dcp = ranks.prefill_context_size(config), ranks.decode_context_size(config)
    if pcp == dcp == 1:
        return None
    tp = config.parallel.tp
    if pcp == 1 and tp % dcp:
        return f"tp={tp} is not divisible by {_DCP}={dcp}"
    if pcp > 1 and dcp not in (1, pcp, tp * pcp):
        sizes = " or ".join(map(str, sorted({1, pcp, tp * pcp})))
        return f"with tp={tp} and engine.prefill_context_parallel_size={pcp}, {_DCP} must be {sizes}"
    # Latent attention has backends of its own, and no KV heads that would limit the split.
    if (shape := known_shape(config.model)) is None or shape.latent:
        return None
    if config.device == "cpu":
        return "vLLM's attention on a CPU has no context parallelism"
    return _why_too_few_heads(config, dcp) if dcp > 1 else None


def _why_too_few_heads(config: CellConfig, dcp: int) -> str | None:
    """Decode context parallelism splits the tokens among the ranks that have copies of one KV head."""
    heads, kv_heads, tp = config.model.heads, config.model.kv_heads, config.parallel.tp
    if not (heads and kv_heads):
        return None
    if tp // kv_heads < dcp:
        return f"{_DCP}={dcp} needs a tp of at least {dcp * kv_heads} for the model's {kv_heads} KV heads"
    if (group := heads // kv_heads) % dcp:
        return f"the model's {group} query heads for each KV head are not divisible by {_DCP}={dcp}"
    return None
