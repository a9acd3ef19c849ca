"""A shrunk failure as a bug report: the config, a script that needs only vLLM, and the versions."""

import pprint
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from matrixrun.audit.moves import BOUND_MEMORY, settings_of
from matrixrun.cell.drivers.vllm import Vllm
from matrixrun.cell.rows import POOLING, Batch, Row, batches_of
from matrixrun.core.cell import Cell, Config
from matrixrun.core.masking import Secrets
from matrixrun.core.memory import replicas_of
from matrixrun.core.secrets import find_secrets
from matrixrun.judge.verdict import Judgement
from matrixrun.report.folder import write_file
from matrixrun.report.text import clean, plural, shorten

_FOR_THE_PLANNER = re.compile(r"model\.(?!id$|revision$)|estimate$|retry\.|compare\.")
_LONGEST_SCRIPT_SHOWN = 20_000
_HEAD = """\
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
_REPLICAS = """\
    import multiprocessing

    def replica(number):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else [str(gpu) for gpu in range({count} * {ranks})]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[number * {ranks} :][:{ranks}])
        main()

    fork = multiprocessing.get_context("fork")
    replicas = [fork.Process(target=replica, args=(number,)) for number in range({count})]
    for each in replicas:
        each.start()
    for each in replicas:
        each.join()
    raise SystemExit(any(each.exitcode for each in replicas))"""


@dataclass(frozen=True, kw_only=True)
class Shrunk:
    """`finished` says that no single setting can move further."""

    cell: Cell
    baseline: Cell | None
    failure: Judgement
    trials: int
    finished: bool


def write_report(shrunk: Shrunk, folder: Path) -> str:
    """Writes suite.yaml, report.md and, for vLLM's offline engine, repro.py. Returns the report."""
    config = shrunk.cell.config
    secrets = Secrets(cells=[shrunk.cell])
    files = {"suite.yaml": yaml.safe_dump(secrets.mask(_suite(shrunk)), sort_keys=False, width=1000)}
    if config["driver"] == "vllm":
        files["repro.py"] = script(config)
    files["report.md"] = _report(shrunk, files)
    files = secrets.mask(files)
    for name, text in files.items():
        write_file(folder / name, [text.encode(errors="backslashreplace")])
    return files["report.md"]


def script(config: Config) -> str:
    batches = batches_of(config["workload"])
    own = {name: value for name, value in config["env"].items() if not find_secrets({name: value})}
    tp, pp = config["parallel"]["tp"], config["parallel"]["pp"]
    arguments = {
        "model": config["model"]["id"],
        **({"revision": config["model"]["revision"]} if config["model"]["revision"] else {}),
        **({"tensor_parallel_size": tp} if tp > 1 else {}),
        **({"pipeline_parallel_size": pp} if pp > 1 else {}),
        **config["engine"],
    }
    adapters = list({row.adapter: None for batch in batches for row in batch.rows if row.adapter})
    imports = ["from vllm.lora.request import LoRARequest\n"] * bool(adapters)
    if any("structured_outputs" in batch.sampling for batch in batches):
        imports.append("from vllm.sampling_params import StructuredOutputsParams\n")
    count = replicas_of(config)
    return _HEAD.format(
        variables=_python({**Vllm().variables(dict(config)), **own}, len("os.environ.update(")),
        parameters="PoolingParams" if batches[0].task in POOLING else "SamplingParams",
        imports="".join(imports),
        arguments="\n".join(f"        {_keyword(name, value)}," for name, value in arguments.items()),
        calls="\n".join(_call(batch, adapters) for batch in batches),
        start="    main()" if count == 1 else _REPLICAS.format(count=count, ranks=tp * pp),
    )


def _call(batch: Batch, adapters: list[str]) -> str:
    sampling = [
        f"{name}=StructuredOutputsParams(**{value!r})"
        if name == "structured_outputs"
        else _keyword(name, value)
        for name, value in batch.sampling.items()
    ]
    options = (
        f"{'pooling_params=Pooling' if batch.task in POOLING else 'Sampling'}Params({', '.join(sampling)})"
    )
    if adapters:
        requests = (
            f"LoRARequest({row.adapter!r}, {adapters.index(row.adapter) + 1}, {row.adapter!r})"
            if row.adapter
            else "None"
            for row in batch.rows
        )
        options += f", lora_request=[{', '.join(requests)}]"
    answer = "result.outputs" if batch.task in POOLING else "repr(result.outputs[0].text)"
    return (
        f"    prompts = {_python([_prompt(row, batch.task) for row in batch.rows], len('    prompts = '))}\n"
        f"    for result in llm.{batch.task}(prompts, {options}):\n"
        f"        print({answer})"
    )


def _prompt(row: Row, task: str) -> Any:
    if row.tokens:
        return {"prompt_token_ids": list(row.tokens)}
    return row.conversation() if task == "chat" else row.prompt


def _keyword(name: str, value: Any) -> str:
    return f"{name}={value!r}" if name.isidentifier() else f"**{{{name!r}: {value!r}}}"


def _python(value: Any, column: int) -> str:
    return pprint.pformat(value, width=100 - column, sort_dicts=False).replace("\n", "\n" + " " * column)


def _suite(shrunk: Shrunk) -> Any:
    cell = shrunk.cell
    settings = {key: v for key, v in settings_of(cell.config).items() if not _FOR_THE_PLANNER.match(key)}
    suite: dict[str, Any] = {"set": settings}
    if shrunk.baseline:
        theirs = settings_of(shrunk.baseline.config)
        ours = {key: v for key, v in settings.items() if theirs.get(key) != v}
        other = {
            key: v for key, v in theirs.items() if settings.get(key) != v and not _FOR_THE_PLANNER.match(key)
        }
        shared = {key: v for key, v in settings.items() if key not in ours}
        suite = {
            "set": {**shared, "compare": {"side": "baseline"}},
            "matrix": {"side": {"baseline": other, "failing": ours}},
        }
    return _uninterpolated(suite)


def _uninterpolated(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _uninterpolated(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_uninterpolated(each) for each in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _report(shrunk: Shrunk, files: dict[str, str]) -> str:
    cause, attempt, config = shrunk.failure.cause, shrunk.failure.attempt, shrunk.cell.config
    assert cause and attempt
    error = shorten(str(cause), 2000) + (f"\n  at `{cause.code}`" if cause.code and cause.message else "")
    gpu = attempt.facts.gpu
    versions = [f"{name} {version}" for name, version in (attempt.facts.versions or {}).items()]
    versions.append(f"device {config['device']}" + (f", {gpu.name}" if gpu and gpu.name else ""))
    found = f"Found in {plural(shrunk.trials, 'trial')}"
    found += "." if shrunk.finished else ", which were cut short: it may shrink further."
    if held := [key for key in BOUND_MEMORY if key in settings_of(config)]:
        found += f" Kept without a trial, to bound memory: {', '.join(held)}."
    sections = [
        ("Error", _fenced("text", error)),
        ("Smallest failing config", f"{found}\n\n{_fenced('yaml', files['suite.yaml'])}"),
    ]
    if "repro.py" in files:
        is_long = len(files["repro.py"]) > _LONGEST_SCRIPT_SHOWN
        text = "It is too long to show: attach repro.py." if is_long else _fenced("python", files["repro.py"])
        sections.append(("Script", text))
    else:
        sections.append(("To run it", "In the project's folder, run `matrixrun suite=PATH/suite.yaml`."))
    sections.append(("Versions", _fenced("text", "\n".join(versions))))
    return "\n".join(f"### {title}\n\n{body}\n" for title, body in sections)


def _fenced(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{clean(text).rstrip()}\n{fence}"
