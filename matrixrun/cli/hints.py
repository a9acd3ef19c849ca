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

# What matrixrun has in place of the flags that users of pytest and Hydra type from habit.
_EQUIVALENTS = {
    flag: hint
    for flags, hint in {
        ("-k",): "to pick cells, use --only; to pass it to pytest, write 'pytest.args=[-k,NAME]'",
        ("--collect-only", "--co", "--dry-run"): "matrixrun plan lists the cells, and runs none",
        ("-x", "--exitfirst", "--maxfail"): "to stop at the first red cell, write max_failures=1",
        ("-s", "--pdb"): "matrixrun debug runs one cell with live output and pdb",
        ("--lf", "--last-failed"): "matrixrun rerun reports/latest runs the red cells again",
        ("-n", "--numprocesses"): "as many cells run at once as fit; for fewer, lower cluster.cpus",
        ("--junitxml", "--junit-xml"): "every run writes junit.xml; reports.dir chooses the folder",
        ("-cn", "--config-name"): "to choose a config, write suite=NAME",
        ("-cp", "--config-path"): "to add a folder of configs, use --config-dir",
    }.items()
    for flag in flags
}


def bare_word_hint(words: list[str], index: int) -> str:
    """Return a hint for a word that is neither a command nor an override."""
    word = words[index]
    previous = words[index - 1] if index else ""
    if previous in _EQUIVALENTS:
        return _EQUIVALENTS[previous]
    # The word may be either half of `suite example`, `suite = example` or `--suite example`.
    nearby = [other for other in words[max(index - 1, 0) : index + 3] if other != "="]
    for key, value in itertools.pairwise([*nearby, "VALUE"]):
        if word in (key, value) and (override := _as_override(key.removesuffix("="), value)):
            return f"write {override}"
    if previous.startswith("--") and "=" not in previous:
        suggestion = spelling_hint(previous, FLAGS_WITH_VALUE)
        return f"it follows {previous}, which is not a flag that takes a value; {suggestion}"
    for group, names in list_options(find_config_dirs(words), Path.cwd()).items():
        if word in names:
            return f"write {group}={word}"
    if word.startswith("test") and Path(word).is_dir():
        return f"for pytest's tests, write pytest.tests={word}"
    if previous == "-m" and not closest(word, COMMANDS):
        return f"-m allows sweeps; to pick pytest's tests by a mark, write 'pytest.args=[-m,{word}]'"
    return f"{spelling_hint(word, COMMANDS)}\n  matrixrun --help lists the commands and the suites"


def unknown_flag_hint(word: str, flags: Collection[str]) -> str:
    flag, _, value = word.partition("=")
    if flag in _EQUIVALENTS:
        return _EQUIVALENTS[flag]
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
