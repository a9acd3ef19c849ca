import os
import shutil
import subprocess

import builders as b
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from text_strategies import seeded, texts

from matrixrun.report.commands import rerun_command, shell_line
from matrixrun.report.text import escape_ci_commands, printable

arguments = texts(st.characters(codec="utf-8", exclude_characters="\0"))


# bash runs interactively, as it does for users, because only then does it expand `!`.
@pytest.mark.parametrize("shell", [["sh"], ["bash", "--norc", "--noediting", "-i"]], ids=["sh", "bash"])
@seeded
@given(st.lists(arguments, min_size=1, max_size=5), st.booleans())
@example(["", "~", "a!b", "it's !!", "-\n%s\\n!x", "end\n\n", "##[x]'", "{a,b}", "*", "\t'\"`id`"], False)
def test_a_shell_parses_a_quoted_line_into_the_same_words(shell, words, ascii_only):
    if not shutil.which(shell[0]):
        pytest.skip(f"there is no {shell[0]}")
    line = shell_line(["printf", "%s\\0", *words], ascii_only=ascii_only)
    env = {"PATH": os.defpath, "HISTFILE": "", "LC_ALL": "C.UTF-8"}
    process = subprocess.run(
        shell, input=f"{line}\n".encode(), capture_output=True, env=env, start_new_session=True
    )
    assert process.stdout.split(b"\0")[:-1] == [word.encode(errors="surrogateescape") for word in words]
    assert line.isascii() or not ascii_only
    if not any(word.endswith("\n") for word in words):
        assert escape_ci_commands(printable(line)) == line


@pytest.mark.parametrize(
    ("id", "selector"),
    [("a=1,b=x/y", "--cell a=1,b=x/y"), ("a=x y", "--cell 'a=x y'"), ("-a=1", "--cell=-a=1")],
)
def test_the_rerun_command_is_the_runs_arguments_plus_the_cell(id, selector):
    cell = b.cell(id=id)
    assert rerun_command(b.run([cell]), cell) == f"matrixrun suite=demo -m {selector}"


def test_an_id_that_two_suites_share_is_selected_by_its_key():
    shared, own = b.cell(suite="a"), b.cell({"vars.n": 2}, suite="a")
    run = b.run([shared, own, b.cell(suite="b")])
    assert rerun_command(run, shared).endswith("--cell a:vars.n=1")
    assert rerun_command(run, own).endswith("--cell vars.n=2")
