import shutil
import subprocess

import builders as b
import pytest
from suite_project import COMMAND, Project

from matrixrun.matrix.filters import select
from matrixrun.report.commands import rerun_command


@pytest.mark.parametrize(
    ("id", "selector"),
    [
        ("a=1,b=x/y", "--cell a=1,b=x/y"),
        ("a=x y", "--cell 'a=x y'"),
        ("a='x y'", "--cell \"a='x y'\""),
        ("-a=1", "--cell=-a=1"),
    ],
)
def test_the_rerun_command_is_the_runs_arguments_plus_the_cell(id, selector):
    cell = b.cell(id=id)
    assert rerun_command(b.run([cell]), cell) == f"matrixrun suite=demo -m {selector}"


def test_an_id_that_two_suites_share_is_selected_by_its_key():
    shared, own = b.cell(suite="a"), b.cell({"vars.n": 2}, suite="a")
    run = b.run([shared, own, b.cell(suite="b")])
    assert rerun_command(run, shared).endswith("--cell a:vars.n=1")
    assert rerun_command(run, own).endswith("--cell vars.n=2")


@pytest.mark.parametrize("shell", ["sh", "bash", "zsh", "fish"])
def test_a_rerun_command_selects_its_cell_in_every_shell(tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"there is no {shell}")
    values = r"""["it's", 'a b', '{"a": 1}', '$HOME!', 'a\\b', '2', [x, y]]"""
    matrix = Project(tmp_path).matrix(f"{COMMAND}matrix: {{vars.a: {values}}}")
    commands = [rerun_command(b.run(matrix.cells), cell) for cell in matrix.cells]
    assert not any("'\"'\"'" in command for command in commands)
    script = "\n".join(command.replace("matrixrun", "printf '%s\\n'", 1) for command in commands)
    words = subprocess.check_output([shell, "-c", script], text=True).splitlines()
    assert [select(matrix, [], [name]).cells for name in words[3::4]] == [(cell,) for cell in matrix.cells]
