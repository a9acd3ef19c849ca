"""What a user of pytest, Hydra, a shell or a CI system types from habit gets a hint that works."""

import shlex

import pytest

import matrixrun
from matrixrun.cli.main import main


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    (tmp_path / "tests").mkdir()
    monkeypatch.chdir(tmp_path)

    def run(line):
        assert main(shlex.split(line)) == 2
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("tests", "write pytest.tests=tests\n"),
        ("tests/", "write pytest.tests=tests/\n"),
        ("tests/test_a.py::test_b[1]", "write pytest.tests=tests/test_a.py::test_b\n"),
        ("suites/nightly", "write suite=suites/nightly\n"),
        ("suite=smoke -k lora", "pytest.args=[-k,NAME]"),
        ("suite=smoke -k 'not lora'", "pytest.args=[-k,NAME]"),
        ("suite=smoke -m slow", "pytest.args=[-m,slow]"),
        ("suite=smoke -m paln", "did you mean 'plan'?"),
        ("suite=smoke --collect-only", "matrixrun plan"),
        ("suite=smoke --maxfail=2", "max_failures"),
        ("suite=smoke --pdb", "matrixrun debug"),
        ("suite=smoke -n 2", "cluster.cpus"),
        ("--config-name nightly", "write suite=NAME"),
        ("suite=smoke vars.x=${dataset.prompt}", "${oc.select:dataset.prompt,DEFAULT}"),
        ("suite=smoke vars.x=${HOME}", "${oc.env:HOME}"),
    ],
)
def test_the_hint_names_what_to_use_instead(refusal, line, hint):
    assert hint in refusal(line)


@pytest.mark.parametrize(
    ("typed", "meant"), [("echo hi", ["echo", "hi"]), ("echo hi | wc", ["sh", "-c", "echo hi | wc"])]
)
def test_the_hint_for_a_command_in_one_string_can_be_pasted(refusal, typed, meant):
    hint = refusal(f"plan 'command={typed}'").partition("  write ")[2]

    assert matrixrun.load(*shlex.split(hint)).cells[0].config["command"] == meant


@pytest.mark.parametrize("field", ["include", "exclude"])
def test_rows_inside_the_matrix_as_in_github_actions_are_told_where_to_go(refusal, tmp_path, field):
    (tmp_path / "s.yaml").write_text(f"set: {{command: [echo]}}\nmatrix:\n  {field}: [{{vars.a: 3}}]\n")

    assert f"s.yaml:3: {field} is not an axis\n  put it beside `matrix`" in refusal("plan suite=s.yaml")
