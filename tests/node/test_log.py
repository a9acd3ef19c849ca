import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matrixrun.config.causes import load_causes
from matrixrun.config.search_path import PACKAGED_DIR
from matrixrun.diagnose.patterns import ErrorPatterns
from matrixrun.node.log import Log, Masker

CAP = 32 * 1024
TRACEBACK = b'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    x[5]\nIndexError: that\n'


@pytest.fixture(scope="module")
def patterns():
    return ErrorPatterns(load_causes([PACKAGED_DIR / "conf"]))


def chunks(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from([b"s3cret-token", b"s3cret", b"s", b"\n", b"x"])), st.integers(1, 20))
def test_a_secret_is_masked_wherever_the_stream_is_cut(parts, size):
    data, masker = b"".join(parts), Masker({"TOKEN": "s3cret-token"}).stream()
    masked = b"".join(map(masker.feed, chunks(data, size))) + masker.flush()
    assert masked == data.replace(b"s3cret-token", b"***TOKEN***")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 6000), st.integers(0, 6000), st.sampled_from([100, 4096, 1 << 18]))
def test_head_tail_and_cause_stay_under_the_cap(tmp_path_factory, patterns, before, after, size):
    filler = [b"".join(b"step %d is done\n" % n for n in range(count)) for count in (before, after)]
    data = b"first\n" + filler[0] + TRACEBACK + filler[1] + b"last\n"
    path = tmp_path_factory.getbasetemp() / "capped.log"
    log = Log(str(path), CAP, {}, patterns)
    for chunk in chunks(data, size):
        log.write(chunk)
    cause, kept = log.close(log.cause()), path.read_bytes()
    assert kept == data if len(data) <= CAP else len(kept) <= CAP
    assert kept.startswith(b"first\n") and kept.endswith(b"last\n")
    assert kept.split(b"\n")[cause.line - 1] == b"IndexError: that"


def test_a_secret_that_is_a_word_does_not_change_the_kind_of_a_cause(tmp_path, patterns):
    log = Log(str(tmp_path / "log"), CAP, {"DB_PASSWORD": "memory"}, patterns)
    log.write(b"RuntimeError: CUDA out of memory\n")
    cause = log.close(log.cause())
    assert (cause.kind, cause.message) == ("oom", "CUDA out of ***DB_PASSWORD***")
