"""`matrixrun check`: finds mistakes in suites and rules, without running any cell."""

import dataclasses
import time

from matrixrun.cli.arguments import Arguments, Parser, declare_selection, selection_of
from matrixrun.cli.output import say
from matrixrun.core.errors import ExitCode


def declare(parser: Parser) -> None:
    declare_selection(parser)


def execute(arguments: Arguments) -> ExitCode:
    from matrixrun.config.causes import load_causes
    from matrixrun.diagnose.patterns import ErrorPatterns
    from matrixrun.report.text import plural
    from matrixrun.results.run import date_from_timestamp
    from matrixrun.triage.known_issues.check import check_rules
    from matrixrun.triage.known_issues.inventory import load_inventory

    # Filters are dropped, because a rule may take effect on any of its suite's cells.
    selection = dataclasses.replace(selection_of(arguments), only=(), cells=())
    inventory = load_inventory(selection)
    findings = check_rules(
        inventory, ErrorPatterns(load_causes(selection.conf_dirs)), date_from_timestamp(time.time())
    )
    for finding in findings:
        say(str(finding))
    suites = plural(len(inventory.suites), "packaged suite" if inventory.packaged else "suite")
    outcome = plural(len(findings), "finding") if findings else "no findings"
    say(f"Checked {suites} and {plural(len(inventory.rules), 'rule')}: {outcome}.")
    return ExitCode.RED if findings else ExitCode.OK
