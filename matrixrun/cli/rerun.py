"""`matrixrun rerun`."""

import sys

from matrixrun.cli.arguments import Arguments, Parser, declare_run_folder
from matrixrun.cli.output import publish_summary, say
from matrixrun.core.errors import ExitCode


def declare(parser: Parser) -> None:
    declare_run_folder(parser)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="changes on top of the run's own")


def execute(arguments: Arguments) -> ExitCode:
    from matrixrun.runner.execution import run_request
    from matrixrun.runner.resume import select_red_cells

    selection = select_red_cells(arguments.folder, arguments.overrides)
    if selection is None:
        say(f"No cell of {arguments.folder} is red, so there is nothing to run.")
        return ExitCode.NOTHING_RAN
    finished = run_request(selection, sys.stdout)
    publish_summary(finished.folder)
    return finished.run.exit_code
