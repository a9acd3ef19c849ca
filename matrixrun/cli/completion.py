"""`matrixrun completion`: prints a script that calls `matrixrun --complete` for its candidates."""

import itertools
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from matrixrun.cli.arguments import Arguments, Parser, build_parser
from matrixrun.cli.commands import COMMANDS, FLAGS_WITH_VALUE, find_config_dirs
from matrixrun.cli.output import write
from matrixrun.config import keys
from matrixrun.config.search_path import list_options
from matrixrun.core.errors import ConfigError, ExitCode

_SCRIPTS = {
    "bash": """\
_matrixrun() {
  mapfile -t COMPREPLY < <("${1/#\\~/$HOME}" --complete "${COMP_LINE:0:COMP_POINT}" "$2" 2>/dev/null)
  if [[ ${COMPREPLY[0]-} == *[=.] ]]; then compopt -o nospace; fi
}
complete -o default -F _matrixrun matrixrun""",
    "zsh": """\
_matrixrun() {
  local -a found
  found=(${(f)"$(${~words[1]} --complete "${words[1,CURRENT-1]} $PREFIX" 2>/dev/null)"})
  if (( $#found )); then
    compadd -Q -S '' -- ${(M)found:#*[=.]}
    compadd -Q -- ${found:#*[=.]}
    return 0
  fi
  compset -P '*='
  _files
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
compdef _matrixrun matrixrun""",
    "fish": """\
function __matrixrun
    set -l found (matrixrun --complete (commandline -cp | string collect) 2>/dev/null)
    if set -q found[1]
        printf '%s\\n' $found
    else
        __fish_complete_path (commandline -ct)
    end
end
complete -c matrixrun -f -a '(__matrixrun)'""",
}
# A shell inserts a candidate unquoted, so one made from a file's name must have no special characters.
_SHELL_SAFE = re.compile(r"[\w./@+=,~-]+")


def add_arguments(parser: Parser) -> None:
    parser.add_argument("shell", choices=list(_SCRIPTS))
    parser.epilog = (
        'In ~/.bashrc: eval "$(matrixrun completion bash)", and likewise in ~/.zshrc.'
        " In config.fish: matrixrun completion fish | source"
    )


def execute(arguments: Arguments) -> ExitCode:
    write(_SCRIPTS[arguments.shell] + "\n")
    return ExitCode.OK


def complete(line: str, tail: str | None = None) -> list[str]:
    """Return the completions of the line's last word. Bash replaces only `tail`, the part after `=`."""
    try:
        # The NUL preserves an empty last word. An unclosed quote raises ValueError.
        *previous, marked = shlex.split(f"{line}\0")[1:]
        word = marked[:-1]
        matches = {candidate for candidate in _candidates(previous, word) if candidate.startswith(word)}
    except (ValueError, ConfigError):
        return []
    start = 0 if tail is None else len(word.removesuffix(tail))
    return sorted(match[start:] for match in matches if _SHELL_SAFE.fullmatch(match))


def _candidates(previous: list[str], word: str) -> Iterator[str]:
    pairs = itertools.pairwise(["", *previous])
    command = next((name for flag, name in pairs if name in COMMANDS and flag not in FLAGS_WITH_VALUE), None)
    actions = build_parser(command or "run")._actions
    flags = {flag: action for action in actions for flag in action.option_strings}
    if previous and previous[-1] in flags and flags[previous[-1]].nargs != 0:
        if previous[-1] == "--only":
            yield from _override_candidates(previous, word)
        yield from flags[previous[-1]].choices or ()
        return
    if word.startswith("-"):
        yield from [*flags, *([] if previous else ["--version"])]
        return
    if command is None:
        yield from COMMANDS
    positionals = [action for action in actions if not action.option_strings]
    if positionals and command and command == previous[-1] and positionals[0].dest != "overrides":
        yield from positionals[0].choices or ()
    elif any(action.dest == "overrides" for action in positionals):
        yield from _override_candidates(previous, word)


def _override_candidates(previous: list[str], word: str) -> Iterator[str]:
    options = list_options([folder.expanduser() for folder in find_config_dirs(previous)], Path.cwd())
    written, equals, values = word.partition("=")
    name = written.lstrip("+~")
    if equals:
        done = values[: values.rfind(",") + 1]
        known = options.get(name.partition("@")[0]) or (
            _choices(keys.KEYS[name].type.schema) if name in keys.KEYS else ()
        )
        yield from (f"{written}={done}{value}" for value in known if value not in done.split(","))
        return
    names = [f"{group}=" for group in options if group != "known_issues"]
    names += [f"{key.stem}{'.' if key.is_open else '='}" for key in keys.KEYS.values()]
    for full_name in names:
        # One level at a time keeps the list short.
        dot = full_name.find(".", len(name))
        yield written.removesuffix(name) + (full_name if dot < 0 else full_name[: dot + 1])


def _choices(schema: Mapping[str, Any]) -> list[str]:
    """Return the values that a JSON Schema lists or suggests."""
    if schema.get("type") == "boolean":
        return ["true", "false"]
    nested = [value for alternative in schema.get("anyOf", ()) for value in _choices(alternative)]
    return [*schema.get("enum", schema.get("examples", [])), *nested]
