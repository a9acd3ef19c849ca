"""`matrixrun issues`."""

import os
import time

from matrixrun.cli.arguments import Arguments, Parser, declare_json, declare_selection, selection_of
from matrixrun.cli.output import complain, print_json, say
from matrixrun.core.errors import Exit


def declare(parser: Parser) -> None:
    declare_selection(parser)
    declare_json(parser)
    parser.add_argument("--online", action="store_true", help="read each issue's state from GitHub")


def execute(arguments: Arguments) -> Exit:
    from matrixrun.audit.github import GitHub
    from matrixrun.audit.issues import as_json, as_text, entries
    from matrixrun.audit.survey import survey
    from matrixrun.judge.run import day_of

    github = GitHub(os.environ) if arguments.online else None
    seen = survey(selection_of(arguments))
    found = entries(seen, github)
    if github:
        github.save()
    if arguments.json:
        print_json(as_json(found))
    else:
        say(as_text(found, day_of(time.time())))
    for error in seen.errors:
        complain(str(error))
    return Exit.USAGE if seen.errors else Exit.OK
