"""`matrixrun check`: finds mistakes in suites and rules, without running any cell."""

import dataclasses
import time

from matrixrun.cli.arguments import Arguments, Parser, add_selection, make_request
from matrixrun.cli.output import print_text
from matrixrun.core.errors import ExitCode


def add_arguments(parser: Parser) -> None:
    add_selection(parser)


def execute(arguments: Arguments) -> ExitCode:
    from matrixrun.config.causes import load_causes
    from matrixrun.core.plural import plural
    from matrixrun.diagnose.patterns import ErrorPatterns
    from matrixrun.results.run import date_from_timestamp
    from matrixrun.triage.known_issues.check import check_rules
    from matrixrun.triage.known_issues.inventory import load_inventory

    # Filters are dropped, because a rule may take effect on any of its suite's cells.
    request = dataclasses.replace(make_request(arguments), only=(), cells=())
    inventory = load_inventory(request)
    patterns = ErrorPatterns(load_causes(request.conf_dirs))
    findings = check_rules(inventory, patterns, date_from_timestamp(time.time()))
    for finding in findings:
        print_text(str(finding))
    suites = plural(len(inventory.suites), "packaged suite" if inventory.packaged else "suite")
    outcome = plural(len(findings), "finding") if findings else "no findings"
    print_text(f"Checked {suites} and {plural(len(inventory.rules), 'rule')}: {outcome}.")
    return ExitCode.RED if findings else ExitCode.OK
