"""Kinds, wrappers and signatures, and a user's additions to them."""

import json

import pytest

from matrixrun.config.causes import load_causes
from matrixrun.core.cause import Cause
from matrixrun.core.errors import ConfigError
from matrixrun.diagnose.analyser import LogAnalyser
from matrixrun.diagnose.patterns import ErrorPatterns
from matrixrun.diagnose.signature import signature


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("DistNetworkError: The server socket has failed to listen. name: EADDRINUSE", "port"),
        ("ZMQError: Address already in use (addr='tcp://127.0.0.1:5555')", "port"),
        ("HfHubHTTPError: 429 Client Error: Too Many Requests for url: x", "network"),
        ("HTTPStatusError: Server error '503 Service Unavailable' for url 'x'", "network"),
        ("HTTPError: HTTP Error 502: Bad Gateway", "network"),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", "network"),
        ("ReadTimeout: The read operation timed out", "network"),
        ("HfHubHTTPError: 403 Forbidden: None.", "access"),
        ("GatedRepoError: 401 Client Error.", "access"),
        ("RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection reset by peer", "distributed"),
        ("OutOfMemoryError: Task was killed due to the node running low on memory.", "oom"),
        ("AcceleratorError: CUDA error: out of memory", "oom"),
        ("MemoryError: ", "oom"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", "cuda"),
        ("ValueError: max_model_len is too large, and may lead to CUDA errors", "config"),
        ("OSError: [Errno 28] No space left on device", "resources"),
        (
            "RuntimeError: Insufficient space in /dev/shm for a queue: 160 MiB required, 64 MiB free.",
            "resources",
        ),
        ("ImportError: a.so: undefined symbol: ncclCommError", "dependency"),
        ("IndexError: index 429 is out of bounds for size 404", "bug"),
    ],
)
def test_kinds(patterns, text, kind):
    assert patterns.classify_kind(*text.split(": ", 1)) == kind


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("EngineDeadError", True),
        ("vllm.v1.engine.exceptions.EngineDeadError", True),
        ("/.*EngineDeadError.*/", True),
        ("/(ActorDiedError|RayTaskError)/", True),
        ("RuntimeError: Engine core initialization failed", True),
        ("/EngineDeadError|TypeError/", False),
        ("InductorError: OSError: no compiler", False),
        ("RuntimeError", False),
        ("CalledProcessError", False),
        ("failed to get the hash of the compiled graph", False),
    ],
)
def test_an_error_pattern_that_matches_only_wrappers(patterns, text, expected):
    assert patterns.matches_only_wrappers(text) is expected


@pytest.fixture
def load(tmp_path, packaged_conf):
    def load(text):
        (tmp_path / "causes").mkdir()
        (tmp_path / "causes" / "ours.yml").write_text(text)
        return load_causes([tmp_path, tmp_path / "absent", packaged_conf])

    return load


def test_user_patterns_extend_the_packaged_ones_and_come_first(load):
    data = load("wrappers: [JobFailed]\nnoise: /^Metrics/\nkinds:\n  - {kind: network, error: 404}")
    patterns = ErrorPatterns(json.loads(json.dumps(data)))
    assert patterns.matches_only_wrappers("JobFailed") and patterns.matches_only_wrappers("EngineDeadError")
    analyser = LogAnalyser(patterns)
    for last in ("OSError: 404 Not Found", "JobFailed: 1", "MetricsError: down"):
        analyser.feed(f'Traceback (most recent call last):\n  File "a.py", line 1, in f\n{last}\n'.encode())
    assert (analyser.close().type, analyser.close().kind) == ("OSError", "network")


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("noise: []\nwrapper: [X]", 2, "did you mean 'wrappers'"),
        ("noise:\n  - a\n  - /(/", 3, "not a valid regex"),
        ("noise:\n  - Error: x", 2, "quotes"),
        ("noise: [/a|/]", 1, "every error"),
        ("kinds:\n  - error: x\n    kind: netwrok", 3, "did you mean 'network'"),
        ("kinds:\n  - kind: oom", 2, "needs `kind` and one of"),
        ("kinds:\n  - {kind: oom, error: }", 2, "text or a /regex/"),
        ("- a", 1, "must be a mapping"),
        ("messages:\n  - {type: X}", 2, "needs `type` and `text`"),
        ("messages:\n  - {type: X, text: /a+b/}", 2, "plain text"),
        ("messages:\n  - {type: X, text: xy, effect: bad}", 2, "not an effect"),
    ],
)
def test_invalid_patterns_are_rejected_with_file_and_line(load, text, line, message):
    with pytest.raises(ConfigError) as raised:
        load(text)
    assert raised.value.where.endswith(f"ours.yml:{line}")
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("index 82 is out of bounds for size 64", "index 8201 is out of bounds for size 8192", True),
        ("<Backend at 0x7fc6002fbe90> pid=12", "<Backend at 0x55aa> pid=9876", True),
        ("no file '/tmp/tmpab_x1qrs/main.c'", "no file '/tmp/tmpzzzzzzzz/main.c'", True),
        ("request 0-96b4933f lost", "request 12-abcdef01 lost", True),
        ("needs 112.00 MiB", "needs 2 GiB", True),
        ("a drop (p = 9.5e-07)", "a drop (p = 0.002)", True),
        ("404 Client Error", "429 Client Error", False),
        ("no kernel for float16", "no kernel for float32", False),
        ("No module named 'a'", "No module named 'b'", False),
    ],
)
def test_signatures(one, other, same):
    first, second = (signature(Cause(type="Error", message=text, kind="bug")) for text in (one, other))
    assert (first == second) is same


@pytest.mark.parametrize(
    ("type", "one", "other"),
    [
        (
            "Mismatch",
            "row 1: no; the baseline is n=a",
            "row 1: no; 2 of 6 fail: rows 1, 4; the baseline is n=b",
        ),
        ("CheckFailed", "regex: row 1: no", "regex: row 1: no; 9 of 9 fail: rows 1, 2, ..."),
        ("Regression", "7 of 9 rows turned wrong: rows 1, 2", "9 of 9 rows turned wrong: rows 1, 2, ..."),
    ],
)
def test_the_other_rows_that_failed_are_no_part_of_a_signature(type, one, other):
    assert len({signature(Cause(type=type, message=text, kind="bug")) for text in (one, other)}) == 1


def test_bare_asserts_get_different_signatures_from_their_source():
    causes = [Cause(type="AssertionError", message="", code=f"assert {name}", kind="bug") for name in "xy"]
    assert len(set(map(signature, causes))) == 2


def test_a_users_message_is_found_after_many_ordinary_lines(load):
    data = load("messages:\n  - {type: Licence, text: has expired, match: '/^lm: (.+)/'}")
    analyser = LogAnalyser(ErrorPatterns(json.loads(json.dumps(data))))
    analyser.feed(b"a step\n" * 200 + b"the cache has expired\nlm: the key has expired\n")
    assert (str(analyser.close()), analyser.close().line) == ("Licence: the key has expired", 202)
