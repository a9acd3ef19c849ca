"""`matrixrun schema`: prints the JSON Schema of suites or of rule files."""

import json
from pathlib import Path

from matrixrun.cli.arguments import Arguments, Parser
from matrixrun.cli.output import write
from matrixrun.core.errors import ExitCode

KINDS = ("suite", "rules")


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "kind", nargs="?", default="suite", choices=KINDS, help="a suite (the default), or a file of rules"
    )


def execute(arguments: Arguments) -> ExitCode:
    write(schema_text(arguments.kind))
    return ExitCode.OK


def schema_text(kind: str) -> str:
    from matrixrun.config import keys
    from matrixrun.config.schema import rules_schema, suite_schema
    from matrixrun.config.search_path import list_options

    own = sorted(list_options([], Path.cwd()).keys() - {"suite", "known_issues", *keys.ROOTS})
    return json.dumps(suite_schema(own) if kind == "suite" else rules_schema(own)) + "\n"
