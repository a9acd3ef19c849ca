"""`matrixrun check`: finds mistakes in suites and rules, without running any cell."""

import dataclasses
import time

from matrixrun.cli.arguments import Arguments, Parser, declare_selection, selection_of
from matrixrun.cli.output import say
from matrixrun.core.errors import Exit


def declare(parser: Parser) -> None:
    declare_selection(parser)


def execute(arguments: Arguments) -> Exit:
    from matrixrun.config.causes import load_causes
    from matrixrun.diagnose.patterns import Patterns
    from matrixrun.report.text import plural
    from matrixrun.results.run import day_of
    from matrixrun.triage.known_issues.check import check_rules
    from matrixrun.triage.known_issues.inventory import load_inventory

    # Filters are dropped, because a rule may take effect on any of its suite's cells.
    selection = dataclasses.replace(selection_of(arguments), only=(), cells=())
    inventory = load_inventory(selection)
    findings = check_rules(inventory, Patterns(load_causes(selection.conf_dirs)), day_of(time.time()))
    for finding in findings:
        say(str(finding))
    suites = plural(len(inventory.suites), "packaged suite" if inventory.packaged else "suite")
    outcome = plural(len(findings), "finding") if findings else "no findings"
    say(f"Checked {suites} and {plural(len(inventory.rules), 'rule')}: {outcome}.")
    return Exit.RED if findings else Exit.OK
