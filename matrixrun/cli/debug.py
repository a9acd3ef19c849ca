"""`matrixrun debug`: runs one cell in this terminal."""

import sys

from matrixrun.cli.arguments import Arguments, Parser, add_selection, make_request
from matrixrun.core.errors import ExitCode


def add_arguments(parser: Parser) -> None:
    add_selection(parser)
    parser.epilog = (
        "The cell gets the GPUs, environment and cleanup of a run, with timeouts and retries off."
        " Its output is live, it reads this standard input, and breakpoint() or an exception opens pdb."
        " Ctrl-C goes to the cell, and Ctrl-\\ ends it at any time."
    )


def execute(arguments: Arguments) -> ExitCode:
    from matrixrun.runner.debug import debug_request

    return debug_request(make_request(arguments), sys.stdout).run.exit_code
