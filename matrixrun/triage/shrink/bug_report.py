"""Writes a bug report for a shrunk failure: the config, a script that needs only vLLM, and the versions."""

import pprint
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from matrixrun.cell.driver import driver_traits
from matrixrun.cell.drivers.vllm.offline import CHAT_ARGUMENTS, NOT_SAMPLING, Vllm, to_prompt
from matrixrun.cell.drivers.vllm.tool_calls import SERVER_ARGUMENTS
from matrixrun.cell.workload.rows import POOLING, Batch, load_batches, with_cwd
from matrixrun.cell.workload.sending import split_by_sampling
from matrixrun.config.escaping import escape_interpolation
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.engine_spelling import standard_key
from matrixrun.core.masking import Secrets
from matrixrun.core.plural import plural
from matrixrun.core.secrets import find_secrets
from matrixrun.report.text import clean_text, shorten
from matrixrun.results.checks.settings import COMPARISON_CHECKS
from matrixrun.results.verdict import Judgement
from matrixrun.storage.run_folder import write_file
from matrixrun.triage.shrink.reductions import MEMORY_KEYS, changed_settings

# These keys steer planning, retries and comparison, so a reproduction does not need them.
_OMITTED_KEYS = re.compile(r"model\.(?!id$|revision$)|estimate$|retry\.|compare\.")
_MAX_INLINE_SCRIPT = 20_000
_SCRIPT_TEMPLATE = """\
import os

os.environ.update({variables})

from vllm import LLM, {parameters}
{imports}

def main():
    llm = LLM(
{arguments}
    )
{calls}


if __name__ == "__main__":
{start}
"""
_REPLICAS_TEMPLATE = """\
    import multiprocessing

    def replica(number):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else [str(gpu) for gpu in range({count} * {ranks})]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[number * {ranks} :][:{ranks}])
        main()

    fork = multiprocessing.get_context("fork")
    replicas = [fork.Process(target=replica, args=(number,)) for number in range({count})]
    for process in replicas:
        process.start()
    for process in replicas:
        process.join()
    raise SystemExit(any(process.exitcode for process in replicas))"""


@dataclass(frozen=True, kw_only=True)
class ShrinkResult:
    """The smallest failing cell that the search found."""

    cell: Cell
    baseline: Cell | None
    failure: Judgement
    trials: int
    finished: bool  # no single setting can be reduced further


def write_report(result: ShrinkResult, folder: Path, cwd: Path) -> str:
    """Write suite.yaml, report.md and, for vLLM's offline engine, repro.py. Return the report."""
    config = with_cwd(CellConfig(result.cell.config), cwd)
    secrets = Secrets(cells=[result.cell])
    files = {"suite.yaml": yaml.safe_dump(secrets.mask(_minimal_suite(result)), sort_keys=False, width=1000)}
    # The script has one `LLM`, and data parallelism needs one in each rank's process.
    if driver_traits(config.driver).has_repro_script and config.parallel.dp == 1:
        files["repro.py"] = repro_script(config)
    files["report.md"] = _markdown(result, files)
    files = secrets.mask(files)
    for name, text in files.items():
        write_file(folder / name, [text.encode(errors="backslashreplace")])
    return files["report.md"]


def repro_script(config: CellConfig) -> str:
    """Return a Python script that sends the cell's requests to vLLM, without matrixrun."""
    batches = [part for batch in load_batches(config.workload) for part in split_by_sampling(batch)]
    env = {name: value for name, value in config.env.items() if not find_secrets({name: value})}
    tp, pp = config.parallel.tp, config.parallel.pp
    arguments = {
        "model": config.model.id,
        **({"revision": config.model.revision} if config.model.revision else {}),
        **({"tensor_parallel_size": tp} if tp > 1 else {}),
        **({"pipeline_parallel_size": pp} if pp > 1 else {}),
        **{name: value for name, value in config.engine.items() if name not in SERVER_ARGUMENTS},
    }
    adapters = list({row.adapter: None for batch in batches for row in batch.rows if row.adapter})
    imports = ["from vllm.lora.request import LoRARequest\n"] if adapters else []
    if any("structured_outputs" in batch.sampling for batch in batches):
        imports.append("from vllm.sampling_params import StructuredOutputsParams\n")
    start = "    main()"
    if (count := config.parallel.max_replicas) != 1:
        start = _REPLICAS_TEMPLATE.format(count=count, ranks=config.parallel.world_size)
    return _SCRIPT_TEMPLATE.format(
        variables=_format_literal({**Vllm().variables(dict(config.raw)), **env}, len("os.environ.update(")),
        parameters="PoolingParams" if batches[0].task in POOLING else "SamplingParams",
        imports="".join(imports),
        arguments="\n".join(f"        {_format_kwarg(name, value)}," for name, value in arguments.items()),
        calls="\n".join(_format_call(batch, adapters) for batch in batches),
        start=start,
    )


def _format_call(batch: Batch, adapters: list[str]) -> str:
    sampling = [
        _format_sampling(name, value) for name, value in batch.sampling.items() if name not in NOT_SAMPLING
    ]
    params = "pooling_params=PoolingParams" if batch.task in POOLING else "SamplingParams"
    options = f"{params}({', '.join(sampling)})"
    for name in (name for name in CHAT_ARGUMENTS if name in batch.sampling):
        options += f", {name}={batch.sampling[name]!r}"
    if adapters:
        loras = {name: f"LoRARequest({name!r}, {id}, {name!r})" for id, name in enumerate(adapters, 1)}
        requests = (loras[row.adapter] if row.adapter else "None" for row in batch.rows)
        options += f", lora_request=[{', '.join(requests)}]"
    answer = "result.outputs" if batch.task in POOLING else "repr(result.outputs[0].text)"
    prompts = _format_literal([to_prompt(row, batch.task) for row in batch.rows], len("    prompts = "))
    return (
        f"    prompts = {prompts}\n"
        f"    for result in llm.{batch.task}(prompts, {options}):\n"
        f"        print({answer})"
    )


def _format_sampling(name: str, value: Any) -> str:
    is_structured = name == "structured_outputs"
    return f"{name}=StructuredOutputsParams(**{value!r})" if is_structured else _format_kwarg(name, value)


def _format_kwarg(name: str, value: Any) -> str:
    return f"{name}={value!r}" if name.isidentifier() else f"**{{{name!r}: {value!r}}}"


def _format_literal(value: Any, column: int) -> str:
    return pprint.pformat(value, width=100 - column, sort_dicts=False).replace("\n", "\n" + " " * column)


def _minimal_suite(result: ShrinkResult) -> dict[str, Any]:
    """Return a suite with only the failing cell, and its baseline if the failure is a mismatch."""
    failing = _suite_settings(result.cell)
    if not result.baseline:
        unused = {f"workload.checks.{name}" for name in COMPARISON_CHECKS}
        return {"set": {key: value for key, value in failing.items() if key not in unused}}
    baseline = _suite_settings(result.baseline)
    sides = {
        "baseline": {key: value for key, value in baseline.items() if failing.get(key) != value},
        "failing": {key: value for key, value in failing.items() if baseline.get(key) != value},
    }
    shared = {key: value for key, value in failing.items() if key not in sides["failing"]}
    return {"set": {**shared, "compare": {"side": "baseline"}}, "matrix": {"side": sides}}


def _suite_settings(cell: Cell) -> dict[str, Any]:
    settings = changed_settings(cell.config)
    return {key: _escape_interpolations(settings[key]) for key in settings if not _OMITTED_KEYS.match(key)}


def _escape_interpolations(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_interpolations(item) for item in value]
    return escape_interpolation(value) if isinstance(value, str) else value


def _markdown(result: ShrinkResult, files: dict[str, str]) -> str:
    cause, attempt, config = result.failure.cause, result.failure.attempt, result.cell.config
    assert cause and attempt
    error = shorten(str(cause), 2000) + (f"\n  at `{cause.code}`" if cause.code and cause.message else "")
    gpu = attempt.facts.gpu
    versions = [f"{name} {version}" for name, version in (attempt.facts.versions or {}).items()]
    versions.append(f"device {config['device']}" + (f", {gpu.name}" if gpu and gpu.name else ""))
    summary = f"Found in {plural(result.trials, 'trial')}"
    summary += "." if result.finished else ". The search was interrupted, so it may shrink further."
    if kept := [key for key in changed_settings(config) if standard_key(key) in MEMORY_KEYS]:
        summary += f" Kept untested, to limit memory use: {', '.join(kept)}."
    sections = [
        ("Error", _code_block("text", error)),
        ("Smallest failing config", f"{summary}\n\n{_code_block('yaml', files['suite.yaml'])}"),
    ]
    if script := files.get("repro.py"):
        is_long = len(script) > _MAX_INLINE_SCRIPT
        text = "It is too long to show: attach repro.py." if is_long else _code_block("python", script)
        sections.append(("Script", text))
    else:
        sections.append(("To run it", "In the project's folder, run `matrixrun suite=PATH/suite.yaml`."))
    sections.append(("Versions", _code_block("text", "\n".join(versions))))
    return "\n".join(f"### {title}\n\n{body}\n" for title, body in sections)


def _code_block(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{clean_text(text).rstrip()}\n{fence}"
