"""Reads a saved log, which may be gzipped, or in the UTF-16 that PowerShell's `>` writes."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from functools import partial
from io import BufferedReader
from itertools import chain

from matrixrun.core.cause import Cause
from matrixrun.diagnose.analyser import LogAnalyser
from matrixrun.diagnose.patterns import ErrorPatterns

_CHUNK_SIZE = 1024 * 1024
# The bytes that show a log's encoding: a byte order mark, or UTF-16 letters before any UTF-8 line ends.
# A log's first four bytes will not do, since log rotation leaves NULs there.
_ENCODING_SAMPLE = re.compile(
    rb"(\xff\xfe(?:\0\0)?|(?:\0\0)?\xfe\xff)|(?:[^\n]{2}|\n\0|\0\n){0,2048}?((?:\0[\w ]){3}|(?:[\w ]\0){3})"
)


def diagnose_log(stream: BufferedReader, patterns: ErrorPatterns) -> Cause | None:
    """Return the root cause in a saved log. Raise OSError if it cannot be read."""
    chunks = iter(partial(stream.read, _CHUNK_SIZE), b"")
    analyser = LogAnalyser(patterns, may_be_healthy=True)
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
    if sample := _ENCODING_SAMPLE.match(head):
        encoding = json.detect_encoding(sample[1] or sample[2])
        return (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))
    return chunks
