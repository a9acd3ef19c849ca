"""Root causes in the real output of Python, pytest and the shell."""

import pytest

PROGRAMS = {
    "plain": ("x = [][3]", "IndexError: list index out of range", "x = [][3]", "bug"),
    "bare assert": ("assert 1 > 2", "AssertionError at `assert 1 > 2`", "assert 1 > 2", "assertion"),
    "assert that mentions another kind": (
        "assert 0, 'out of memory'",
        "AssertionError: out of memory",
        None,
        "assertion",
    ),
    "any class name": ("class oops(Exception): pass\nraise oops('no')", "oops: no", None, "bug"),
    "local class, no message": (
        "def f():\n  class Boom(Exception): pass\n  raise Boom\nf()",
        "Boom at `raise Boom`",
        None,
        "bug",
    ),
    "syntax": ("x = = 1", "SyntaxError: invalid syntax", "x = = 1", "bug"),
    "missing module": ("import nope", "ModuleNotFoundError: No module named 'nope'", None, "dependency"),
    "notes": ("e = ValueError('v')\ne.add_note('KeyError: in row 3')\nraise e", "ValueError: v", None, "bug"),
    "message on the next line": (
        "raise OSError('could not:\\nopen it')",
        "OSError: could not:\nopen it",
        None,
        "bug",
    ),
    "from": (
        "try: {}['k']\nexcept KeyError as e: raise ValueError('bad') from e",
        "KeyError: 'k'",
        None,
        "bug",
    ),
    "a lookup that is explained": (
        "try: {}['k']\nexcept KeyError: raise ValueError('unknown model k')",
        "ValueError: unknown model k",
        None,
        "bug",
    ),
    "cleanup fails too": (
        "try: raise MemoryError('x')\nfinally: None.close()",
        "MemoryError: x",
        None,
        "oom",
    ),
    "group": (
        "def f(e):\n  try: raise e\n  except Exception as x: return x\n"
        "raise ExceptionGroup('g', [ExceptionGroup('h', [f(TypeError('one'))]), f(OSError('two'))])",
        "TypeError: one",
        "try: raise e",
        "bug",
    ),
    "group never raised": (
        "raise ExceptionGroup('g', [TypeError('a'), OSError('b')])",
        "TypeError: a",
        None,
        "bug",
    ),
    "process pool": (
        "from concurrent.futures import ProcessPoolExecutor as P\nimport multiprocessing as m\n"
        "P(1, m.get_context('fork')).submit(float, 'x').result()",
        "ValueError: could not convert string to float: 'x'",
        None,
        "bug",
    ),
    "child process, then its parent": (
        "import multiprocessing as m\ndef f(): 1 / 0\np = m.get_context('fork').Process(target=f)\n"
        "p.start(); p.join()\nraise RuntimeError('no result')",
        "ZeroDivisionError: division by zero",
        "def f(): 1 / 0",
        "bug",
    ),
    "subprocess": (
        "import subprocess, sys\nsubprocess.run([sys.executable, '-c', 'print(1); import nope'], check=True)",
        "ModuleNotFoundError: No module named 'nope'",
        None,
        "dependency",
    ),
    "thread, then a timeout": (
        "import threading, queue\nt = threading.Thread(target=lambda: 1 / 0); t.start(); t.join()\n"
        "queue.Queue().get(timeout=0)",
        "ZeroDivisionError: division by zero",
        None,
        "bug",
    ),
    "noise at exit": (
        "import atexit\natexit.register(lambda: 1 / 0)\nclass A:\n  def __del__(s): s.gone\na = A()\n"
        "raise TypeError('real')",
        "TypeError: real",
        None,
        "bug",
    ),
    "segfault": (
        "import faulthandler, os\nfaulthandler.enable()\nos.kill(os.getpid(), 11)",
        "SIGSEGV: Fatal Python error: Segmentation fault",
        None,
        "crash",
    ),
    "bad flag": (
        "import argparse\nargparse.ArgumentParser().parse_args(['--x'])",
        "UsageError: unrecognized arguments: --x",
        None,
        "config",
    ),
    "taken port": (
        "import socket\na = socket.create_server(('127.0.0.1', 0))\nsocket.socket().bind(a.getsockname())",
        "OSError: [Errno 98] Address already in use",
        None,
        "port",
    ),
}


@pytest.mark.parametrize(("source", "text", "code", "kind"), PROGRAMS.values(), ids=PROGRAMS)
def test_the_cause_of_a_failing_program(run_script, find_cause, source, text, code, kind):
    log = run_script(source)
    cause = find_cause(log)
    assert (str(cause), cause.kind) == (text, kind)
    assert code in (None, cause.code)
    assert cause.message.split("\n")[0].encode() in log.split(b"\n")[cause.line - 1]


RECOVERS = """
import logging, traceback
def fetch():
    try:
        raise {early}
    except Exception:
        {report}
fetch()
for step in range(30):
    print("step", step)
"""
REPORTS = [
    "traceback.print_exc()",
    "logging.exception('fetch failed')",
    "logging.warning('fetch failed', exc_info=True)",
]


@pytest.mark.parametrize("buffering", [(), ("-u",)])
@pytest.mark.parametrize("report", REPORTS)
@pytest.mark.parametrize("early", ["ConnectionResetError('early')", "ValueError('early')"])
def test_a_handled_error_is_not_the_cause_of_a_later_one(run_script, find_cause, early, report, buffering):
    source = RECOVERS.format(early=early, report=report) + "raise TypeError('late')"
    assert str(find_cause(run_script(source, *buffering))) == "TypeError: late"


@pytest.mark.parametrize("report", [*REPORTS[1:], "traceback.print_stack()"])
def test_a_program_that_recovers_has_no_cause(run_script, find_cause, report):
    assert find_cause(run_script(RECOVERS.format(early="OSError('early')", report=report), "-u")) is None


def test_a_warning_just_before_an_uncaught_error_does_not_hide_it(run_script, find_cause):
    source = "import logging\nlogging.warning('cache failed')\nraise TypeError('real')"
    assert str(find_cause(run_script(source))) == "TypeError: real"


def test_a_warning_does_not_hide_the_start_of_an_uncaught_chain(run_script, feed_log):
    analyser = feed_log(
        run_script("""
        import logging
        def f():
            try: import nope
            except ImportError as e: raise OSError("outer") from e
        logging.warning("slow disk")
        f()
        """)
    )
    assert (analyser.close().type, analyser.fatal_error_count) == ("ModuleNotFoundError", 1)


def test_a_killed_child_is_named_by_its_signal(run_script, find_cause):
    cause = find_cause(
        run_script("import subprocess\nsubprocess.run(['/bin/sh', '-c', 'kill -9 $$'], check=True)")
    )
    assert (cause.type, cause.kind) == ("SIGKILL", "crash")


TESTS = {
    "assert": ("def test():\n    x = 1\n    assert x == 2", "AssertionError", "assert x == 2", "assertion"),
    "first of two": (
        "def test_a():\n    int('x')\ndef test_b():\n    [][0]",
        "ValueError",
        "int('x')",
        "bug",
    ),
    "own class in a helper": (
        "class Boom(Exception): pass\ndef helper():\n    '''\n    ValueError: never\n    '''\n"
        "    raise Boom('b')\ndef test():\n    helper()",
        "Boom",
        "raise Boom('b')",
        "bug",
    ),
    "chain": (
        "def test():\n    try:\n        import nope\n    except ImportError as e:\n"
        "        raise RuntimeError('r') from e",
        "ModuleNotFoundError",
        "import nope",
        "dependency",
    ),
    "handled error in the captured output": (
        "import traceback\ndef test():\n    try: 1 / 0\n    except Exception: traceback.print_exc()\n"
        "    assert [] == [1]",
        "AssertionError",
        "assert [] == [1]",
        "assertion",
    ),
    "cause in the captured output": (
        "import multiprocessing as m\ndef f():\n    [][0]\ndef test():\n"
        "    p = m.Process(target=f); p.start(); p.join()\n"
        "    raise RuntimeError('Engine core initialization failed. See root cause above.')",
        "IndexError",
        "[][0]",
        "bug",
    ),
    "a child's exit status": (
        "import subprocess, sys\ndef test():\n    open('c.py', 'w').write('[][0]')\n"
        "    assert subprocess.run([sys.executable, 'c.py']).returncode == 0",
        "IndexError",
        "[][0]",
        "bug",
    ),
    "collection": ("import nope", "ModuleNotFoundError", "import nope", "dependency"),
    "syntax": ("x = = 1", "SyntaxError", "x = = 1", "bug"),
}


@pytest.mark.parametrize("style", ["long", "short", "native"])
@pytest.mark.parametrize(("source", "type", "code", "kind"), TESTS.values(), ids=TESTS)
def test_the_cause_of_a_pytest_failure(run_script, find_cause, style, source, type, code, kind):
    cause = find_cause(run_script(source, "-m", "pytest", f"--tb={style}", "--color=yes", name="test_it.py"))
    assert (cause.type, cause.code, cause.kind) == (type, code, kind)


def test_the_pytest_summary_is_used_when_there_is_no_traceback(run_script, find_cause):
    log = run_script("def test(): {}['k']", "-m", "pytest", "--tb=no", name="test_it.py")
    assert str(find_cause(log)) == "KeyError: 'k'"


def test_stop_iteration_is_not_the_cause_of_a_wrapper_raised_while_handling_it(find_cause, run_script):
    log = run_script(
        """
        import traceback
        class ActorDiedError(Exception): pass
        try:
            try:
                next(iter([]))
            except StopIteration:
                raise ActorDiedError("The actor died unexpectedly before finishing this task.")
        except ActorDiedError:
            traceback.print_exc()
        """
    )
    assert find_cause(log).type == "ActorDiedError"


REJECTED_REQUEST = """\
(APIServer pid=1) ERROR 10-15 08:32:29 [serving.py:26] Error in preprocessing prompt inputs
(APIServer pid=1) ERROR 10-15 08:32:29 [serving.py:26] Traceback (most recent call last):
(APIServer pid=1) ERROR 10-15 08:32:29 [serving.py:26]   File "/x/vllm/serving.py", line 13, in check
(APIServer pid=1) ERROR 10-15 08:32:29 [serving.py:26]     raise ValueError(
(APIServer pid=1) ERROR 10-15 08:32:29 [serving.py:26] ValueError: maximum context length is 4096 tokens
"""


@pytest.mark.parametrize(
    ("then", "type"),
    [
        ("assert 'Paris' in '!!!'", "AssertionError"),
        ("status = 400; assert status == 200", "ValueError"),
        ("print('PASSED', flush=True); [][0]", "IndexError"),
        ("""print('"POST /v1 HTTP/1.1" 400 Bad Request', flush=True); [][0]""", "IndexError"),
    ],
)
def test_a_rejected_request_causes_only_failures_about_the_response(find_cause, run_script, then, type):
    assert find_cause(REJECTED_REQUEST, run_script(then)).type == type


def test_an_assertion_in_c_is_the_cause_of_the_abort(find_cause, run_script):
    fail = (
        "import ctypes; getattr(ctypes.CDLL(None), '__assert_fail')(b'rank < size', b'ring.c', 47, b'send')"
    )
    cause = find_cause(run_script(fail), "Aborted (core dumped)\n")
    assert (cause.message, cause.kind) == ("Assertion `rank < size' failed", "crash")


@pytest.mark.parametrize(
    "line",
    [
        "[executor.py:492] ShapeException: the ranks differ",
        " E           ShapeException: the ranks differ",
        "[Engine][ERROR] engine::common::ShapeException: the ranks differ",
        "  | [2026-01-02T03:04:05Z] FAILED tests/test_a.py::test_b - ShapeException: the ranks differ",
    ],
)
def test_an_error_is_found_behind_a_tagged_level_or_a_copied_page(find_cause, line):
    assert str(find_cause(line)) == "ShapeException: the ranks differ"
