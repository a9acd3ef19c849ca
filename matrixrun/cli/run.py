"""`matrixrun run`: runs the selected cells, or prints their configs."""

import sys

from matrixrun.cli.arguments import Arguments, Parser, add_selection, make_request
from matrixrun.cli.output import publish_summary
from matrixrun.core.errors import ConfigError, ExitCode, spelling_hint

_TOPICS = ("all", "searchpath", "defaults", "defaults-tree", "config")


def add_arguments(parser: Parser) -> None:
    add_selection(parser)
    parser.add_argument(
        "--cfg", "-c", choices=["job"], help="print each cell's config in place of running it"
    )
    parser.add_argument("--resolve", action="store_true", help="accepted as in Hydra: --cfg always resolves")
    parser.add_argument(
        "--info",
        "-i",
        nargs="?",
        const="all",
        metavar="TOPIC",
        help=f"show where the config comes from, and run nothing: {', '.join(_TOPICS)}",
    )


def execute(arguments: Arguments) -> ExitCode:
    topic = "config" if arguments.cfg else arguments.info
    # argparse takes an override that follows --info for its topic.
    if topic and ("=" in topic or topic.startswith("~")):
        topic, arguments.overrides = "all", [topic, *arguments.overrides]
    request = make_request(arguments)
    if topic is not None:
        if topic not in _TOPICS:
            raise ConfigError(f"--info {topic}", "there is no such topic", spelling_hint(topic, _TOPICS))
        from matrixrun.cli.info import print_info

        print_info(request, topic)
        return ExitCode.OK
    from matrixrun.runner.execution import run_request

    finished = run_request(request, sys.stdout)
    publish_summary(finished.folder)
    return finished.run.exit_code
