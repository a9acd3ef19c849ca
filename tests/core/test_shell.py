import itertools
import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import matrixrun
from matrixrun.core import shell
from matrixrun.report.text import escape_ci_commands, printable

# bash and zsh run interactively, as they do for users, because only then do they expand `!`.
SHELLS = {
    "sh": [],
    "bash": ["--norc", "--noediting", "-i"],
    "zsh": ["-f", "-i", "+Z"],
    "fish": ["--no-config"],
}
PIECES = [*"'\"\\$!`#~=%*?{}[](),;&|<>^ -a\t\né\x1b\u2028\udcff", "##[", "::", "%self", "=sh", "$HOME", "%s"]


def words():
    generator = random.Random(1)
    longer = ["".join(generator.choices(PIECES, k=generator.randint(3, 8))) for _ in range(300)]
    return ["", *PIECES, *map("".join, itertools.product(PIECES[:16], repeat=2)), *longer]


@pytest.mark.parametrize("ascii_only", [False, True])
@pytest.mark.parametrize("name", SHELLS)
def test_a_shell_reads_a_command_as_the_same_words(name, ascii_only):
    if not shutil.which(name):
        pytest.skip(f"there is no {name}")
    lines = [shell.join(["printf", "%s\\0", word], ascii_only=ascii_only) for word in words()]
    process = subprocess.run(
        [name, *SHELLS[name]],
        input="\n".join([*lines, ""]).encode(),
        capture_output=True,
        env={"PATH": os.defpath, "HISTFILE": "", "LC_ALL": "C.UTF-8"},
        start_new_session=True,
    )
    assert process.stdout.split(b"\0")[:-1] == [word.encode(errors="surrogateescape") for word in words()]
    assert all(line.isascii() for line in lines) or not ascii_only


def test_a_report_shows_a_command_unchanged():
    for word in words():
        if not word.endswith("\n"):
            assert escape_ci_commands(printable(shell.quote(word))) == shell.quote(word)


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        ("model=Org/x,parallel.tp=2", "model=Org/x,parallel.tp=2"),
        ("parallel.tp>=2", "'parallel.tp>=2'"),
        ('engine.x={"a": 1}', """'engine.x={"a": 1}'"""),
        ("vars.a='x y',b=2", '''"vars.a='x y',b=2"'''),
        ("a='${b}'", '''"a='\\${b}'"'''),
        ("it's done!", "'it'\\''s done!'"),
    ],
)
def test_a_word_gets_the_plainest_quotes_that_work(word, quoted):
    assert shell.quote(word) == quoted


def test_no_other_module_quotes_for_a_shell():
    sources = Path(matrixrun.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if re.search(r"shlex\.(quote|join)", path.read_text())] == []
