"""`matrixrun resume`: runs the cells that a run did not finish."""

import sys

from matrixrun.cli.arguments import Arguments, Parser, add_run_folder
from matrixrun.cli.output import publish_summary
from matrixrun.core.errors import ExitCode


def add_arguments(parser: Parser) -> None:
    add_run_folder(parser)
    parser.add_argument(
        "overrides", nargs="*", metavar="OVERRIDE", help="budget, max_failures, cluster.* or a secret"
    )


def execute(arguments: Arguments) -> ExitCode:
    from matrixrun.runner.resume import resume

    finished = resume(arguments.folder, arguments.overrides, sys.stdout)
    publish_summary(finished.folder)
    return finished.run.exit_code
