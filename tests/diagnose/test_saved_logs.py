"""Saved logs in any encoding, compressed or not, give the same cause as the plain text."""

import gzip

import pytest

from matrixrun.cli.log_file import diagnose_log

TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    g()\nTypeError: bad shape\n'
CHINESE = "模型加载失败，请检查配置文件" * 8 + "\n"
RUSSIAN = "Ошибка загрузки модели " * 8 + "\n"


@pytest.fixture
def find_saved_cause(patterns, tmp_path):
    def find_saved_cause(data):
        (tmp_path / "saved.log").write_bytes(data)
        with (tmp_path / "saved.log").open("rb") as stream:
            return diagnose_log(stream, patterns)

    return find_saved_cause


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda data: gzip.compress(data)[:-8]])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_saved_log_reads_like_a_clean_one(find_saved_cause, find_cause, encoding, pack):
    log = TRACEBACK + "café\n" * 2000
    assert find_saved_cause(pack(log.replace("\n", "\r\n").encode(encoding))) == find_cause(log)


def test_concatenated_gzip_files_are_read_as_one(find_saved_cause):
    assert find_saved_cause(gzip.compress(b"start\n") + b"\0" + gzip.compress(TRACEBACK.encode())).line == 5


@pytest.mark.parametrize(
    "data", [b"\x1f\x8b" + b"junk" * 30, gzip.compress(b"", mtime=0)[:10] + b"\xff" * 30]
)
def test_damaged_gzip_is_an_error(find_saved_cause, data):
    with pytest.raises(OSError, match="damaged gzip"):
        find_saved_cause(data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("missing", [1, 2, 3])
def test_a_log_that_ends_inside_a_character(find_saved_cause, find_cause, encoding, missing):
    assert find_saved_cause(f"{TRACEBACK}🚀".encode(encoding)[:-missing]) == find_cause(TRACEBACK)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("offset", range(6))
def test_a_long_log_whose_sample_ends_inside_a_character(find_saved_cause, find_cause, encoding, offset):
    log = "a" * offset + "ok 🚀🚀🚀\n" * 3000 + TRACEBACK
    assert find_saved_cause(log.encode(encoding)) == find_cause(log)


@pytest.mark.parametrize("count", [1, 2, 100, 5001, 2**21])
@pytest.mark.parametrize("start", ["", RUSSIAN])
def test_leading_nuls_from_log_rotation(find_saved_cause, find_cause, count, start):
    log = f"{start}\n{TRACEBACK}"
    assert find_saved_cause(b"\0" * count + log.encode()) == find_cause(log)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("start", [CHINESE, RUSSIAN])
def test_utf16_with_no_bom_and_a_non_latin_start(find_saved_cause, find_cause, encoding, start):
    assert find_saved_cause((start + TRACEBACK).encode(encoding)) == find_cause(start + TRACEBACK)


@pytest.mark.parametrize("start", ["", CHINESE, RUSSIAN])
def test_invalid_bytes_do_not_change_how_the_rest_of_a_utf8_log_is_read(find_saved_cause, start):
    log = start + TRACEBACK.replace("shape", "café")
    assert find_saved_cause(b"\xff\x80\0\n" + log.encode()).message == "bad café"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_no_bom_and_many_colour_codes(find_saved_cause, find_cause, encoding):
    log = ("\x1b[36m(main_task pid=2105103)\x1b[0m" + " " * 40 + "'clip_ratio': 0.2,\n") * 50 + TRACEBACK
    assert find_saved_cause(log.encode(encoding)) == find_cause(log)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf16_with_a_lone_surrogate(find_saved_cause, encoding):
    log = f"ok \ud83d cut\n{TRACEBACK}".encode(encoding, "surrogatepass")
    assert find_saved_cause(log).message == "bad shape"


@pytest.mark.parametrize("count", [1, 40, 101])
@pytest.mark.parametrize("start", [CHINESE, RUSSIAN])
def test_a_short_utf8_log_with_a_run_of_nuls_inside(find_saved_cause, start, count):
    assert find_saved_cause((start + "\0" * count + "\n" + TRACEBACK).encode()).message == "bad shape"


def test_utf16_output_of_one_tool_inside_a_utf8_log(find_saved_cause):
    log = b"starting\n" + "Windows Subsystem".encode("utf-16-le") + f"\n{TRACEBACK}".encode()
    assert find_saved_cause(log).message == "bad shape"


def test_an_empty_log_has_no_cause(find_saved_cause):
    assert find_saved_cause(b"") is None
