"""`matrixrun audit`."""

import sys

from matrixrun.cli.arguments import Arguments, Parser, declare_json, declare_selection, selection_of
from matrixrun.cli.output import print_json, say
from matrixrun.core.errors import Exit


def declare(parser: Parser) -> None:
    declare_selection(parser)
    declare_json(parser)


def execute(arguments: Arguments) -> Exit:
    from matrixrun.audit.audit_report import as_json, as_text
    from matrixrun.audit.lifting import audit

    done = audit(selection_of(arguments), sys.stderr)
    if arguments.json:
        print_json(as_json(done.findings))
    else:
        say(f"\n{as_text(done.findings, done.folder)}")
    return done.exit_code
