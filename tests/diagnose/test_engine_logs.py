"""Root causes in multi-process logs, in the formats of vLLM, Ray and torch."""

import itertools
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matrixrun.diagnose.parser import MAX_MESSAGE

WORKER = "\x1b[1;36m(Worker_TP1 pid=12)\x1b[0;0m ERROR 06-13 17:32:02 [multiproc_executor.py:522] "
PEER = "(Worker_TP0 pid=11) ERROR 06-13 17:32:02 [multiproc_executor.py:522] "
CORE = "(EngineCore pid=10) ERROR 06-13 17:32:03 [core.py:515] "
SERVER = "(APIServer pid=9) ERROR 06-13 17:32:04 [async_llm.py:420] "
ENGINE_DEAD = (
    "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue. See stack trace (above)"
)
ROOT_ERROR = "TypeError: bad shape"


def traceback(last, prefix="", heading=None, code="run(batch)"):
    lines = [
        *([heading] if heading else []),
        "Traceback (most recent call last):",
        '  File "/venv/site-packages/vllm/v1/worker/runner.py", line 7, in step',
        f"    {code}",
        "    ^^^^^^^^^^",
        *last.split("\n"),
    ]
    return "".join(f"{prefix}{line}\n" for line in lines)


def progress(lines):
    return "".join(f"(EngineCore pid=10) INFO 06-13 17:30:00 [loader.py:1] step {n}\n" for n in range(lines))


ROOT_LOG = traceback(ROOT_ERROR, WORKER, "WorkerProc hit an exception.")
WRAPPER_FLOOD = traceback(ENGINE_DEAD, SERVER) * 200


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", traceback("KeyError: 'request-1'", CORE) + WRAPPER_FLOOD),
        (WRAPPER_FLOOD, WRAPPER_FLOOD),
        (traceback("RuntimeError: Connection closed by peer [127.0.0.1]:1", PEER), ""),
        (traceback("ImportError: optional", "WARNING 06-13 17:00:00 [a.py:1] "), ""),
        (traceback("OSError: plugin", SERVER, "Failed to load plugin") + progress(5), WRAPPER_FLOOD),
        (progress(500), progress(500) + "Fatal Python error: Aborted\nKilled\n"),
        ("Loading: 10%|#  |\rLoading: 20%|## |\r\n" * 100, traceback("KeyboardInterrupt")),
    ],
    ids=["consequence", "flood", "peer", "warning", "survived", "late signals", "bars"],
)
def test_the_root_is_found_with_its_line(find_cause, before, after):
    cause = find_cause(before, ROOT_LOG, after)
    assert (str(cause), cause.code) == (ROOT_ERROR, "run(batch)")
    assert cause.line == (before + ROOT_LOG).count("\n")


def test_interleaved_ranks_keep_their_own_source_lines(find_cause):
    ours = traceback("AssertionError", WORKER, code="assert tensors is not None").splitlines(True)
    theirs = traceback("EOFError", PEER, code="pipe.recv()").splitlines(True)
    cause = find_cause(*itertools.chain(*zip(theirs, ours, strict=True)))
    assert (cause.type, cause.code, cause.kind) == ("AssertionError", "assert tensors is not None", "bug")


@pytest.mark.parametrize(
    ("last", "text", "kind"),
    [
        (
            "torch._dynamo.exc.BackendCompilerFailed: backend='x' raised:\nOSError: no gcc",
            "OSError: no gcc",
            "compile",
        ),
        (
            "RuntimeError: Worker failed with error 'KeyError: 3', please check the stack trace above",
            "KeyError: 3",
            "bug",
        ),
        (
            'ray.exceptions.RayTaskError(Boom): ray::f()\n  File "job.py", line 2, in f\n    g()\nBoom: b',
            "Boom: b",
            "bug",
        ),
        (
            "RuntimeError: Error raised in subprocess:\n" + traceback("ImportError: x"),
            "ImportError: x",
            "dependency",
        ),
        (
            "TimeoutError\n\nThe above exception was the direct cause of the following exception:\n\n"
            + traceback("TimeoutError: RPC call to sample_tokens timed out."),
            "TimeoutError: RPC call to sample_tokens timed out.",
            "distributed",
        ),
    ],
)
def test_quoted_and_chained_errors_are_followed(find_cause, last, text, kind):
    cause = find_cause(traceback(last, CORE), WRAPPER_FLOOD)
    assert (str(cause), cause.kind) == (text, kind)


def test_a_progress_bar_between_any_two_lines_changes_nothing(find_cause):
    link = "\nThe above exception was the direct cause of the following exception:\n\n"
    log = traceback("Boom: b", heading="Process Process-1:") + link + traceback("OSError: outer")
    cause = find_cause(
        (log + traceback(ROOT_ERROR)).replace("\n", "\nPrompts:  10%|#  | 1/10 [00:01<00:02]\r")
    )
    assert (str(cause), cause.code) == ("Boom: b", "run(batch)")


def test_a_relayed_message_is_preferred_to_the_crash_after_it(find_cause):
    relayed = traceback("RuntimeError: Worker failed with error 'index 3', see the stack trace above", CORE)
    assert (
        "index 3" in find_cause(relayed, CORE + "Worker proc W-0 died unexpectedly\n", WRAPPER_FLOOD).message
    )


def test_an_error_takes_the_kind_of_the_compiler_that_quotes_it(find_cause):
    cause = find_cause(traceback("BackendCompilerFailed: backend='x' raised:\nKeyError: 'sin'"))
    assert (str(cause), cause.kind) == ("KeyError: 'sin'", "compile")


def test_a_wrapper_is_the_cause_when_there_is_no_other_error(find_cause):
    cause = find_cause(WRAPPER_FLOOD)
    assert (cause.type, cause.kind, cause.line) == ("EngineDeadError", "crash", 5)


@pytest.mark.parametrize(
    ("lines", "type", "kind"),
    [
        (
            CORE + "Worker proc VllmWorker-0 died unexpectedly (exit code: -9), shutting down.",
            "SIGKILL",
            "crash",
        ),
        (CORE + "Worker proc VllmWorker-0 died unexpectedly, shutting down.", "WorkerDied", "crash"),
        ("(Actor pid=4) *** SIGBUS received at time=17 on cpu 1 ***", "SIGBUS", "crash"),
        ("!!!!!!! Segfault encountered !!!!!!!", "SIGSEGV", "crash"),
        ("run.sh: line 4:    28 Illegal instruction     (core dumped) job", "SIGILL", "crash"),
        ("Aborted", "SIGABRT", "crash"),
        (
            "terminate called after throwing an instance of 'std::bad_alloc'\n"
            "  what():  std::bad_alloc\nAborted",
            "bad_alloc",
            "oom",
        ),
        (
            "[rank1]:[E219 08:58:32.606 NCCL.cpp:616] Watchdog caught collective operation timeout\n"
            "Fatal Python error: Aborted",
            "DistBackendError",
            "distributed",
        ),
        (
            "(raylet) 1 Workers (tasks / actors) killed due to memory pressure (OOM)",
            "OutOfMemoryError",
            "oom",
        ),
        ("python: symbol lookup error: a.so: undefined symbol: f", "LoaderError", "dependency"),
        ("/usr/bin/python3: No module named vllm", "ModuleNotFoundError", "dependency"),
    ],
)
def test_errors_without_a_traceback_are_found_after_skipped_lines(find_cause, lines, type, kind):
    cause = find_cause(progress(300), lines + "\n", WRAPPER_FLOOD)
    assert (cause.type, cause.kind) == (type, kind)


@pytest.mark.parametrize(
    "log",
    [
        "",
        progress(100) + "The actor died in 1990.\nerror rate: 0\n",
        traceback("ImportError: optional", "(Worker pid=1) WARNING 06-13 17:00:00 [a.py:1] "),
        "(EngineCore pid=10) INFO 06-13 17:00:00 [core.py:1] [shutdown] EngineCore: trigger received\n"
        + WRAPPER_FLOOD,
        traceback("AttributeError: gone", heading="Exception ignored in: <function LLM.__del__>"),
        PEER + "Worker VllmWorkerProcess pid 305 died, exit code: -15\n",
    ],
)
def test_a_healthy_log_has_no_cause_and_nothing_fatal(feed_log, log):
    analyser = feed_log(log)
    assert (analyser.close(), analyser.fatal_error_count, analyser.worker_failed) == (None, 0, False)


def test_a_logged_traceback_is_fatal_only_if_the_log_says_so(feed_log):
    worker = "(Worker pid=1) ERROR 06-13 17:00:00 [a.py:1] "
    analyser = feed_log(traceback("ValueError: Not Supported", worker, heading="NVLink detection failed."))
    assert (analyser.error_count, analyser.fatal_error_count, analyser.worker_failed) == (1, 0, False)
    analyser.feed(traceback(ROOT_ERROR, worker, heading="WorkerProc hit an exception.").encode())
    assert (analyser.fatal_error_count, analyser.worker_failed) == (1, True)


def test_fatal_errors_are_counted_without_repeats(feed_log):
    analyser = feed_log(traceback("ValueError: prompt 1 is too long"))
    assert (analyser.fatal_error_count, analyser.worker_failed) == (1, False)
    analyser.feed(traceback("ValueError: prompt 2 is too long").encode())
    assert (analyser.fatal_error_count, analyser.worker_failed) == (1, False)
    analyser.feed(traceback(ROOT_ERROR, heading="Process SpawnProcess-1:").encode())
    assert (analyser.fatal_error_count, analyser.worker_failed) == (2, True)


def test_the_cause_is_known_before_its_line_ends(feed_log):
    analyser = feed_log(progress(100), ROOT_LOG[:-3])
    assert str(analyser.cause()) == ROOT_ERROR[:-2]
    analyser.feed(ROOT_LOG[-3:].encode())
    assert str(analyser.cause()) == ROOT_ERROR


@pytest.mark.parametrize(
    "prefix",
    [
        "2026-03-01T10:00:00.1234567Z ",
        "test\tRun tests\t2026-03-01T10:00:00.1234567Z ",
        "\x1b_bk;t=1700000000000\x07",
        "[2026-03-01T10:00:00Z] ",
        "vllm-1  | ",
        "[pod/vllm-0/main] ",
        "2026-03-01T10:00:00.123456789+01:00 stderr F ",
        "Mar 01 10:00:00 host vllm[123]: ",
        "(MapWorker(MapBatches(Stage)) pid=5, ip=192.0.2.1) ",
        "[1,0]<stderr>:",
        "> ",
        "{my own} 17 >> ",
    ],
)
def test_line_prefixes_are_stripped(find_cause, prefix):
    log = traceback("mine.Boom: b", WORKER) + WRAPPER_FLOOD
    cause = find_cause("".join(prefix + line for line in log.splitlines(True)))
    assert (str(cause), cause.code, cause.line) == ("Boom: b", "run(batch)", 5)


def test_json_records(find_cause):
    docker = [json.dumps({"log": line, "stream": "stderr"}) + "\n" for line in ROOT_LOG.splitlines(True)]
    assert find_cause(*docker) == find_cause(ROOT_LOG)
    record = {"levelname": "ERROR", "message": "it failed", "exc_info": traceback(ROOT_ERROR)}
    assert str(find_cause(json.dumps(record))) == ROOT_ERROR
    assert find_cause(json.dumps(record | {"levelname": "WARNING"})) is None


FRAGMENTS = [
    ROOT_LOG,
    WRAPPER_FLOOD[:40_000],
    progress(90),
    "bar\r",
    "\r\n",
    "x" * 40_000,
    traceback("Boom"),
    "E   a: b\n",
]


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.lists(st.sampled_from([piece.encode() for piece in FRAGMENTS]) | st.binary(max_size=20), max_size=8),
    st.lists(st.integers(1, 9000), min_size=1, max_size=5),
)
def test_chunk_sizes_and_early_reads_do_not_change_the_result(feed_log, fragments, sizes):
    log = b"".join(fragments)
    whole, chunked, offset = feed_log(log), feed_log(), 0
    for size in itertools.cycle([*sizes, 500]):
        chunked.feed(log[offset : offset + size])
        peeked = chunked.cause()
        if (offset := offset + size) >= len(log):
            break
    assert peeked == chunked.close() == whole.close()
    assert (chunked.fatal_error_count, chunked.worker_failed) == (
        whole.fatal_error_count,
        whole.worker_failed,
    )


def test_a_crlf_split_across_chunks_counts_as_one_line(find_cause):
    log = (progress(70) + ROOT_LOG).replace("\n", "\r\n").encode()
    assert find_cause(*(bytes([byte]) for byte in log)).line == 76


def test_a_very_long_message_is_truncated_in_bounded_memory(feed_log):
    analyser, chunk = feed_log(ROOT_LOG[:-1]), b"x" * 2**20
    tracemalloc.start()
    for _ in range(30):
        analyser.feed(chunk)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert len(analyser.close().message) == MAX_MESSAGE
