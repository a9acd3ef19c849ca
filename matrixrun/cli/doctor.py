"""`matrixrun doctor`."""

from matrixrun.cli.arguments import Arguments, Parser
from matrixrun.cli.output import say
from matrixrun.core.errors import ExitCode


def declare(parser: Parser) -> None:
    parser.epilog = (
        "It sends one request to the model hub (HF_ENDPOINT), unless HF_HUB_OFFLINE=1."
        " It exits 1 only if no suite could run here."
    )


def execute(arguments: Arguments) -> ExitCode:
    from matrixrun.cli.health_checks import run_health_checks

    code = ExitCode.OK
    for topic, finding in run_health_checks():
        say(f"{finding.state:<6} {topic:<14} {finding.text}")
        if finding.advice:
            say(f"{'':<21} -> {finding.advice}")
        if finding.state == "broken":
            code = ExitCode.RED
    return code
