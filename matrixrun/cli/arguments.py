"""The arguments that several commands share."""

import argparse
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from matrixrun.cli.commands import COMMANDS
from matrixrun.core.errors import ConfigError

if TYPE_CHECKING:
    from matrixrun.runner.request import RunRequest

Arguments = argparse.Namespace


class Parser(argparse.ArgumentParser):
    """Raises ConfigError, with a hint, where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        hint = f"see {self.prog} --help"
        if (unknown := message.removeprefix("unrecognized arguments: ")) != message and unknown[0] == "-":
            from matrixrun.cli.hints import unknown_flag_hint

            hint = unknown_flag_hint(unknown.split()[0], self._option_string_actions)
        # Before Python 3.12, argparse lists an optional positional among the required ones.
        message = message.removesuffix(", OVERRIDE")
        raise ConfigError(self.prog.removeprefix("matrixrun "), message, hint)


def build_parser(name: str) -> Parser:
    """Return a command's parser. The parsed arguments include the command's `execute` function."""
    command = importlib.import_module(f"matrixrun.cli.{name}")
    parser = Parser(prog=f"matrixrun {name}", description=COMMANDS[name], allow_abbrev=False)
    parser.set_defaults(execute=command.execute)
    command.add_arguments(parser)
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="log what the runner and the nodes do, on stderr"
    )
    return parser


def add_config_dir(parser: Parser) -> None:
    parser.add_argument(
        "--config-dir",
        "-cd",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help="also look here for suites and groups",
    )


def add_selection(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "overrides",
        nargs="*",
        metavar="OVERRIDE",
        help="KEY=VALUE, in Hydra's grammar: suite=vlm parallel.tp=2",
    )
    add("-m", "--multirun", action="store_true", help="allow sweeps: parallel.tp=1,2")
    add(
        "--only",
        action="append",
        default=[],
        metavar="FILTER",
        help="pick cells: 'parallel.tp>=2,model=llava*'",
    )
    add("--cell", action="append", default=[], metavar="ID", help="pick the cell with this id")
    add_config_dir(parser)


def add_json_flag(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_run_folder(parser: Parser) -> None:
    parser.add_argument("folder", metavar="RUN_DIR", help="a run's folder, such as reports/latest")


def make_request(arguments: Arguments) -> "RunRequest":
    from matrixrun.runner.request import RunRequest

    return RunRequest(
        overrides=arguments.overrides,
        multirun=arguments.multirun,
        config_dirs=arguments.config_dir,
        only=arguments.only,
        cells=arguments.cell,
    )
