"""What a project's config, plugins and ids do to its verdicts. Each folder is a case of one run."""

import json

import pytest
from project import Project

pytestmark = pytest.mark.ray

PASSING = "def test_a(): ...\n"
FILES = {
    "ids/test_ids.py": """
        import time, uuid
        import pytest

        def ran(name):
            with open("ids/ran", "a") as file:
                print(name, file=file)
            assert name not in ("int4", "q][0")

        @pytest.mark.parametrize("options", [{"dtype": name} for name in {"fp8", "int4", "awq", "gptq"}])
        def test_set(options): ran(options["dtype"])

        @pytest.mark.parametrize("options", [[n] for n in sorted("xyz", key=lambda _: uuid.uuid4())])
        def test_shuffled(options): ran(options[0])

        @pytest.mark.parametrize("name, key", [("uuid", str(uuid.uuid4())), ("time", time.time())])
        def test_unstable(name, key): ran(name)

        @pytest.mark.parametrize("name", ["q", "q][0", "q]::bias"])
        def test_prefix(name): ran(name)
        """,
    "grown/test_grown.py": """
        import os
        import pytest

        @pytest.mark.parametrize("n", range(3 if "MATRIXRUN_SHARED" in os.environ else 1))
        def test_n(n): ...
        """,
    "nested/pytest.ini": "[pytest]\nfilterwarnings = error\n",
    "nested/test_clean.py": "import gc\ndef test_a(): gc.collect()\n",
    "nested/inner/pytest.ini": "[pytest]\n",
    "nested/inner/test_inner.py": "import warnings\ndef test_a(): warnings.warn('going away')\n",
    "sibling/a/conftest.py": "def pytest_addoption(parser): parser.addoption('--backend')\n",
    "sibling/a/test_a.py": PASSING,
    "sibling/b/test_b.py": "def test_b(pytestconfig): assert pytestconfig.option.backend == 'cpu'\n",
    "half/conftest.py": "def pytest_collection_modifyitems(items): del items[: len(items) // 2 + 1]\n",
    "half/test_half.py": "".join(f"def test_{n}(): ...\n" for n in range(6)),
    "doctests/client.py": 'def test_host(host):\n    """\n    >>> test_host(1)\n    """\n',
    "forked/test_forked.py": "def test_a(): ...\ndef test_b(): [][0]\n",
    "plain/test_plain.py": PASSING,
    "forced/conftest.py": "def pytest_sessionfinish(session): session.exitstatus = 0\n",
    "forced/test_forced.py": "def test_a(): ...\ndef test_b(): [][0]\n",
    "raised/conftest.py": """
        def pytest_sessionfinish(session):
            if not session.config.option.collectonly:
                session.exitstatus = 1
        """,
    "raised/test_raised.py": PASSING,
    "covered/sizes.py": "def double(n):\n    return 2 * n\ndef halve(n):\n    return n // 2\n",
    "covered/test_sizes.py": "import sizes\ndef test_a(): sizes.double(2)\ndef test_b(): sizes.halve(2)\n",
    "depends/test_steps.py": """
        import pytest

        @pytest.mark.dependency(name="loads", scope="session")
        def test_load(): ...

        @pytest.mark.dependency(depends=["loads"])
        def test_generate(): [][0]
        """,
    "depends/test_use.py": """
        import pytest

        @pytest.mark.dependency(depends=["loads"], scope="session")
        def test_use(): ...
        """,
    "limits/test_limits.py": """
        import time
        import pytest

        @pytest.mark.timeout(0.2, method="signal", func_only=True)
        def test_signal(): time.sleep(60)

        @pytest.mark.timeout(0.2, method="thread", func_only=True)
        def test_thread(): time.sleep(60)
        """,
    "stuck/test_stuck.py": "import time\ndef test_a(): time.sleep(60)\n",
    "reruns/test_reruns.py": """
        import pytest

        calls = []

        @pytest.mark.flaky(reruns=1)
        def test_second_time():
            calls.append(1)
            assert len(calls) == 2
        """,
    "teardown/test_teardown.py": """
        import pytest

        @pytest.mark.xfail(reason="it leaks")
        def test_leaks(request): request.addfinalizer(lambda: [][0])
        """,
    "rules/test_rules.py": """
        import unittest
        import pytest

        def known(): raise NotImplementedError("no kernel")
        def other(): raise IndexError("too short")

        @pytest.fixture
        def known_after():
            yield
            known()

        @pytest.fixture
        def other_after():
            yield
            other()

        @pytest.fixture
        def known_before(other_after): known()

        def test_both_known(known_after): known()
        def test_other_in_call(known_after): other()
        def test_other_in_teardown(other_after): known()
        def test_other_after_setup(known_before): ...
        def test_other_in_group(): raise ExceptionGroup("two", [NotImplementedError("no kernel"), OSError()])

        def test_other_after_subtest(subtests):
            with subtests.test(): known()
            other()

        class Kernels(unittest.TestCase):
            def test_known_subtests(self):
                for n in range(2):
                    with self.subTest(n=n): known()

            def test_other_in_subtest(self):
                for step in (known, other):
                    with self.subTest(): step()
        """,
    "report/test_report.py": """
        import pytest

        def test_records(record_property): record_property("ticket", "<GPU-1>")
        def test_skips(): pytest.skip("two nodes")
        def test_expects(): pytest.xfail("no kernel")

        def test_parts(subtests):
            for size in (1, 2):
                with subtests.test(size=size): assert size == 1
        """,
    "crash/test_crash.py": "import os\ndef test_a(): ...\ndef test_b(): os.abort()\ndef test_c(): ...\n",
}
BY_FILE = {"pytest.per": "file"}
COVERAGE = ["--cov=sizes", "--cov-fail-under=100"]
# A case runs the folder of its name, unless it says otherwise.
CASES = {
    "ids": {},
    "grown": {},
    "nested": {},
    "sibling": {"pytest.tests": ["sibling/a", "sibling/b"], "pytest.args": ["--backend=cpu"]},
    "half": {},
    "doctests": {"pytest.args": ["--doctest-modules"], **BY_FILE},
    "forked": {"pytest.args": ["--forked"], **BY_FILE},
    "plain": {"pytest.args": ["-p", "no:capture", "-p", "no:logging"]},
    "usage": {"pytest.test": "plain/test_plain.py", "pytest.args": ["--no-such-flag"]},
    "late": {"pytest.tests": ["plain"], "pytest.args": ["--session-timeout=0.001"]},
    "forced": BY_FILE,
    "raised": {},
    "covered": {"pytest.args": COVERAGE},
    "uncovered": {"pytest.tests": ["covered"], "pytest.args": [*COVERAGE, "-k", "test_a"]},
    "depends": {},
    "limits": {},
    "stuck": {"pytest.args": ["-o", "faulthandler_timeout=1", "-o", "faulthandler_exit_on_timeout=true"]},
    "reruns": {},
    "teardown": {},
    "rules": {},
    "report": BY_FILE,
    "crash": BY_FILE,
}
RULE = {"issue": "a/b#1", "reason": "Known.", "error": "no kernel", "when": {"pytest.test": "rules/*"}}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("verdicts"))


@pytest.fixture(scope="module")
def outcome(project):
    for name, text in FILES.items():
        project.write(name, text)
    cases = {name: {"set": {"pytest.tests": [name], **values}} for name, values in CASES.items()}
    del cases["usage"]["set"]["pytest.tests"]
    suite = {"set": {"retry.attempts": 1}, "cases": cases, "known_issues": {"kernel": RULE}}
    project.write("suites/s.yaml", json.dumps(suite))
    return project.run("suite=s")


def cells_of(outcome, case):
    return [cell for cell in outcome.results["cells"] if cell["axes"]["case"] == case]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("grown", [("failed", "pytest finds 3 tests of grown/test_grown.py::test_n, and found 1")]),
        ("nested", [("failed", "UserWarning: going away"), ("passed", "")]),
        ("sibling", [("passed", "")] * 2),
        ("half", [("passed", "")] * 2),
        ("doctests", [("passed", "")]),
        ("forked", [("failed", "IndexError")]),
        ("plain", [("passed", "")]),
        ("usage", [("failed", "UsageError: unrecognized arguments: --no-such-flag")]),
        ("late", [("failed", "session-timeout: 0.001 sec exceeded")]),
        ("forced", [("failed", "IndexError")]),
        ("raised", [("failed", "set pytest's exit status to 1")]),
        ("covered", [("passed", "")] * 2),
        ("uncovered", [("failed", "cover 75.00%, and 100% is required")]),
        ("depends", [("failed", "IndexError"), ("failed", "it depends on test_steps.py::test_load")]),
        ("limits", [("failed", "Timeout (>0.2s) from pytest-timeout")] * 2),
        ("stuck", [("failed", "faulthandler_timeout")]),
        ("reruns", [("passed", "")]),
        ("teardown", [("xfailed", "it leaks")]),
    ],
)
def test_a_verdict_is_that_of_pytest_or_red_with_the_reason(outcome, case, expected):
    found = [(cell["verdict"], cell["reason"]) for cell in cells_of(outcome, case)]
    assert [verdict for verdict, _ in found] == [verdict for verdict, _ in expected], found
    for (_, reason), (_, part) in zip(found, expected, strict=True):
        assert part in reason.replace("depends/", "")


def test_common_plugins_do_not_prevent_a_warm_start(outcome):
    cold = {cell["axes"]["case"] for cell in outcome.results["cells"] if not cell["attempts"][0]["warm"]}
    assert cold == {"usage"}


def test_each_parameter_runs_once_whatever_its_id_is(project, outcome):
    names = ["awq", "fp8", "gptq", "int4", "q", "q]::bias", "q][0", "time", "uuid", "x", "y", "z"]
    assert sorted((project.path / "ids/ran").read_text().split()) == names
    assert sorted(cell["verdict"] for cell in cells_of(outcome, "ids")) == ["failed"] * 2 + ["passed"] * 10


def test_a_rule_excuses_a_test_only_if_it_matches_every_error(outcome):
    verdicts = {cell["axes"]["pytest.test"]: cell["verdict"] for cell in cells_of(outcome, "rules")}
    assert verdicts == {name: "failed" if "other" in name else "xfailed" for name in verdicts}
    assert len(verdicts) == 8


def test_the_reports_keep_each_test_and_subtest_of_a_file(outcome):
    (cell,) = cells_of(outcome, "report")
    tests = cell["attempts"][0]["tests"]
    assert [(test["name"].partition("::")[2], test["subtest"], test["outcome"]) for test in tests] == [
        ("test_records", None, "passed"),
        ("test_skips", None, "skipped"),
        ("test_expects", None, "xfailed"),
        ("test_parts", None, "failed"),
        ("test_parts", "(size=1)", "passed"),
        ("test_parts", "(size=2)", "failed"),
    ]
    assert tests[0]["properties"] == [["ticket", "<GPU-1>"]]
    junit = (outcome.folder / "junit.xml").read_text()
    for text in ("ticket=&lt;GPU-1&gt;", "test_skips skipped: two nodes", "test_parts (size=2) failed"):
        assert text in junit


def test_a_crash_keeps_earlier_results_and_names_the_tests_that_it_cut_off(outcome):
    (attempt,) = cells_of(outcome, "crash")[0]["attempts"]
    assert [test["outcome"] for test in attempt["tests"]] == ["passed", "failed", "not_run"]
    assert attempt["tests"][1]["causes"][0]["kind"] == "crash"
    assert (
        "1 test did not run, because the attempt ended during crash/test_crash.py::test_b."
        in attempt["notes"]
    )
