"""`matrixrun plan`."""

import shutil
import sys

from matrixrun.cli.arguments import Arguments, Parser, declare_json, declare_selection, selection_of
from matrixrun.cli.output import print_json, say
from matrixrun.core.errors import ExitCode


def declare(parser: Parser) -> None:
    declare_selection(parser)
    declare_json(parser)


def execute(arguments: Arguments) -> ExitCode:
    from matrixrun.report.plan import plan_json, plan_text
    from matrixrun.report.sharing import saving_json, saving_of_plan, saving_text
    from matrixrun.report.text import printable
    from matrixrun.runner.planning import plan_request

    selection = selection_of(arguments)
    plan = plan_request(selection)
    if selection.history.problem:
        say(printable(selection.history.problem), sys.stderr)
    remarks = [*plan.remarks, *plan.unknowns, *plan.warnings]
    if saving := saving_of_plan(plan.cells, plan.schedule, plan.nodes, plan.settings.cluster):
        remarks.append(saving_text(saving))
    if arguments.json:
        advice = {"remarks": remarks, "sharing": saving and saving_json(saving)}
        print_json({**plan_json(plan.cells, plan.skips, plan.schedule), **advice})
        return ExitCode.OK
    say(
        plan_text(
            plan.cells, plan.skips, plan.schedule, plan.nodes, plan.notes, shutil.get_terminal_size().columns
        )
    )
    for remark in remarks:
        say(printable(remark))
    if plan.settings.cluster.address:
        say("A plan does not ask cluster.address. Describe it with cluster.nodes, .gpus and .cpus.")
    return ExitCode.OK
