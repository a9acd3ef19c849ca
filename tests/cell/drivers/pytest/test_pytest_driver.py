"""A team's existing tests, run as cells without a change."""

import pytest
from project import Project

import matrixrun

pytestmark = pytest.mark.ray

TESTS = """
    import logging
    import os
    import subprocess
    import sys

    import pytest

    @pytest.fixture
    def broken():
        raise ConnectionRefusedError("no server")

    @pytest.fixture
    def untidy():
        yield
        raise OSError("cannot tidy up")

    def test_config(cell_config, capsys):
        print("captured")
        assert (cell_config.vars.n, capsys.readouterr().out) == (7, "captured\\n")
        assert "PYTEST_XDIST_WORKER" not in os.environ

    @pytest.mark.parametrize("word", ["a, b::c", "${x}"])
    def test_word(word):
        assert word == "${x}"

    def test_known():
        [][3]

    def test_handled_before():
        try:
            {}["harmless"]
        except KeyError:
            logging.exception("carrying on")
        raise ValueError("the real one")

    def test_dead_worker():
        subprocess.run([sys.executable, "-c", "[1][5]"])
        raise RuntimeError("Engine core initialization failed. See root cause above.")

    def test_setup(broken): ...

    def test_teardown(untidy): ...

    def test_fail():
        pytest.fail("not good enough")

    def test_exit():
        os._exit(0)

    @pytest.mark.skip(reason="needs Hopper")
    def test_skip(): ...

    @pytest.mark.xfail(reason="old bug")
    def test_xfail():
        assert False

    @pytest.mark.xfail(reason="old bug", strict=True)
    def test_xpass(): ...
"""
SUITE = """
    set: {vars.n: 7, retry.attempts: 1}
    cases:
      each: {set: {pytest.tests: [tests/test_a.py, tests/unread]}}
      file: {set: {pytest.tests: [tests/files, "tests/test_a.py::test_config"], pytest.per: file}}
    known_issues:
      index: {issue: "a/b#1", reason: Known., error: IndexError, when: {pytest.test: ["*known", "*files*"]}}
"""
FILES = {
    "pytest.ini": "[pytest]\naddopts = -n 2 -x --tb=no --color=yes\n",
    "tests/test_a.py": TESTS,
    "tests/unread/test_import.py": "import no_such_module\n",
    "tests/unread/test_absent.py": "import pytest\npytest.importorskip('no_such_module')\n",
    "tests/files/test_same.py": "def test_a(): [][1]\ndef test_b(): [][2]\ndef test_c(): ...\n",
    "tests/files/test_mixed.py": "def test_a(): [][1]\ndef test_b(): {}[2]\n",
    "suites/s.yaml": SUITE,
}


def make_project(path):
    project = Project(path)
    for name, text in FILES.items():
        project.write(name, text)
    return project


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    outcome = make_project(tmp_path_factory.mktemp("my prójéct")).run("suite=s")
    assert outcome.code == 1, outcome.output
    return {
        (
            cell["axes"]["case"],
            cell["axes"]["pytest.test"].rpartition("/")[2].removeprefix("test_a.py::"),
        ): cell
        for cell in outcome.results["cells"]
    }


@pytest.mark.parametrize(
    ("case", "test", "verdict", "message"),
    [
        ("each", "test_config", "passed", ""),
        ("each", "test_word[${x}]", "passed", ""),
        ("each", "test_word[a, b::c]", "failed", "AssertionError: assert 'a, b::c' == '${x}'"),
        ("each", "test_known", "xfailed", "Known."),
        ("each", "test_handled_before", "failed", "ValueError: the real one"),
        ("each", "test_dead_worker", "failed", "IndexError: list index out of range"),
        ("each", "test_setup", "failed", "ConnectionRefusedError: no server"),
        ("each", "test_teardown", "failed", "OSError: cannot tidy up"),
        ("each", "test_fail", "failed", "Failed: not good enough"),
        ("each", "test_exit", "failed", "NoResult"),
        ("each", "test_skip", "skipped", "needs Hopper"),
        ("each", "test_xfail", "xfailed", "expects it to fail: old bug"),
        ("each", "test_xpass", "failed", "XPASS(strict)"),
        ("each", "test_import.py", "failed", "ModuleNotFoundError: No module named 'no_such_module'"),
        ("each", "test_absent.py", "skipped", "could not import 'no_such_module'"),
        ("file", "test_a.py", "passed", ""),
        ("file", "test_same.py", "xfailed", "Known."),
        ("file", "test_mixed.py", "failed", "2 tests failed in different ways: test_a, test_b"),
    ],
)
def test_a_test_ends_as_its_cell_does(cells, case, test, verdict, message):
    cell = cells[case, test]
    assert cell["verdict"] == verdict, cell["reason"]
    assert message in cell["reason"]


def test_a_cause_has_the_line_of_the_test_and_nothing_else_is_a_cell(cells):
    assert cells["each", "test_known"]["attempts"][0]["cause"]["code"] == "[][3]"
    assert len(cells) == 18


def test_the_tests_are_an_axis_like_any_other(tmp_path):
    make_project(tmp_path).write(
        "suites/t.yaml",
        """
        set: {pytest.tests: ./tests/test_a.py, pytest.args: [-k, word or skip]}
        matrix: {vars.n: [1, 2]}
        exclude: [{vars.n: 2, pytest.test: "!=*skip"}]
        adjust: [{when: {pytest.test: "*skip"}, set: {resources.gpus: 2}}]
        """,
    )

    cells = matrixrun.load("suite=t", cwd=tmp_path).cells

    assert [(cell.id, cell.config["resources"]["gpus"]) for cell in cells] == [
        ("pytest.test='tests/test_a.py::test_word[a, b::c]',vars.n=1", None),
        ("pytest.test='tests/test_a.py::test_word[${x}]',vars.n=1", None),
        ("pytest.test=tests/test_a.py::test_skip,vars.n=1", 2),
        ("pytest.test=tests/test_a.py::test_skip,vars.n=2", 2),
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["pytest.tests=tests/nope.py"], "not found: tests/nope.py"),
        (["pytest.tests=tests/files", "pytest.args=[-k,nothing]"], "finds no tests"),
    ],
)
def test_a_selection_without_tests_is_refused(tmp_path, overrides, message):
    make_project(tmp_path)
    with pytest.raises(matrixrun.ConfigError, match=message) as caught:
        matrixrun.load(*overrides, cwd=tmp_path)
    assert str(caught.value).startswith(overrides[0])
