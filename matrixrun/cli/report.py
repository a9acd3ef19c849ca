"""`matrixrun report`."""

import sys
from pathlib import Path

from matrixrun.cli.arguments import Arguments, Parser
from matrixrun.cli.output import publish_summary, say
from matrixrun.core.errors import ConfigError, ExitCode


def declare(parser: Parser) -> None:
    add = parser.add_argument
    add("folders", nargs="*", metavar="RUN_DIR", help="a run (default: reports/latest), or shards to merge")
    add("--into", metavar="DIR", help="merge into this new folder (default: a new one under reports/)")
    add("--compare", metavar="RUN_DIR", help="say what changed since this earlier run")


def execute(arguments: Arguments) -> ExitCode:
    from matrixrun.report.regressions import render_regressions
    from matrixrun.report.terminal.reporter import TerminalReporter
    from matrixrun.report.trends import render_trends
    from matrixrun.report.writer import write_reports
    from matrixrun.runner.merge import merge_shards
    from matrixrun.storage.history.store import history_path, load_history
    from matrixrun.storage.journal import read_run
    from matrixrun.storage.run_folder import open_folder

    merging = len(arguments.folders) > 1 or arguments.into is not None
    if merging and not arguments.folders:
        raise ConfigError("--into", "there is nothing to merge", "name the shards' folders")
    earlier = None
    if arguments.compare is not None:
        with open_folder(arguments.compare) as folder:
            earlier = read_run(folder)
    if merging:
        run, folder = merge_shards(arguments.folders, arguments.into)
    else:
        with open_folder(next(iter(arguments.folders), "reports/latest")) as folder:
            run = read_run(folder)
            if earlier is None:
                write_reports(run, folder)
    if merging or earlier is None:
        TerminalReporter(run, folder, sys.stdout).show_summary()
        publish_summary(folder)
        # A run's folder may have been moved to another machine, with its project.
        project = Path(run.started.folder) if Path(run.started.folder).is_dir() else Path.cwd()
        if trends := render_trends(run, load_history(history_path(run.started.settings, project))):
            say("\n" + trends.rstrip())
    if earlier:
        say("\n" * merging + render_regressions(earlier, run))
    # The job that merges is the one that a pipeline waits for.
    return run.exit_code if merging else ExitCode.OK
