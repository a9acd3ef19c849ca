"""`matrixrun doctor`: checks this machine, and advises on what it lacks."""

from matrixrun.cli.arguments import Arguments, Parser
from matrixrun.cli.output import print_text
from matrixrun.core.errors import ExitCode


def add_arguments(parser: Parser) -> None:
    parser.epilog = (
        "It sends one request to the model hub (HF_ENDPOINT), unless HF_HUB_OFFLINE=1."
        " It exits 1 only if no suite could run here."
    )


def execute(arguments: Arguments) -> ExitCode:
    from matrixrun.cli.health_checks import run_health_checks

    code = ExitCode.OK
    for topic, check in run_health_checks():
        print_text(f"{check.state:<6} {topic:<14} {check.text}")
        if check.advice:
            print_text(f"{'':<21} -> {check.advice}")
        if check.state == "broken":
            code = ExitCode.RED
    return code
