"""The list of commands. Each is a module in this folder, with `add_arguments` and `execute`."""

import itertools
from pathlib import Path

COMMANDS = {
    "run": "Run the cells and write the reports. This is the default command.",
    "plan": "Show the cells and their schedule, without starting anything.",
    "diagnose": "Name the root cause in any log.",
    "resume": "Run the cells that a run did not finish, in its folder.",
    "rerun": "Run the red cells of a run again, as a new run.",
    "debug": "Run one cell in this terminal, with live output, standard input and pdb.",
    "report": "Rebuild a run's reports, merge shards, or compare two runs.",
    "accept": "Make a run's metrics the baseline of later runs.",
    "check": "Validate every suite and its rules, without running anything.",
    "issues": "List the rules, with their links and last outcomes.",
    "audit": "Test whether each rule is still needed.",
    "shrink": "Reduce a red cell to the smallest config that fails the same way.",
    "bisect": "Find the commit or release at which a cell began to fail.",
    "init": "Write a small suite to start from.",
    "doctor": "Check this machine, and advise on what it lacks.",
    "schema": "Print the JSON Schema of suites or of rule files, for editors.",
    "completion": "Print a completion script for bash, zsh or fish.",
}

FLAGS_WITH_VALUE = {
    "--only",
    "--cell",
    "--cfg",
    "-c",
    "--info",
    "-i",
    "--config-dir",
    "-cd",
    "--into",
    "--compare",
    "--good",
    "--bad",
    "--repo",
    "--package",
    "--jobs",
}


def find_config_dirs(words: list[str]) -> list[Path]:
    """Return the values of --config-dir. Help and completion need them from lines that may not parse."""
    folders = [value for flag, value in itertools.pairwise(words) if flag in ("--config-dir", "-cd")]
    folders += [word.partition("=")[2] for word in words if word.startswith("--config-dir=")]
    return [Path(folder) for folder in folders]
