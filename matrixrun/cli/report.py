"""`matrixrun report`: rebuilds a run's reports, merges shards, or compares two runs."""

import sys
from pathlib import Path

from matrixrun.cli.arguments import Arguments, Parser
from matrixrun.cli.output import print_text, publish_summary
from matrixrun.core.errors import ConfigError, ExitCode


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("folders", nargs="*", metavar="RUN_DIR", help="a run (default: reports/latest), or shards to merge")
    add("--into", metavar="DIR", help="merge into this new folder (default: a new one under reports/)")
    add("--compare", metavar="RUN_DIR", help="show what changed since this earlier run")
    add("--draft-rules", action="store_true", help="print a known-issue rule for each failure, to paste")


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
    path = next(iter(arguments.folders), "reports/latest")
    if arguments.draft_rules:
        if merging or arguments.compare is not None:
            raise ConfigError("--draft-rules", "it reads one run", "merge or compare in a command of its own")
        return _print_draft_rules(path)
    if merging and not arguments.folders:
        raise ConfigError("--into", "there is nothing to merge", "name the shards' folders")
    baseline = None
    if arguments.compare is not None:
        with open_folder(arguments.compare) as folder:
            baseline = read_run(folder)
    if merging:
        run, folder = merge_shards(arguments.folders, arguments.into)
    else:
        with open_folder(path) as folder:
            run = read_run(folder)
            if baseline is None:
                write_reports(run, folder)
    if merging or baseline is None:
        TerminalReporter(run, folder, sys.stdout).show_summary()
        publish_summary(folder)
        # A run's folder may have been moved to another machine, with its project.
        project = Path(run.started.folder) if Path(run.started.folder).is_dir() else Path.cwd()
        if trends := render_trends(run, load_history(history_path(run.started.settings, project))):
            print_text("\n" + trends.rstrip())
    if baseline:
        separator = "\n" if merging else ""
        print_text(separator + render_regressions(baseline, run))
    # A CI pipeline takes its result from the job that merges the shards.
    return run.exit_code if merging else ExitCode.OK


def _print_draft_rules(path: str) -> ExitCode:
    from matrixrun.results.failures.groups import failure_groups
    from matrixrun.results.failures.rule_draft import join_drafts
    from matrixrun.storage.journal import read_run
    from matrixrun.storage.run_folder import open_folder

    with open_folder(path) as folder:
        drafts = [group.draft for group in failure_groups(read_run(folder)) if group.draft]
    print_text(join_drafts(drafts).rstrip() if drafts else "# This run has no failure that a rule can cover.")
    return ExitCode.OK
