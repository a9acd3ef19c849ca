"""`matrixrun doctor`."""

from matrixrun.cli.arguments import Arguments, Parser
from matrixrun.cli.output import say
from matrixrun.core.errors import Exit


def declare(parser: Parser) -> None:
    parser.epilog = (
        "It sends one request to the model hub (HF_ENDPOINT), unless HF_HUB_OFFLINE=1."
        " It exits 1 only if no suite could run here."
    )


def execute(arguments: Arguments) -> Exit:
    from matrixrun.cli.health_checks import examine

    code = Exit.OK
    for topic, finding in examine():
        say(f"{finding.state:<6} {topic:<14} {finding.text}")
        if finding.advice:
            say(f"{'':<21} -> {finding.advice}")
        if finding.state == "broken":
            code = Exit.RED
    return code
