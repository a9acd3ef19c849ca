"""`matrixrun run`."""

import sys

from matrixrun.cli.arguments import Arguments, Parser, declare_selection, selection_of
from matrixrun.cli.output import publish_summary, say
from matrixrun.core.errors import ExitCode


def declare(parser: Parser) -> None:
    declare_selection(parser)
    parser.add_argument(
        "--cfg", "-c", choices=["job"], help="print each cell's config in place of running it"
    )
    parser.add_argument("--resolve", action="store_true", help="accepted as in Hydra: --cfg always resolves")


def execute(arguments: Arguments) -> ExitCode:
    selection = selection_of(arguments)
    if arguments.cfg:
        from matrixrun.report.resolved_config import as_yaml
        from matrixrun.runner.planning import expand_locally, with_workarounds

        say(as_yaml(with_workarounds(*expand_locally(selection)[:2])).rstrip("\n"))
        return ExitCode.OK
    from matrixrun.runner.execution import run_request

    finished = run_request(selection, sys.stdout)
    publish_summary(finished.folder)
    return finished.run.exit_code
