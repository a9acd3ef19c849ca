"""`matrixrun shrink`: reduces a failing cell to the smallest config that fails the same way."""

import dataclasses
import os
import sys

from matrixrun.cli.arguments import Arguments, Parser, add_selection, make_request
from matrixrun.cli.output import print_text
from matrixrun.core.errors import ConfigError, ExitCode


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s RUN_DIR [OVERRIDE ...] [--cell ID]\n       %(prog)s OVERRIDE ... [options]"
    add_selection(parser)


def execute(arguments: Arguments) -> ExitCode:
    from matrixrun.runner.execution import run_request
    from matrixrun.triage.shrink.shrink import shrink
    from matrixrun.triage.trials import signal_exit_code

    if len(arguments.cell) > 1:
        raise ConfigError("shrink", "it takes one --cell at a time")
    cell_id = next(iter(arguments.cell), None)
    words: list[str] = arguments.overrides or ["reports/latest"]
    if folder := next((word for word in words if _is_folder(word)), None):
        if arguments.only or arguments.config_dir:
            raise ConfigError(
                "shrink", "--only and --config-dir cannot be used with RUN_DIR", "use --cell ID"
            )
        return shrink(folder, [word for word in words if word != folder], cell_id, print_text)
    request = dataclasses.replace(make_request(arguments), overrides=[*words, "history=null"])
    first = run_request(request, sys.stderr)
    return signal_exit_code(first.run) or shrink(str(first.folder), (), cell_id, print_text)


def _is_folder(word: str) -> bool:
    # For an override that is too long to be a file name, os.path returns False but pathlib raises.
    return os.path.isdir(word) or ("=" not in word and not word.startswith("~"))  # noqa: PTH112
