"""`matrixrun accept`: makes a run's measurements the baseline of later runs."""

from typing import TYPE_CHECKING

from matrixrun.cli.arguments import Arguments, Parser, add_run_folder
from matrixrun.cli.output import print_text
from matrixrun.core.errors import ConfigError, ExitCode
from matrixrun.core.plural import plural

if TYPE_CHECKING:
    from matrixrun.results.run import Run
    from matrixrun.storage.baseline_file import SuiteBaseline


def add_arguments(parser: Parser) -> None:
    add_run_folder(parser)


def execute(arguments: Arguments) -> ExitCode:
    from matrixrun.storage.baseline_file import (
        default_path,
        measurements_of_run,
        read_baseline,
        write_baseline,
    )
    from matrixrun.storage.journal import read_run
    from matrixrun.storage.run_folder import open_folder

    with open_folder(arguments.folder) as folder:
        run = read_run(folder)
    measured = measurements_of_run(run)
    if not measured:
        raise ConfigError(arguments.folder, "no attempt of this run passed, so it has nothing to accept")
    # Every file is read first, so that a damaged one leaves all of them as they were.
    earlier: dict[str, SuiteBaseline] = {}
    for suite in measured:
        if (path := default_path(suite)).is_absolute() or ".." in path.parts:
            raise ConfigError(arguments.folder, f"its suite is named {suite!r}, which cannot name a file")
        earlier[suite] = next(iter(read_baseline(path).values()), {}) if path.exists() else {}
    for suite, cells in measured.items():
        write_baseline(default_path(suite), suite, {**earlier[suite], **cells})
        kept = len(earlier[suite].keys() - cells.keys())
        others = f", and kept {kept:,} that this run did not measure" if kept else ""
        print_text(f"Accepted {plural(len(cells), 'cell')} into {default_path(suite)}{others}.")
    _print_caveats(run, measured)
    return ExitCode.OK


def _print_caveats(run: "Run", measured: "dict[str, SuiteBaseline]") -> None:
    from matrixrun.report.text import printable, shorten

    for record in run.records.values():
        cell, judgement = record.cell, run.judgement(record)
        is_accepted = cell.id in measured.get(cell.suite, {})
        if judgement.red or not (is_accepted or judgement.verdict == "skipped"):
            action = "accepted although it is red" if is_accepted else "not accepted"
            print_text(printable(shorten(f"  {cell.key} is {action}: {judgement.reason}", 400)))
