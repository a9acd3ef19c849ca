"""`matrixrun plan`."""

import shutil

from matrixrun.cli.arguments import Arguments, Parser, declare_json, declare_selection, selection_of
from matrixrun.cli.output import print_json, say
from matrixrun.core.errors import Exit


def declare(parser: Parser) -> None:
    declare_selection(parser)
    declare_json(parser)


def execute(arguments: Arguments) -> Exit:
    from matrixrun.api.planning import plan_selection
    from matrixrun.report.plan import plan_json, plan_text

    plan = plan_selection(selection_of(arguments))
    if arguments.json:
        print_json(plan_json(plan.cells, plan.skips, plan.schedule))
        return Exit.OK
    say(
        plan_text(
            plan.cells, plan.skips, plan.schedule, plan.nodes, plan.notes, shutil.get_terminal_size().columns
        )
    )
    if plan.settings.cluster.address:
        say("A plan does not ask cluster.address. Describe it with cluster.nodes, .gpus and .cpus.")
    return Exit.OK
