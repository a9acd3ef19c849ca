import os
import shutil
import subprocess

import builders as b
import pytest
from any_text import seeded, texts
from hypothesis import example, given
from hypothesis import strategies as st

from matrixrun.report.commands import rerun_command, shell_line
from matrixrun.report.text import inert, printable

arguments = texts(st.characters(codec="utf-8", exclude_characters="\0"))


# Only an interactive bash expands `!`, and that is where people paste.
@pytest.mark.parametrize("shell", [["sh"], ["bash", "--norc", "--noediting", "-i"]], ids=["sh", "bash"])
@seeded
@given(st.lists(arguments, min_size=1, max_size=5), st.booleans())
@example(["", "~", "a!b", "it's !!", "-\n%s\\n!x", "end\n\n", "##[x]'", "{a,b}", "*", "\t'\"`id`"], False)
def test_a_pasted_line_gives_back_the_words(shell, words, ascii_only):
    if not shutil.which(shell[0]):
        pytest.skip(f"there is no {shell[0]}")
    line = shell_line(["printf", "%s\\0", *words], ascii_only=ascii_only)
    env = {"PATH": os.defpath, "HISTFILE": "", "LC_ALL": "C.UTF-8"}
    done = subprocess.run(
        shell, input=f"{line}\n".encode(), capture_output=True, env=env, start_new_session=True
    )
    assert done.stdout.split(b"\0")[:-1] == [word.encode(errors="surrogateescape") for word in words]
    assert line.isascii() or not ascii_only
    if not any(word.endswith("\n") for word in words):
        assert inert(printable(line)) == line


@pytest.mark.parametrize(
    ("id", "pick"), [("a=1,b=x/y", "--cell a=1,b=x/y"), ("a=x y", "--cell 'a=x y'"), ("-a=1", "--cell=-a=1")]
)
def test_a_rerun_is_the_runs_arguments_and_the_cell(id, pick):
    cell = b.cell(id=id)
    assert rerun_command(b.run([cell]), cell) == f"matrixrun suite=demo -m {pick}"


def test_an_id_that_two_suites_share_is_picked_by_its_key():
    shared, own = b.cell(suite="a"), b.cell({"vars.n": 2}, suite="a")
    run = b.run([shared, own, b.cell(suite="b")])
    assert rerun_command(run, shared).endswith("--cell a:vars.n=1")
    assert rerun_command(run, own).endswith("--cell vars.n=2")
