"""The driver that runs a workload on transformers, as a reference for answers or in place of vLLM."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from matrixrun.cell import hub
from matrixrun.cell.driver import Config, Failed, Metrics
from matrixrun.cell.drivers.transformers import engines, tool_calls
from matrixrun.cell.drivers.transformers.vllm_arguments import is_vllm_only, misspelt_as
from matrixrun.cell.drivers.vllm.tool_calls import require_parser
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.model_driver import Engine, ModelDriver, import_available
from matrixrun.cell.sizing import gpu_budget
from matrixrun.cell.workload.rows import POOLING, load_batches
from matrixrun.cell.workload.sending import split_by_sampling
from matrixrun.core.config import CellConfig

# transformers imports these only once they are used.
_MODULES = (
    "transformers.generation.utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)
_DRIVER_ARGUMENTS = (
    "config",
    "dtype",
    "seed",
    "load_format",
    "hf_overrides",
    "mm_processor_kwargs",
    "max_num_seqs",
    "revision",
    "tokenizer",
    "tool_call_parser",
)
_TASK_CLASSES = {"embed": "AutoModel", "classify": "AutoModelForSequenceClassification"}


class Transformers(ModelDriver):
    required_key = "model.id"
    single_device = True
    memory_model = "torch"
    weight_patterns = ("*.safetensors", "*.bin")
    supports = ("n", "prompt_logprobs", "share_engine")

    def validate(self, config: Config) -> None:
        cell = CellConfig(config)
        inline, task = cell.engine.get("config"), cell.workload.task
        if inline is not None and not (isinstance(inline, dict) and "model_type" in inline):
            raise WorkloadError("engine.config", "it must be a mapping with a model_type, such as llama")
        for name in cell.engine:
            if meant := misspelt_as(name):
                raise WorkloadError(f"engine.{name}", "there is no such argument", name, [meant])
        known = () if task in POOLING else engines.SAMPLING_PARAMETERS
        for batch in chain.from_iterable(map(split_by_sampling, load_batches(cell.workload))):
            for name in batch.sampling:
                if name not in known:
                    problem = f"the driver transformers has no sampling parameter {name!r} for {task}"
                    raise WorkloadError("workload.sampling", problem, name, known)
            require_parser(batch.sampling, cell.engine, "transformers")
            if batch.sampling.get("tools") and cell.engine["tool_call_parser"] != tool_calls.PARSER:
                problem = f"the driver transformers has only the parser {tool_calls.PARSER}"
                raise WorkloadError("engine.tool_call_parser", problem)
            if batch.sampling.get("n", 1) > 1 and not batch.sampling["temperature"]:
                problem = "transformers needs a temperature above 0 for several answers"
                raise WorkloadError("workload.sampling.n", problem)
            if any(row.adapter for row in batch.rows):
                raise WorkloadError("workload.data", "the driver transformers applies no adapters")
            if not _has_tokenizer(cell) and not all(row.tokens for row in batch.rows):
                problem = "a model from engine.config reads no text: use {generator: tokens}, or set"
                raise WorkloadError("workload.data", f"{problem} engine.tokenizer")

    def requires(self, config: Config) -> tuple[str, ...]:
        return ("torch", "transformers")

    def variables(self, config: Config) -> dict[str, str]:
        return {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

    def preload(self, config: Config) -> None:
        import torch

        import_available(_MODULES)
        if torch.cuda.is_initialized():
            raise RuntimeError(
                "importing transformers initialised CUDA, which a fork cannot use: set start=cold"
            )

    @contextmanager
    def engine(self, config: Config) -> Iterator[Engine]:
        import torch

        cell = CellConfig(config)
        device = _configure_torch(cell)
        torch.manual_seed(cell.engine.get("seed") or 0)
        paths = hub.local_paths(cell)
        model = _load_model(cell, paths["model"], device).eval()
        tokenizer = _load_tokenizer(cell, paths.get("tokenizer", paths["model"]), model)
        if device == "cuda":
            torch.cuda.synchronize()
        engine_type = engines.PoolingEngine if cell.workload.task in POOLING else engines.GenerationEngine
        with torch.inference_mode():
            yield engine_type(model, tokenizer, cell.engine)

    def reuse_engine(self, engine: Engine, config: Config) -> Engine:
        import torch

        torch.manual_seed(CellConfig(config).engine.get("seed") or 0)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        return engine

    def measure(self) -> Metrics:
        import torch

        return {"peak_gpu_memory": torch.cuda.max_memory_reserved()} if torch.cuda.is_initialized() else {}


def _configure_torch(config: CellConfig) -> str:
    """Limit torch to the cores and GPU memory that were allocated to the cell. Return the device."""
    import torch

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(math.ceil((config.resources.cpus or 1) / config.parallel.max_replicas))
    if config.device == "tpu":
        raise Failed("the driver transformers does not run on a TPU")
    if config.device not in ("cuda", "rocm"):
        return config.device  # torch loads the vendor's plugin by itself.
    if budget := gpu_budget.rank_budget(config):
        total_memory = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(gpu_budget.torch_fraction(budget, total_memory))
    # cuDNN plans attention anew for each length, which is every step of generating.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return "cuda"


def _load_model(config: CellConfig, path: str, device: str) -> Any:
    import torch
    import transformers

    engine = config.engine
    arguments = {
        name: value
        for name, value in engine.items()
        if name not in _DRIVER_ARGUMENTS and not is_vllm_only(name)
    }
    if ignored := sorted(engine.keys() - arguments.keys() - set(_DRIVER_ARGUMENTS)):
        print(f"The driver transformers ignores vLLM's {', '.join(ignored)}.")
    arguments |= _trust_argument(config)
    if inline := engine.get("config"):
        hf_config = transformers.AutoConfig.for_model(**inline)
    else:
        hf_config = transformers.AutoConfig.from_pretrained(path, **_trust_argument(config))
    _apply_overrides(hf_config, engine.get("hf_overrides") or {})
    generative_class = "AutoModelForImageTextToText" if _has_vision(hf_config) else "AutoModelForCausalLM"
    auto_class = getattr(transformers, _TASK_CLASSES.get(config.workload.task, generative_class))
    dtype = engine.get("dtype") or "auto"
    if not inline and engine.get("load_format") != "dummy":
        return auto_class.from_pretrained(path, config=hf_config, dtype=dtype, **arguments).to(device)
    with torch.device(device):
        return auto_class.from_config(
            hf_config, dtype=hf_config.dtype if dtype == "auto" else dtype, **arguments
        )


def _apply_overrides(hf_config: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if isinstance(value, dict) and name in hf_config.sub_configs:
            _apply_overrides(getattr(hf_config, name), value)
        else:
            setattr(hf_config, name, value)


def _load_tokenizer(config: CellConfig, path: str, model: Any) -> Any:
    import transformers

    if not _has_tokenizer(config):
        return None
    auto_class = transformers.AutoProcessor if _has_vision(model.config) else transformers.AutoTokenizer
    return auto_class.from_pretrained(path, **_trust_argument(config))


def _has_tokenizer(config: CellConfig) -> bool:
    return not config.engine.get("config") or bool(config.engine.get("tokenizer"))


def _has_vision(hf_config: Any) -> bool:
    return "vision_config" in hf_config.sub_configs


def _trust_argument(config: CellConfig) -> dict[str, bool]:
    """Return `trust_remote_code`. If it is not passed, transformers prompts on standard input."""
    return {"trust_remote_code": bool(config.engine.get("trust_remote_code"))}
