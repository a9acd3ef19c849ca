"""What `matrixrun --help` prints."""

import itertools
import textwrap
from pathlib import Path

from matrixrun.cli.commands import COMMANDS
from matrixrun.config.search import list_options
from matrixrun.report.text import inert, printable

_EXAMPLES = {
    "matrixrun suite=smoke": "check this machine, in seconds",
    "matrixrun suite=vlm parallel.tp=1,2 -m": "sweep a key",
    "matrixrun suite=vlm --only 'model=smol*'": "pick cells",
    "matrixrun plan suite=vlm cluster.gpus=8 cluster.cpus=64": "plan for other hardware",
    "matrixrun diagnose engine.log": "find the root cause",
}
_OPTIONS = {
    "-m, --multirun": "Allow sweeps: a=1,2  a=range(1,4)  model=glob(*)",
    "--only FILTER": "Pick cells by their keys.",
    "--cell ID": "Pick one cell.",
    "--cfg job": "Print each cell's config in place of running it.",
    "--config-dir DIR": "Also look here for suites and groups.",
    "--version": "Print the version.",
}


def overview(words: list[str]) -> str:
    given = [after for flag, after in itertools.pairwise(words) if flag in ("--config-dir", "-cd")]
    given += [word.partition("=")[2] for word in words if word.startswith("--config-dir=")]
    options = list_options([Path(each) for each in given], Path.cwd())
    groups = {f"{group}=": inert(printable(", ".join(names))) for group, names in options.items() if names}
    sections = [
        "usage: matrixrun [COMMAND] [KEY=VALUE ...] [OPTIONS]\n\nA test runner for LLM inference stacks.",
        _table("Examples", _EXAMPLES),
        _table("Commands (each has its own --help)", COMMANDS),
        _table("Options", _OPTIONS),
        _table("Suites and groups (./suites and ./conf first, then the packaged ones)", groups),
    ]
    return "\n\n".join(sections)


def _table(title: str, rows: dict[str, str]) -> str:
    width = max(map(len, rows)) + 4
    lines = (
        textwrap.fill(text, 100, initial_indent=f"  {name}".ljust(width), subsequent_indent=" " * width)
        for name, text in rows.items()
    )
    return "\n".join([f"{title}:", *lines])
