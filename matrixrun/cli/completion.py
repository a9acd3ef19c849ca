"""`matrixrun completion`. Its scripts ask `matrixrun --complete` each time, so they never go stale."""

import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from matrixrun.cli.arguments import Arguments, Parser, build_parser
from matrixrun.cli.commands import COMMANDS, FLAGS_WITH_VALUE, config_dirs_in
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
# A shell puts a candidate on the line as it is, so a file's name must not be able to add to the command.
_PLAIN = re.compile(r"[\w./@+=,~-]+")


def declare(parser: Parser) -> None:
    parser.add_argument("shell", choices=list(_SCRIPTS))
    parser.epilog = (
        'In ~/.bashrc: eval "$(matrixrun completion bash)", and likewise in ~/.zshrc.'
        " In config.fish: matrixrun completion fish | source"
    )


def execute(arguments: Arguments) -> ExitCode:
    print(_SCRIPTS[arguments.shell], flush=True)
    return ExitCode.OK


def complete(line: str, tail: str | None = None) -> list[str]:
    """The ways to finish the line's last word. Bash replaces only a `tail` of it: what follows `=`."""
    try:
        # The mark keeps an empty last word, and an unclosed quote means that there is nothing to offer.
        *before, marked = shlex.split(f"{line}\0")[1:]
        word = marked[:-1]
        found = {each for each in _candidates(before, word) if each.startswith(word)}
    except (ValueError, ConfigError):
        return []
    kept = 0 if tail is None else len(word.removesuffix(tail))
    return sorted(each[kept:] for each in found if _PLAIN.fullmatch(each))


def _candidates(before: list[str], word: str) -> Iterator[str]:
    bare = (each for flag, each in zip(["", *before], before, strict=False) if flag not in FLAGS_WITH_VALUE)
    command = next((each for each in bare if each in COMMANDS), None)
    actions = build_parser(command or "run")._actions
    flags = {flag: action for action in actions for flag in action.option_strings}
    if before and before[-1] in flags and flags[before[-1]].nargs != 0:
        if before[-1] == "--only":
            yield from _overrides(before, word)
        yield from flags[before[-1]].choices or ()
        return
    if word.startswith("-"):
        yield from [*flags, *([] if before else ["--version"])]
        return
    if command is None:
        yield from COMMANDS
    positionals = [action for action in actions if not action.option_strings]
    if positionals and command and command == before[-1] and positionals[0].dest != "overrides":
        yield from positionals[0].choices or ()
    elif any(action.dest == "overrides" for action in positionals):
        yield from _overrides(before, word)


def _overrides(before: list[str], word: str) -> Iterator[str]:
    options = list_options([folder.expanduser() for folder in config_dirs_in(before)], Path.cwd())
    written, equals, values = word.partition("=")
    name = written.lstrip("+~")
    if equals:
        done = values[: values.rfind(",") + 1]
        known = options.get(name) or (_choices(keys.KEYS[name].type.schema) if name in keys.KEYS else ())
        yield from (f"{written}={done}{each}" for each in known if each not in done.split(","))
        return
    names = [f"{group}=" for group in ("suite", *keys.GROUPS)]
    names += [f"{key.stem}{'.' if key.is_open else '='}" for key in keys.KEYS.values()]
    for each in names:
        # One level at a time keeps the list short.
        dot = each.find(".", len(name))
        yield written.removesuffix(name) + (each if dot < 0 else each[: dot + 1])


def _choices(schema: Mapping[str, Any]) -> list[str]:
    own = (
        ["true", "false"]
        if schema.get("type") == "boolean"
        else schema.get("enum", schema.get("examples", []))
    )
    return [*own, *(each for inner in schema.get("anyOf", ()) for each in _choices(inner))]
