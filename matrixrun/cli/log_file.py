"""Reads a saved log, which may be gzipped, or in the UTF-16 that PowerShell's `>` writes."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from functools import partial
from io import BufferedReader
from itertools import chain

from charset_normalizer import from_bytes

from matrixrun.core.cause import Cause
from matrixrun.diagnose.analyser import LogAnalyser
from matrixrun.diagnose.patterns import ErrorPatterns

_CHUNK_SIZE = 1024 * 1024
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
# charset-normalizer rejects a sample that ends inside a character. In every Unicode encoding, a character
# ends at a multiple of four bytes whose last two are below 128.
_SAMPLE = re.compile(rb"(?s)(?:.{4}){0,1024}(?<=[\0-\x7f]{2})")


def diagnose_log(stream: BufferedReader, patterns: ErrorPatterns) -> Cause | None:
    """Return the root cause in a saved log. Raise OSError if it cannot be read."""
    chunks = iter(partial(stream.read, _CHUNK_SIZE), b"")
    analyser = LogAnalyser(patterns)
    for chunk in _to_utf8(_gunzip(stream) if stream.peek(2).startswith(b"\x1f\x8b") else chunks):
        analyser.feed(chunk)
    return analyser.close()


def _gunzip(stream: BufferedReader) -> Iterator[bytes]:
    try:
        yield from iter(partial(gzip.GzipFile(fileobj=stream).read1, _CHUNK_SIZE), b"")
    except EOFError:
        return  # A job that was killed leaves a truncated file, which is still worth reading.
    except (gzip.BadGzipFile, zlib.error) as error:
        raise OSError(f"damaged gzip data: {error}") from error


def _to_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    head = next(chunks, b"")
    chunks = chain([head], chunks)
    sample = match[0] if (match := _SAMPLE.match(head)) else b""
    # UTF-16 and UTF-32 have many NULs. Without this test, one bad byte makes UTF-8 look like UTF-16.
    has_nuls = sample.strip(b"\0").count(0) > len(sample) // 16
    if has_nuls and (guess := from_bytes(sample, threshold=10, cp_isolation=_ENCODINGS).best()):
        return (text.encode() for text in codecs.iterdecode(chunks, guess.encoding, "replace"))
    return chunks
