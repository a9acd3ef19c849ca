"""`matrixrun init`: writes a first suite, a file of rules and their schemas."""

import os
from fnmatch import fnmatch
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
_TESTS_SUITE = """\
# yaml-language-server: $schema=../conf/schema/suite.json
#
#   matrixrun plan suite=example                      shows the cells, one for each test
#   matrixrun suite=example                           runs them
#   matrixrun suite=example 'pytest.args=[-k,lora]'   runs some of them
#   matrixrun debug suite=example --cell ID           runs one in this terminal, with pdb
description: This project's pytest tests

set:  # What every cell has.
  driver: pytest  # It runs what plain `pytest` collects here. For less, set pytest.tests: [tests/unit].
  timeout.total: 30m  # For each test.

adjust:  # Changes the cells that match.
  # A test sees only the GPUs that it asks for: one, or two with @pytest.mark.distributed(num_gpus=2).
  - when: {device: cuda}
    set:
      resources.gpus: ${oc.select:pytest.marks.distributed.num_gpus,1}

# To run each test with several settings, and to leave out those with @pytest.mark.slow:
#
# matrix:
#   env.VLLM_ATTENTION_BACKEND: [FLASH_ATTN, FLASHINFER]
# exclude:
#   - {pytest.marks.slow: true}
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
# These are pytest's defaults, and the files that can only be there to change them.
_TEST_FILES = ("test_*.py", "*_test.py", "conftest.py", "pytest.ini", "pytest.toml")
_SKIPPED_FOLDERS = (".*", "*.egg", "build", "dist", "node_modules", "venv")
_ENVIRONMENT_FILES = {"pyvenv.cfg", "conda-meta"}


def add_arguments(parser: Parser) -> None:
    parser.epilog = (
        "It writes into the working folder, and leaves every file that exists as it is."
        " If the folder has pytest tests, the suite runs them."
    )


def execute(arguments: Arguments) -> ExitCode:
    files = {
        "suites/example.yaml": _TESTS_SUITE if _has_tests() else _SUITE,
        "conf/known_issues/project.yaml": _RULES,
    }
    files |= {f"conf/schema/{kind}.json": schema_text(kind) for kind in KINDS}
    for name, text in files.items():
        print_text(_create(Path(name), text))
    print_text("\nNext: matrixrun suite=example\nRuns are written to reports/, which git should ignore.")
    return ExitCode.OK


def _has_tests() -> bool:
    """Look for tests by their files' names, since pytest's collection would run the project's code."""
    for parent, folders, files in os.walk(os.curdir):
        if parent != os.curdir and _ENVIRONMENT_FILES & {*folders, *files}:
            folders.clear()
        elif any(_matches(name, _TEST_FILES) for name in files):
            return True
        folders[:] = [name for name in folders if not _matches(name, _SKIPPED_FOLDERS)]
    return False


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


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
