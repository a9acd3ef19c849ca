"""Runs lm-evaluation-harness against a server, as `workload.lm_eval` asks."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from matrixrun.cell import processes
from matrixrun.cell.driver import Metrics
from matrixrun.cell.drivers.openai import harness_results
from matrixrun.cell.drivers.openai.api import Api
from matrixrun.cell.drivers.openai.command import flag_value
from matrixrun.cell.drivers.openai.harness_log import HarnessLog
from matrixrun.cell.drivers.openai.server import Server
from matrixrun.cell.mistakes import WorkloadError, require_keys, texts_of
from matrixrun.core import shell
from matrixrun.core.config import CellConfig

_KEY = "workload.lm_eval"
_MODELS = {"generate": "local-completions", "chat": "local-chat-completions"}
# The harness's options that leave its model, its output and its samples to this module.
_OPTIONS = (
    "tasks",
    "include_path",
    "num_fewshot",
    "limit",
    "samples",
    "seed",
    "batch_size",
    "model_args",
    "apply_chat_template",
    "system_instruction",
    "fewshot_as_multiturn",
    "metadata",
    "trust_remote_code",
    "confirm_run_unsafe_code",
    "verbosity",
)
_CHOICES = ("metric", "filter")  # These choose which of a row's results is its score.
_UNUSED_KEYS = ("rows", "data", "columns", "template", "few_shot", "score", "phases", "load")
_METRIC_CHECKS = ("max_load_seconds", "max_peak_memory", "max_peak_gpu_memory")
# A failed request is an error, so the harness does not repeat it.
_MODEL_ARGUMENTS = {"num_concurrent": 32, "max_retries": 1, "timeout": 3600}
_POLL_SECONDS = 0.1


class HarnessFailed(Exception):
    """Raised if the harness exits with an error. Its own traceback outranks this one as the cause."""


def validate(config: CellConfig) -> None:
    workload, settings = config.workload, config.workload.lm_eval
    require_keys(_KEY, "it", settings, (*_OPTIONS, *_CHOICES))
    if not texts_of(f"{_KEY}.tasks", "a task", settings.get("tasks")):
        raise WorkloadError(_KEY, "it needs tasks, such as [gsm8k]")
    if not isinstance(model_arguments := settings.get("model_args") or {}, Mapping):
        raise WorkloadError(f"{_KEY}.model_args", "it must be a mapping, such as {max_length: 4096}")
    for name in model_arguments.keys() & {"base_url", "model"}:
        raise WorkloadError(f"{_KEY}.model_args.{name}", "the cell sets it, to reach its own server")
    if workload.task not in _MODELS:
        raise WorkloadError("workload.task", f"with {_KEY} it must be generate or chat")
    unused = [f"workload.{name}" for name in _UNUSED_KEYS if workload.raw.get(name)]
    unused += [f"workload.checks.{n}" for n, on in workload.checks.items() if on and n not in _METRIC_CHECKS]
    unused += [f"compare.{name}" for name in config.compare]
    unused += ["workload.sampling.stream"] if workload.sampling.get("stream") else []
    unused += ["parallel.replicas"] if config.parallel.max_replicas > 1 else []
    if unused:
        raise WorkloadError(unused[0], f"it has no effect with {_KEY}, which sends and judges its own rows")


def run(config: CellConfig, server: Server, api: Api, out: Path) -> Metrics:
    """Run the harness, store each row's score, and return the accuracy and the harness's own figures."""
    folder, settings = out / "lm_eval", config.workload.lm_eval
    command = [sys.executable, "-m", "lm_eval", *_arguments(config, server, api), "--log_samples"]
    command += ["--output_path", str(folder)]
    print("$", shell.join(command), flush=True)
    # The harness reaches the server directly, as the cell's own client does. Its downloads may use a proxy.
    direct = filter(None, (urlsplit(server.address.url).hostname, *map(os.getenv, ("no_proxy", "NO_PROXY"))))
    variables = {"OPENAI_API_KEY": server.address.api_key or "none", "no_proxy": ",".join(direct)}
    variables["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # Otherwise `datasets` reports each data set that it loads.
    harness = subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE, errors="replace")
    log = HarnessLog(harness.stderr or ())
    try:
        while not processes.wait_until(lambda: harness.poll() is not None, _POLL_SECONDS):
            server.require_alive()
            log.raise_for_bad_reply()
    finally:
        harness.kill()
        harness.wait()
        log.wait_for_end()
    log.raise_for_bad_reply()
    if harness.returncode:
        server.raise_if_dying()
        log.raise_for_bad_status()
        raise HarnessFailed(f"the process of lm_eval {processes.describe_exit(harness.returncode)}")
    return harness_results.record(folder, out, settings.get("metric"), settings.get("filter"))


def _arguments(config: CellConfig, server: Server, api: Api) -> list[str]:
    workload, settings = config.workload, config.workload.lm_eval
    stated = settings.get("model_args") or {}
    model_arguments = {
        **_MODEL_ARGUMENTS,
        # With `openai` the model's name may be any text, from which no tokenizer can be loaded.
        "tokenizer_backend": "none" if api.model and "tokenizer" not in stated else "huggingface",
        **({"tokenized_requests": False} if workload.task == "chat" else {}),
        **stated,
        "model": api.model or server.first_model(),
        "base_url": urlsplit(server.address.url)._replace(path=api.path).geturl(),
    }
    options: dict[str, Any] = {
        "model": _MODELS[workload.task],
        "apply_chat_template": workload.task == "chat",
        **{name: value for name, value in settings.items() if name not in _CHOICES},
        "model_args": model_arguments,
        "gen_kwargs": api.translate(workload.sampling) or None,
    }
    arguments = []
    for name, value in options.items():
        if isinstance(value, bool) and name != "fewshot_as_multiturn":  # Only that flag is on by default.
            arguments += [f"--{name}"] if value else []
        elif value is not None:
            values = value if isinstance(value, list) else [value]
            arguments.append(f"--{name}={','.join(map(flag_value, values))}")
    return arguments
