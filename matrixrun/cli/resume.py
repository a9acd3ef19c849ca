"""`matrixrun resume`."""

import sys

from matrixrun.cli.arguments import Arguments, Parser, declare_run_folder
from matrixrun.core.errors import Exit


def declare(parser: Parser) -> None:
    declare_run_folder(parser)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="budget, max_failures or cluster.*")


def execute(arguments: Arguments) -> Exit:
    from matrixrun.api.again import resume

    return resume(arguments.folder, arguments.overrides, sys.stdout).run.exit_code
