"""`matrixrun init`: writes an example suite, a file of rules and their schemas."""

import os
from pathlib import Path

from matrixrun.cli.arguments import Arguments, Parser
from matrixrun.cli.output import print_text
from matrixrun.cli.schema import KINDS, schema_text
from matrixrun.config.search_path import SUFFIXES
from matrixrun.core.errors import ExitCode, RunError

_SUITE = """\
# yaml-language-server: $schema=../conf/schema/suite.json
#
#   matrixrun plan suite=example                      shows the cells
#   matrixrun suite=example                           runs them
#   matrixrun suite=example vars.size=1,2,3 -m        sweeps a key: the keys here work there too
description: A first suite, which needs no model, GPU or network

set:  # What every cell has.
  # Run without a shell, from this folder. Exit 0 passes.
  command: [echo, "${vars.mode}", "${vars.size}"]
  timeout.total: 1m

matrix:  # The cells are the product of these axes. Any key can be one, and vars.* are your own.
  vars.mode: [eager, compiled]
  vars.size: [1, 2]

exclude:  # Drops cells of the product.
  - {vars.mode: compiled, vars.size: 1}

# To test a model on vLLM, replace all three sections with these lines:
#
# defaults:
#   - _cpu  # What vLLM needs where there is no GPU.
#   - _gpu  # On GPUs it sets resources.gpu_memory: auto, so that small cells share a card.
#   - _self_
# set:
#   model: HuggingFaceTB/SmolLM2-135M-Instruct  # Any Hugging Face id or folder.
#   workload: chat
# matrix:
#   engine.enable_prefix_caching: [false, true]  # engine.* goes to the engine as keyword arguments.
"""
_RULES = """\
# yaml-language-server: $schema=../schema/rules.json
#
# Known issues, for all of this project's suites. The cells of a rule still run. They are expected to
# fail with its error, and the run tells you when they no longer do.
#
# compile_cache_race:
#   issue: vllm-project/vllm#18851
#   reason: Replicas on one node race on the torch.compile cache.
#   when: {parallel.tp: ">=2", parallel.replicas: ">=2"}
#   versions: {torch: "<2.8"}
#   error: failed to get the hash of the compiled graph
#   kind: compile
#   strict: false  # A race does not happen every time.
"""


def add_arguments(parser: Parser) -> None:
    parser.epilog = "It writes into the working folder, and leaves every file that exists as it is."


def execute(arguments: Arguments) -> ExitCode:
    files = {"suites/example.yaml": _SUITE, "conf/known_issues/project.yaml": _RULES}
    files |= {f"conf/schema/{kind}.json": schema_text(kind) for kind in KINDS}
    for name, text in files.items():
        print_text(_create(Path(name), text))
    print_text("\nNext: matrixrun suite=example\nRuns are written to reports/, which git should ignore.")
    return ExitCode.OK


def _create(path: Path, text: str) -> str:
    """Write the file unless it exists, and return the line to print."""
    # A new example.yaml would shadow the user's example.yml.
    spellings = [path.with_suffix(suffix) for suffix in SUFFIXES] if path.suffix in SUFFIXES else [path]
    if existing := next(filter(os.path.lexists, spellings), None):
        return f"kept   {existing}, which exists"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}: {error.filename or path}") from error
    return f"wrote  {path}"
