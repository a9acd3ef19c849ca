"""`matrixrun audit`: runs cells without their rules, to see which rules are still needed."""

import sys

from matrixrun.cli.arguments import Arguments, Parser, add_json_flag, add_selection, make_request
from matrixrun.cli.output import print_json, print_text
from matrixrun.core.errors import ExitCode


def add_arguments(parser: Parser) -> None:
    add_selection(parser)
    add_json_flag(parser)


def execute(arguments: Arguments) -> ExitCode:
    from matrixrun.triage.known_issues.audit import audit
    from matrixrun.triage.known_issues.audit_report import to_json, to_text

    result = audit(make_request(arguments), sys.stderr)
    if arguments.json:
        print_json(to_json(result.findings))
    else:
        print_text(f"\n{to_text(result.findings, result.folder)}")
    return result.exit_code
