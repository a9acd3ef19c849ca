"""Finds the command in the arguments, runs it, and turns errors into text and exit codes."""

import contextlib
import signal
import sys
from collections.abc import Sequence

import matrixrun
from matrixrun.cli.commands import COMMANDS, FLAGS_WITH_VALUE
from matrixrun.cli.output import open_closed_streams, print_error, print_text, write
from matrixrun.core.errors import ConfigError, ExitCode, RunError


def main(argv: Sequence[str] | None = None) -> int:
    open_closed_streams()
    try:
        try:
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
        finally:
            # argparse and logging ignore a failed write, and leave its text in the buffer.
            write("", sys.stderr)
            write("")
    except ConfigError as error:
        print_error(str(error))
        return ExitCode.USAGE
    except RunError as error:
        print_error(str(error))
        return ExitCode.BROKEN
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except Exception:
        import traceback

        print_text(traceback.format_exc().rstrip(), sys.stderr)
        print_error("this is a fault in matrixrun itself")
        return ExitCode.BROKEN


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["--complete"] and words[1:]:
        from matrixrun.cli.completion import complete

        write("".join(f"{candidate}\n" for candidate in complete(*words[1:3])))
        return ExitCode.OK
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    if "--version" in words:
        write(f"matrixrun {matrixrun.__version__}\n")
        return ExitCode.OK
    name = pop_command(words)
    if name is None and (not words or {"-h", "--help"} & set(words)):
        from matrixrun.cli.help import help_text

        write(help_text(words) + "\n", sys.stdout if words else sys.stderr)
        return ExitCode.OK if words else ExitCode.USAGE
    from matrixrun.cli.arguments import build_parser
    from matrixrun.cli.verbose import log_to_stderr

    arguments = build_parser(name or "run").parse_intermixed_args(words)
    with log_to_stderr() if arguments.verbose else contextlib.nullcontext():
        return int(arguments.execute(arguments))


def pop_command(words: list[str]) -> str | None:
    """Remove and return the first word that is not a flag, a flag's value or an override."""
    for index, word in enumerate(words):
        if word.isidentifier() and not (index and words[index - 1] in FLAGS_WITH_VALUE):
            if word not in COMMANDS:
                from matrixrun.cli.hints import bare_word_hint

                raise ConfigError(
                    word, "this is neither a command nor KEY=VALUE", bare_word_hint(words, index)
                )
            return words.pop(index)
    return None
