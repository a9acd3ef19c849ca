"""`matrixrun rerun`: runs the red cells of a run again, as a new run."""

import sys

from matrixrun.cli.arguments import Arguments, Parser, add_run_folder
from matrixrun.cli.output import print_text, publish_summary
from matrixrun.core.errors import ExitCode


def add_arguments(parser: Parser) -> None:
    add_run_folder(parser)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="changes on top of the run's own")


def execute(arguments: Arguments) -> ExitCode:
    from matrixrun.runner.execution import run_request
    from matrixrun.runner.resume import select_red_cells

    request = select_red_cells(arguments.folder, arguments.overrides)
    if request is None:
        print_text(f"No cell of {arguments.folder} is red, so there is nothing to run.")
        return ExitCode.NOTHING_RAN
    finished = run_request(request, sys.stdout)
    publish_summary(finished.folder)
    return finished.run.exit_code
