"""`matrixrun bisect`: finds the first commit or release at which a cell fails."""

import functools
import sys
from pathlib import Path

from matrixrun.cli.arguments import Arguments, Parser, add_json_flag, add_selection, make_request
from matrixrun.cli.output import print_json, print_text
from matrixrun.core.errors import ConfigError, ExitCode


def add_arguments(parser: Parser) -> None:
    add_selection(parser)
    add = parser.add_argument
    add(
        "--good",
        required=True,
        metavar="A",
        help="where the cell passes: a commit, a release, or several packages as NAME==VERSION,...",
    )
    add("--bad", required=True, metavar="B", help="where it fails, in the same form")
    add("--repo", type=Path, metavar="DIR", help="search this repository, and not the working folder's")
    add("--package", metavar="NAME", help="search the releases of this package")
    add("--jobs", type=int, metavar="N", help="how many tries may run at once (default: as many as fit)")
    add_json_flag(parser)


def execute(arguments: Arguments) -> ExitCode:
    from matrixrun.triage.bisect.bisect import Range, bisect
    from matrixrun.triage.bisect.processes import Stopped

    if arguments.repo and arguments.package:
        raise ConfigError("bisect", "it takes --repo or --package, and not both")
    if arguments.jobs is not None and arguments.jobs < 1:
        raise ConfigError(f"--jobs {arguments.jobs}", "this must be at least 1")
    searched = Range(good=arguments.good, bad=arguments.bad, repo=arguments.repo, package=arguments.package)
    log = functools.partial(print_text, stream=sys.stderr)
    try:
        result = bisect(make_request(arguments), searched, arguments.jobs, log)
    except Stopped as stopped:
        return stopped.exit_code
    if arguments.json:
        print_json(result.to_json())
    else:
        print_text(f"\n{result.to_text()}")
    return result.exit_code
