"""`matrixrun issues`: lists the known-issue rules, and optionally their state on GitHub."""

import os
import time

from matrixrun.cli.arguments import Arguments, Parser, add_json_flag, add_selection, make_request
from matrixrun.cli.output import print_error, print_json, print_text
from matrixrun.core.errors import ExitCode


def add_arguments(parser: Parser) -> None:
    add_selection(parser)
    add_json_flag(parser)
    parser.add_argument("--online", action="store_true", help="read each issue's state from GitHub")


def execute(arguments: Arguments) -> ExitCode:
    from matrixrun.results.run import date_from_timestamp
    from matrixrun.triage.known_issues.github import GitHub
    from matrixrun.triage.known_issues.inventory import load_inventory
    from matrixrun.triage.known_issues.issues import list_rules, to_json, to_text

    github = GitHub(os.environ) if arguments.online else None
    inventory = load_inventory(make_request(arguments))
    entries = list_rules(inventory, github)
    if github:
        github.save_cache()
    if arguments.json:
        print_json(to_json(entries))
    else:
        print_text(to_text(entries, date_from_timestamp(time.time())))
    for error in inventory.errors:
        print_error(str(error))
    return ExitCode.USAGE if inventory.errors else ExitCode.OK
