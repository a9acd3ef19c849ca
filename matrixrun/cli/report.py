"""`matrixrun report`."""

import sys

from matrixrun.cli.arguments import Arguments, Parser, declare_run_folder
from matrixrun.core.errors import Exit


def declare(parser: Parser) -> None:
    declare_run_folder(parser)


def execute(arguments: Arguments) -> Exit:
    from matrixrun.report.folder import open_folder
    from matrixrun.report.journal import read_run
    from matrixrun.report.terminal import Terminal
    from matrixrun.report.write import write_reports

    with open_folder(arguments.folder) as folder:
        run = read_run(folder)
        write_reports(run, folder)
    Terminal(run, folder, sys.stdout).show_summary()
    return Exit.OK
