"""`matrixrun plan`: prints the cells and their schedule, and starts nothing."""

import shutil
import sys

from matrixrun.cli.arguments import Arguments, Parser, add_json_flag, add_selection, make_request
from matrixrun.cli.output import print_json, print_text
from matrixrun.core.errors import ExitCode
from matrixrun.core.garbage import gc_paused


def add_arguments(parser: Parser) -> None:
    add_selection(parser)
    add_json_flag(parser)


@gc_paused()
def execute(arguments: Arguments) -> ExitCode:
    from matrixrun.report.plan import plan_json, plan_text
    from matrixrun.report.sharing import estimate_plan_saving, saving_json, saving_text
    from matrixrun.report.text import printable
    from matrixrun.runner.planning import plan_request

    request = make_request(arguments)
    plan = plan_request(request)
    if request.history.problem:
        print_text(printable(request.history.problem), sys.stderr)
    notices = [*plan.notices, *plan.unknowns, *plan.warnings]
    if saving := estimate_plan_saving(plan.cells, plan.schedule, plan.nodes, plan.settings.cluster):
        notices.append(saving_text(saving))
    if arguments.json:
        advice = {"remarks": notices, "sharing": saving and saving_json(saving)}
        print_json({**plan_json(plan.cells, plan.skips, plan.schedule), **advice})
        return ExitCode.OK
    width = shutil.get_terminal_size().columns
    print_text(plan_text(plan.cells, plan.skips, plan.schedule, plan.nodes, plan.notes, width))
    for notice in notices:
        print_text(printable(notice))
    if plan.settings.cluster.address:
        print_text(
            "A plan ignores cluster.address. Describe that cluster with cluster.nodes, .gpus and .cpus."
        )
    return ExitCode.OK
