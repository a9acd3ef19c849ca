"""Errors with no traceback, failed builds, long messages, and errors that a program survived."""

import shutil
import subprocess

import pytest

from matrixrun.diagnose.analyser import LogAnalyser

BAR = "Capturing graphs:   3%|#   | 1/36 [00:25<14:48, 25.38s/it]"
WAITING = (
    "INFO 05-26 18:54:03 [ray_utils.py:9] Waiting for creating a placement group of specs for 10 seconds."
)
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-04-01T04:07:16 DUE TO TIME LIMIT ***"
COLLECTIVE_TIMEOUT = "[rank1]:[E219 08:58:32.606 NCCL.cpp:616] Watchdog caught collective operation timeout"
TOO_LONG = "ValueError: This model's maximum context length is 64 tokens."
REFUSED = 'INFO:     127.0.0.1:5 - "POST /v1/completions HTTP/1.1" 400 Bad Request'
ORDERLY = "INFO 06-13 17:00:00 [core.py:1] Shutdown initiated (timeout=0)"


def steps(count):
    return "\n".join(f"INFO 06-13 17:30:00 [loader.py:1] step {n}" for n in range(count))


def traceback(last, file="job.py", function="<module>"):
    return f'Traceback (most recent call last):\n  File "{file}", line 7, in {function}\n    run()\n{last}'


def in_handler(last):
    return "ERROR:    Exception in ASGI application\n" + traceback(last, "/lib/starlette/routing.py", "app")


@pytest.fixture
def diagnose(patterns):
    def diagnose(*lines, may_be_healthy=True):
        analyser = LogAnalyser(patterns, may_be_healthy=may_be_healthy)
        analyser.feed("\n".join([steps(200), *lines]).encode())
        return analyser.close()

    return diagnose


@pytest.mark.parametrize(
    ("lines", "text", "kind"),
    [
        ([WAITING, traceback("KeyboardInterrupt")], "PlacementGroupPending: Waiting for", "resources"),
        ([WAITING, TIME_LIMIT], "PlacementGroupPending: Waiting for", "resources"),
        ([WAITING, steps(30), TIME_LIMIT, steps(30)], "TimeLimit: JOB 7 ON n1 CANCELLED", "hang"),
        ([TIME_LIMIT, traceback("api.SignalException: Process 1 got signal: 15")], "TimeLimit", "hang"),
        ([traceback("KeyError: 'x'"), TIME_LIMIT], "KeyError", "bug"),
        (["slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."], "OutOfMemoryError", "oom"),
        (["srun: error: n1: task 0: Out Of Memory"], "OutOfMemoryError: n1: task 0", "oom"),
        (["srun: error: n1: task 3: Segmentation fault (core dumped)"], "SIGSEGV", "crash"),
        (["cp: error writing 'model.bin': Disk quota exceeded"], "OSError: cp: error writing", "resources"),
        ([f"{BAR}{BAR}Memory access fault by GPU node-4", "Aborted"], "GpuFault: Memory access", "cuda"),
        ([f"{BAR}Segmentation fault from GPU at 0xff00, aborting.", "Aborted"], "GpuFault", "cuda"),
        ([BAR + traceback("KeyError: 'x'")], "KeyError", "bug"),
        (["level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)"], "GpuFault", "cuda"),
        (["Scheduler watchdog timeout (timeout=300, soft=False)"], "WatchdogTimeout", "hang"),
        (["SYCL error: the queue is gone", "Aborted (core dumped)"], "Error: SYCL error", "crash"),
        ([traceback("KeyError: 'x'"), steps(100)], "KeyError", "bug"),
        (["2026-05-01 19:03:56.222 | vllm: error: unrecognized arguments: --x"], "UsageError", "config"),
        (["free(): invalid pointer", "Fatal Python error: Aborted"], "HeapCorruption", "crash"),
        (
            ["ERROR: [Errno 98] error while attempting to bind on address:  address already in use"],
            "OSError: [Errno 98]",
            "port",
        ),
        (["Failed to load the model: CUDA out of memory.", steps(3)], "Error: Failed to load", "oom"),
        (["An error occurred: KeyError: 'x'"], "KeyError: 'x'", "bug"),
        (["ERROR:root:The adapter has no rank"], "Error: ERROR:root:The adapter has no rank", "bug"),
        (["Error in step 4: CUDA out of memory.", steps(25), COLLECTIVE_TIMEOUT], "Error: Error in", "oom"),
        (["ERROR:root:The run failed", traceback("KeyError: 'x'")], "KeyError", "bug"),
        ([traceback("api.SignalException: Process 1 got signal: 1")], "SignalException", "crash"),
        ([traceback("RuntimeError: No HIP GPUs are available")], "RuntimeError", "resources"),
        ([traceback("AssertionError: CUDA is not available", "/lib/sglang/a.py")], "Assert", "resources"),
        ([traceback(TOO_LONG)], "ValueError", "config"),
        ([in_handler(TOO_LONG), REFUSED, traceback("KeyError: 'x'")], "KeyError", "bug"),
        ([in_handler("KeyError: 'x'")], "KeyError", "bug"),
        ([ORDERLY, traceback("KeyError: 'x'")], "KeyError", "bug"),
    ],
)
def test_a_failure_is_named(diagnose, lines, text, kind):
    cause = diagnose(*lines)
    assert (str(cause)[: len(text)], cause.kind) == (text, kind)


@pytest.mark.parametrize(
    "lines",
    [
        [WAITING, steps(30)],
        [f"INFO 06-13 17:30:00 [a.py:1] prompt: {TIME_LIMIT}"],
        ["slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-04-01T04:07:16 ***"],
        ["ERROR: the profiler's callback ran in another thread", steps(2)],
        ["Failed to connect: Connection refused. Retrying in 2 s"],
        ["failed: 0", "error rate: 0.0", 'Answer: "Error: out of memory"', "Mean error: 0.25"],
        ["Ignore import error when loading a model: No module named 'x'"],
        [in_handler(TOO_LONG)],
        [in_handler("KeyError: 'x'"), REFUSED],
        [ORDERLY, in_handler("RuntimeError: cannot schedule new futures after shutdown")],
        ["^C" + traceback("KeyboardInterrupt"), traceback("RuntimeError: Engine core initialization failed")],
        [traceback("api.SignalException: Process 1 got signal: 2")],
    ],
)
def test_what_a_program_survived_is_no_cause(diagnose, lines):
    assert diagnose(*lines) is None


def test_a_rejected_request_explains_a_cell_that_failed(diagnose):
    assert str(diagnose(in_handler(TOO_LONG), REFUSED, may_be_healthy=False)) == TOO_LONG


@pytest.mark.parametrize(
    ("after", "is_included"),
    [
        ("429 Too Many Requests: you have reached your rate limit.", True),
        ("Cannot access gated repo for url x.", True),
        ("INFO 06-13 17:30:00 [loader.py:1] The next model is loading.", False),
        ("real 0m3.1s", False),
    ],
)
def test_a_message_goes_on_after_a_blank_line(diagnose, after, is_included):
    cause = diagnose(traceback("HfHubHTTPError: (Request ID: Root=1)"), "", after)
    assert cause.message == "(Request ID: Root=1)" + f"\n{after}" * is_included
    assert (cause.kind in ("network", "access")) is is_included


@pytest.fixture
def compiler_output(tmp_path):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    (tmp_path / "op.c").write_text("int f(void) { return first; }\nint g(void) { return second; }\n")
    done = subprocess.run(
        ["gcc", "-c", "op.c"], cwd=tmp_path, env={"PATH": "/usr/bin"}, capture_output=True, check=False
    )
    return done.stderr.decode()


@pytest.mark.parametrize(
    ("before", "exception", "heading"),
    [
        (False, "RuntimeError: Ninja build failed. Ninja output:", "Ninja build failed. Ninja output:"),
        (
            False,
            "RuntimeError: Error building extension 'op': [1/2] cc -c op.c",
            "Error building extension 'op':",
        ),
        (
            True,
            "CalledProcessError: Command '['/usr/bin/gcc', 'op.c']' returned non-zero exit status 1.",
            "Command",
        ),
    ],
)
def test_a_failed_build_gives_the_compilers_first_error(
    diagnose, compiler_output, before, exception, heading
):
    preamble = [
        "ninja: Entering directory `/b'",
        *(f"[{n}/99] cc -c {n}.c" for n in range(30)),
        "FAILED: op.o",
    ]
    output = "\n".join([*preamble, compiler_output, "ninja: build stopped: subcommand failed."])
    cause = diagnose(*([output, traceback(exception)] if before else [traceback(exception), output]))
    first, second = cause.message.split("\n")
    assert first.startswith(heading) and "cc -c" not in first
    assert second.startswith("op.c:1:22: error: 'first' undeclared")
    assert (cause.type, cause.kind) == (exception.partition(":")[0], "compile")


def test_a_compilers_error_is_a_cause_with_no_exception(diagnose, compiler_output):
    cause = diagnose(compiler_output, "make: *** [Makefile:2: op.o] Error 1")
    assert (cause.type, cause.message[:23], cause.kind) == (
        "CompilerError",
        "op.c:1:22: error: 'firs",
        "compile",
    )
