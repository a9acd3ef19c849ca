"""`matrixrun check`."""

import dataclasses
import time

from matrixrun.cli.arguments import Arguments, Parser, declare_selection, selection_of
from matrixrun.cli.output import say
from matrixrun.core.errors import Exit


def declare(parser: Parser) -> None:
    declare_selection(parser)


def execute(arguments: Arguments) -> Exit:
    from matrixrun.audit.check import findings
    from matrixrun.audit.survey import survey
    from matrixrun.cause.patterns import Patterns
    from matrixrun.config.causes import load_causes
    from matrixrun.judge.run import day_of
    from matrixrun.report.text import plural

    # Whether a rule takes effect is a question about all of its suite's cells.
    selection = dataclasses.replace(selection_of(arguments), only=(), cells=())
    seen = survey(selection)
    found = findings(seen, Patterns(load_causes(selection.conf_dirs)), day_of(time.time()))
    for finding in found:
        say(str(finding))
    suites = plural(len(seen.suites), "packaged suite" if seen.packaged else "suite")
    outcome = plural(len(found), "finding") if found else "no findings"
    say(f"Checked {suites} and {plural(len(seen.rules), 'rule')}: {outcome}.")
    return Exit.RED if found else Exit.OK
