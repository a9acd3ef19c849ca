"""Generates pytest projects from a seed. No test depends on another, so isolation changes no verdict."""

import random
import textwrap

OPTIONS = (
    "-x",
    "-n 2",
    "-s",
    "--tb=no",
    "-vv",
    "--strict-markers",
    "--import-mode=importlib",
    "--doctest-modules",
    "--runxfail",
    "--assert=plain",
    "-m 'not slow'",
    "-k 'not _3'",
    "-p no:cacheprovider",
    "--basetemp=scratch",
)
SETTINGS = (
    "xfail_strict = true",
    "filterwarnings = error",
    "log_cli = true",
    "empty_parameter_set_mark = xfail",
)
STATEMENTS = (
    "pass",
    "assert [1, 2] == [1, 3]",
    "raise KeyError('missing')",
    "raise ExceptionGroup('two', [OSError('a'), ValueError('b')])",
    "sys.exit(0)",
    "pytest.skip('not here')",
    "pytest.xfail('not yet')",
    "pytest.fail('no', pytrace=False)",
    "pytest.importorskip('no_such_module')",
    "warnings.warn('old', DeprecationWarning)",
    "open(__file__)",
    "print('Traceback (most recent call last):\\nRuntimeError: only printed \\u20ac')",
    "logging.getLogger('app').error('%d', 'not a number')",
    "input()",
)
# Each uses the fixture that it is listed under.
FIXTURE_STATEMENTS = {
    "capsys": "print('a'); assert capsys.readouterr().out == 'a\\n'",
    "capfd": "os.write(2, b'a'); assert capfd.readouterr().err == 'a'",
    "caplog": "logging.warning('a'); assert caplog.messages == ['a']",
    "tmp_path": "assert not list(tmp_path.iterdir()); (tmp_path / 'a').touch()",
    "monkeypatch": "monkeypatch.setattr(os, 'environ', {}); monkeypatch.chdir('/')",
    "record_property": "record_property('size', object())",
    "request": "request.applymarker(pytest.mark.xfail)",
    "no_such_fixture": "pass",
}
MARKS = (
    "skip",
    "skipif(sys.platform == 'linux', reason='linux')",
    "skipif('sys.maxsize < 0')",
    "xfail",
    "xfail(strict=True)",
    "xfail(raises=KeyError)",
    "xfail(run=False)",
    "filterwarnings('error')",
    "slow",
)
PARAMETERS = (
    "[0, 1]",
    "[]",
    "['a', 'a']",
    "['a', 'a]::b', 'a b, ${c}', '\\u00e9']",
    "[{'dtype': name} for name in {'fp8', 'int4', 'awq'}]",
    "[0, pytest.param(1, marks=pytest.mark.xfail), pytest.param(2, marks=pytest.mark.skip)]",
)
HOOKS = (
    "def pytest_collection_modifyitems(items): items.reverse()",
    "def pytest_collection_modifyitems(items): del items[::4]",
    "def pytest_collection_modifyitems(items): items[1].add_marker('skip')",
    "def pytest_runtest_setup(item): '_2' in item.name and pytest.skip('by a hook')",
    "def pytest_sessionfinish(session): session.exitstatus = 0",
)
BROKEN_FILES = (
    "import no_such_module",
    "def test_a(:",
    "import pytest\npytest.skip('no GPU', allow_module_level=True)",
)
IMPORTS = "import logging, os, sys, unittest, warnings\nimport pytest\n"


def generate(seed):
    """Return the text of each file of a project, by its path."""
    rng = random.Random(seed)
    settings = [f"addopts = {' '.join(rng.sample(OPTIONS, 4))}", "markers = slow", *rng.sample(SETTINGS, 2)]
    fixtures = [_fixture(rng, f"fixture_{n}") for n in range(3)]
    files = {
        "pytest.ini": "\n".join(["[pytest]", *settings]),
        "conftest.py": "\n".join([IMPORTS, *fixtures, rng.choice(HOOKS)]),
        "test_broken.py": rng.choice(BROKEN_FILES),
    }
    for number, folder in enumerate(("", "with space/", "extras[cuda]/")):
        parts = [rng.choice((_function, _function, _class, _unittest))(rng, n) for n in range(5)]
        doctest = f'"""\n>>> 1 + 1\n{rng.choice("23")}\n"""'
        files[f"{folder}test_file{number}.py"] = "\n".join([doctest, IMPORTS, *parts])
    return files


def _statement(rng, chance=0.7):
    return rng.choice(STATEMENTS) if rng.random() < chance else "pass"


def _fixture(rng, name):
    scope = rng.choice(("function", "function", "module", "session"))
    # pytest tears a wider fixture down after its last user only, and a cell after each.
    teardown = _statement(rng, 0.5) if scope == "function" else "pass"
    setup = _statement(rng, 0.3) if scope == "function" else rng.choice(STATEMENTS[:3])
    return f"@pytest.fixture(scope={scope!r})\ndef {name}():\n    {setup}\n    yield\n    {teardown}\n"


def _function(rng, number, arguments=()):
    marks = [f"@pytest.mark.{mark}" for mark in rng.sample(MARKS, rng.choice((0, 0, 1, 2)))]
    arguments, body = [*arguments, *rng.sample(["fixture_0", "fixture_1", "fixture_2"], rng.randrange(2))], []
    if rng.random() < 0.3:
        marks.append(f"@pytest.mark.parametrize('value', {rng.choice(PARAMETERS)})")
        arguments.append("value")
        body.append("assert value not in (1, 'a]::b', {'dtype': 'fp8'})")
    if rng.random() < 0.5:
        arguments.append(rng.choice(list(FIXTURE_STATEMENTS)))
        body.append(FIXTURE_STATEMENTS[arguments[-1]])
    if rng.random() < 0.2:
        arguments.append("subtests")
        body += [f"with subtests.test(n={n}): {_statement(rng, 0.4)}" for n in range(2)]
    lines = textwrap.indent("\n".join([*body, _statement(rng, 0.5)]), "    ")
    return "\n".join([*marks, f"def test_{number}({', '.join(arguments)}):", lines, ""])


def _class(rng, number):
    methods = "\n".join(_function(rng, n, ["self"]) for n in range(2))
    setup = f"def setup_method(self): {_statement(rng, 0.2)}\n"
    return f"class TestGroup{number}:\n" + textwrap.indent(setup + methods, "    ")


def _unittest(rng, number):
    decorator = rng.choice(("", "@unittest.expectedFailure", "@unittest.skip('no')"))
    return textwrap.dedent(f"""
        class Case{number}(unittest.TestCase):
            def tearDown(self): {_statement(rng, 0.2)}
            {decorator}
            def test_plain(self): {_statement(rng)}
            def test_parts(self):
                with self.subTest(n=0): {_statement(rng, 0.4)}
                with self.subTest(n=1): {_statement(rng, 0.4)}
        """)
