"""`matrixrun run`: runs the selected cells, or prints their configs."""

import sys

from matrixrun.cli.arguments import Arguments, Parser, add_selection, make_request
from matrixrun.cli.output import print_text, publish_summary
from matrixrun.core.errors import ExitCode


def add_arguments(parser: Parser) -> None:
    add_selection(parser)
    parser.add_argument(
        "--cfg", "-c", choices=["job"], help="print each cell's config in place of running it"
    )
    parser.add_argument("--resolve", action="store_true", help="accepted as in Hydra: --cfg always resolves")


def execute(arguments: Arguments) -> ExitCode:
    request = make_request(arguments)
    if arguments.cfg:
        from matrixrun.report.resolved_config import as_yaml
        from matrixrun.runner.planning import expand_locally, with_workarounds

        matrix, settings, _ = expand_locally(request)
        print_text(as_yaml(with_workarounds(matrix, settings)).rstrip("\n"))
        return ExitCode.OK
    from matrixrun.runner.execution import run_request

    finished = run_request(request, sys.stdout)
    publish_summary(finished.folder)
    return finished.run.exit_code
