"""How the `python` driver turns the end of a function into a result."""

import pytest
from cell_runner import cell_config, run_cell

PASSED = {"metrics": {}, "skipped": None, "cause": None}


def run(folder, source, function="job:f", **options):
    (folder / "job.py").write_text(source)
    config = cell_config(driver="python", function=function, vars={"list": [{"n": 3}]})
    return run_cell(folder, config, **options)


@pytest.mark.parametrize(
    "source",
    [
        "def f(c): assert c.vars.list[0].n == c['vars']['list'][0]['n'] == 3",
        "import copy, json, pickle\n"
        "def f(c): assert copy.deepcopy(c) == pickle.loads(pickle.dumps(c)) == json.loads(json.dumps(c))",
        "import sys\ndef f(c): sys.exit(0)",
        "import sys\nasync def f(c): sys.exit()",
        "import os\ndef f(c):\n if os.fork(): os.wait()",
    ],
)
def test_a_function_that_succeeds_passes_once_and_writes_nothing(tmp_path, source):
    ran = run(tmp_path, source)
    assert (ran.status, ran.results, ran.phases) == (0, [PASSED], ["run"])
    assert not list(ran.out.iterdir())


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("def f(c): raise KeyError('k')", "KeyError: 'k'"),
        ("async def f(c): assert 0, 'awaited'", "AssertionError: awaited"),
        ("import sys\ndef f(c): sys.exit(256)", "SystemExit: 256"),
        ("import sys; sys.exit(0)", "SystemExit: 0"),
        ("def f(c): yield", "job:f is a generator"),
        ("async def f(c): yield", "job:f is a generator"),
        ("import pytest\ndef f(c): pytest.fail('no')", "Failed: no"),
        ("def f(c): c.vars.lost", "no key 'lost' here, only: list"),
        ("def g(c): pass", "no attribute 'f'"),
    ],
)
def test_a_failure_is_a_traceback_and_no_result(tmp_path, source, error):
    ran = run(tmp_path, source)
    assert (ran.status, ran.results) == (1, [])
    assert error in ran.log


@pytest.mark.parametrize(
    "source",
    [
        "import unittest\ndef f(c): raise unittest.SkipTest('no card')",
        "import pytest\ndef f(c): pytest.skip('no card')",
        "import pytest\npytest.skip('no card', allow_module_level=True)",
    ],
)
def test_a_skip_keeps_its_reason(tmp_path, source):
    assert run(tmp_path, source).results == [{**PASSED, "skipped": "no card"}]


def test_os_exit_gives_no_result(tmp_path):
    ran = run(tmp_path, "import os\ndef f(c): os._exit(0)")
    assert (ran.status, ran.results) == (0, [])


def test_a_python_cell_imports_nothing_heavy(tmp_path):
    source = "import sys\ndef f(c): assert not {'asyncio', 'multiprocessing', 'unittest'} & set(sys.modules)"
    assert run(tmp_path, source).results == [PASSED]


def test_asking_what_vllm_needs_does_not_import_it(tmp_path):
    script = (
        "import json, sys; from matrixrun.cell import main; c = json.load(open('cell.json'))\n"
        "assert main.requires(c) == ('vllm',) and main.fetch_key(c)\n"
        "assert main.variables(c)['VLLM_HOST_IP'] == '127.0.0.1'\n"
        "assert not {'vllm', 'torch', 'huggingface_hub'} & set(sys.modules)"
    )
    ran = run_cell(tmp_path, cell_config(model={"id": "a/b"}), script=script)
    assert ran.status == 0, ran.log
