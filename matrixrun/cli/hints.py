"""What was probably meant by a word that the command line does not take."""

import itertools
import shlex
from collections.abc import Iterable
from pathlib import Path

from matrixrun.cli.commands import COMMANDS, FLAGS_WITH_VALUE, config_dirs_in
from matrixrun.config import keys
from matrixrun.config.search_path import list_options
from matrixrun.core.errors import spelling_hint


def for_bare_word(words: list[str], at: int) -> str:
    word = words[at]
    # The word may be either half of `suite example`, `suite = example` or `--suite example`.
    around = [each for each in words[max(at - 1, 0) : at + 3] if each != "="]
    for key, value in itertools.pairwise([*around, "VALUE"]):
        if word in (key, value) and (override := _as_override(key.removesuffix("="), value)):
            return f"write {override}"
    if at and words[at - 1].startswith("--") and "=" not in (flag := words[at - 1]):
        return (
            f"it follows {flag}, which is no flag that takes a value; {spelling_hint(flag, FLAGS_WITH_VALUE)}"
        )
    for group, names in list_options(config_dirs_in(words), Path.cwd()).items():
        if word in names:
            return f"write {group}={word}"
    return f"{spelling_hint(word, COMMANDS)}\n  matrixrun --help lists the commands and the suites"


def for_flag(word: str, flags: Iterable[str]) -> str:
    flag, _, value = word.partition("=")
    if override := _as_override(flag, value or "VALUE"):
        return f"a key takes no dashes: write {override}"
    return spelling_hint(flag, flags)


def _as_override(key: str, value: str) -> str | None:
    key = key.lstrip("-").replace("-", "_")
    if "=" not in key and (key in ("suite", *keys.GROUPS) or keys.find(key)):
        return shlex.quote(f"{key}={value.removeprefix('=')}")
    return None
