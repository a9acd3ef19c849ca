"""`matrixrun diagnose`: prints the root cause in a saved log."""

import sys
from io import BufferedReader
from pathlib import Path
from typing import cast

from matrixrun.cli.arguments import Arguments, Parser, add_config_dir, add_json_flag
from matrixrun.cli.log_file import diagnose_log
from matrixrun.cli.output import print_json, print_text
from matrixrun.config.causes import load_causes
from matrixrun.config.search_path import conf_dirs
from matrixrun.core.errors import ConfigError, ExitCode
from matrixrun.diagnose.patterns import ErrorPatterns


def add_arguments(parser: Parser) -> None:
    parser.add_argument("log", metavar="LOG", help="a file, which may be gzipped; - is standard input")
    add_json_flag(parser)
    add_config_dir(parser)


def execute(arguments: Arguments) -> ExitCode:
    patterns = ErrorPatterns(load_causes(conf_dirs(arguments.config_dir, Path.cwd())))
    try:
        with sys.stdin.buffer if arguments.log == "-" else Path(arguments.log).open("rb") as stream:
            cause = diagnose_log(cast(BufferedReader, stream), patterns)
    except OSError as error:
        raise ConfigError(arguments.log, f"cannot be read: {error.strerror or error}") from error
    if arguments.json:
        # A saved log is no part of an attempt.
        fields = cause and {name: value for name, value in vars(cause).items() if name != "part"}
        print_json({"cause": fields})
    elif cause is None:
        print_text("No cause: the log shows no failure.")
    else:
        fields = {"kind": cause.kind, "line": cause.line, "code": cause.code}
        heading = f"{cause.type}: {cause.message}" if cause.message else cause.type
        rows = [f"  {name}  {value}" for name, value in fields.items() if value]
        print_text("\n".join([heading.replace("\n", "\n  | "), *rows]))
    return ExitCode.OK
