import builders as b
import pytest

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
