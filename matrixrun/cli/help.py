"""Builds the text of `matrixrun --help`."""

import textwrap
from pathlib import Path

from matrixrun.cli.commands import COMMANDS, find_config_dirs
from matrixrun.config.search_path import list_options
from matrixrun.report.text import escape_ci_commands, printable

_EXAMPLES = {
    "matrixrun init": "write a first suite",
    "matrixrun suite=smoke": "check this machine, in seconds",
    "matrixrun suite=vlm parallel.tp=1,2 -m": "sweep a key",
    "matrixrun suite=vlm --only 'model=smol*'": "pick cells",
    "matrixrun plan suite=vlm cluster=h100_x8": "plan for other hardware",
    "matrixrun debug suite=vlm --cell ID": "run one cell here, with pdb",
    "matrixrun diagnose engine.log": "find the root cause",
}
_OPTIONS = {
    "-m, --multirun": "Allow sweeps: a=1,2  a=range(1,4)  model=glob(*)",
    "--only FILTER": "Pick cells by their keys.",
    "--cell ID": "Pick one cell.",
    "--cfg job": "Print each cell's config in place of running it.",
    "--info": "Show the search path, the chosen files and each value's origin.",
    "--config-dir DIR": "Also look here for suites and groups.",
    "-v, --verbose": "Log what the runner and the nodes do, on stderr.",
    "--version": "Print the version.",
}


def help_text(words: list[str]) -> str:
    options = list_options(find_config_dirs(words), Path.cwd())
    # No override chooses a file of rules. `matrixrun issues` lists them.
    del options["known_issues"]
    groups = {
        f"{group}=": escape_ci_commands(printable(", ".join(names)))
        for group, names in options.items()
        if names
    }
    sections = [
        "usage: matrixrun [COMMAND] [KEY=VALUE ...] [OPTIONS]\n\nA test runner for LLM inference stacks.",
        _table("Examples", _EXAMPLES),
        _table("Commands (each has its own --help)", COMMANDS),
        _table("Options", _OPTIONS),
        _table("Suites and groups (./suites and ./conf first, then the packaged ones)", groups),
        "Exit codes: 0 green, 1 red or unfinished, 2 bad usage or config, 3 the run broke, 5 no cell ran.",
    ]
    return "\n\n".join(sections)


def _table(title: str, rows: dict[str, str]) -> str:
    width = max(map(len, rows)) + 4
    lines = (
        textwrap.fill(
            text,
            100,
            initial_indent=f"  {name}".ljust(width),
            subsequent_indent=" " * width,
            break_on_hyphens=False,
            break_long_words=False,
        )
        for name, text in rows.items()
    )
    return "\n".join([f"{title}:", *lines])
