"""Suggests corrections for words and flags that the command line does not accept."""

import itertools
from collections.abc import Collection
from pathlib import Path

from matrixrun.cell.drivers.transformers.vllm_arguments import is_vllm_only
from matrixrun.cli.commands import COMMANDS, FLAGS_WITH_VALUE, find_config_dirs
from matrixrun.config import keys
from matrixrun.config.search_path import list_options
from matrixrun.core import shell
from matrixrun.core.close_match import closest
from matrixrun.core.engine_spelling import standard_name
from matrixrun.core.errors import ConfigError, spelling_hint


def bare_word_hint(words: list[str], index: int) -> str:
    """Return a hint for a word that is neither a command nor an override."""
    word = words[index]
    # The word may be either half of `suite example`, `suite = example` or `--suite example`.
    nearby = [other for other in words[max(index - 1, 0) : index + 3] if other != "="]
    for key, value in itertools.pairwise([*nearby, "VALUE"]):
        if word in (key, value) and (override := _as_override(key.removesuffix("="), value)):
            return f"write {override}"
    if index and words[index - 1].startswith("--") and "=" not in (flag := words[index - 1]):
        suggestion = spelling_hint(flag, FLAGS_WITH_VALUE)
        return f"it follows {flag}, which is not a flag that takes a value; {suggestion}"
    for group, names in list_options(find_config_dirs(words), Path.cwd()).items():
        if word in names:
            return f"write {group}={word}"
    return f"{spelling_hint(word, COMMANDS)}\n  matrixrun --help lists the commands and the suites"


def unknown_flag_hint(word: str, flags: Collection[str]) -> str:
    flag, _, value = word.partition("=")
    if override := _as_override(flag, value or "VALUE"):
        return f"a key takes no dashes: write {override}"
    if not closest(flag, flags) and is_vllm_only(standard_name(flag)):
        return _engine_key_hint(f"engine.{flag.lstrip('-')}", value or "VALUE")
    return spelling_hint(flag, flags)


def _engine_key_hint(key: str, value: str) -> str:
    try:
        keys.require(key, key)
    except ConfigError as error:
        return error.hint or error.problem
    return f"an argument of the engine is a key: write {shell.quote(f'{key}={value}')}"


def _as_override(key: str, value: str) -> str | None:
    """Return KEY=VALUE, quoted for a shell, if `key` is a config key once its dashes are removed."""
    key = key.lstrip("-").replace("-", "_")
    if "=" not in key and (key in ("suite", *keys.GROUPS) or keys.find(key)):
        return shell.quote(f"{key}={value.removeprefix('=')}")
    return None
