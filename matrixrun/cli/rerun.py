"""`matrixrun rerun`."""

import sys

from matrixrun.cli.arguments import Arguments, Parser, declare_run_folder
from matrixrun.cli.output import publish_summary, say
from matrixrun.core.errors import Exit


def declare(parser: Parser) -> None:
    declare_run_folder(parser)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="changes on top of the run's own")


def execute(arguments: Arguments) -> Exit:
    from matrixrun.runner.execution import run_selection
    from matrixrun.runner.resume import red_cells

    selection = red_cells(arguments.folder, arguments.overrides)
    if selection is None:
        say(f"No cell of {arguments.folder} is red, so there is nothing to run.")
        return Exit.NOTHING_RAN
    finished = run_selection(selection, sys.stdout)
    publish_summary(finished.folder)
    return finished.run.exit_code
