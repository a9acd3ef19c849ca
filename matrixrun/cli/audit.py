"""`matrixrun audit`: runs cells without their rules, to see which rules are still needed."""

import sys

from matrixrun.cli.arguments import Arguments, Parser, declare_json, declare_selection, selection_of
from matrixrun.cli.output import print_json, say
from matrixrun.core.errors import ExitCode


def declare(parser: Parser) -> None:
    declare_selection(parser)
    declare_json(parser)


def execute(arguments: Arguments) -> ExitCode:
    from matrixrun.triage.known_issues.audit import audit
    from matrixrun.triage.known_issues.audit_report import to_json, to_text

    result = audit(selection_of(arguments), sys.stderr)
    if arguments.json:
        print_json(to_json(result.findings))
    else:
        say(f"\n{to_text(result.findings, result.folder)}")
    return result.exit_code
