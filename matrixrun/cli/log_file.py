"""Reads a saved log, which may be gzipped, or in the UTF-16 that PowerShell's `>` writes."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from functools import partial
from io import BufferedReader
from itertools import chain

import chardet

from matrixrun.core.cause import Cause
from matrixrun.diagnose.analyser import LogAnalyser
from matrixrun.diagnose.patterns import ErrorPatterns

_CHUNK_SIZE = 1024 * 1024
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")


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
    detected = chardet.detect(head, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    # chardet names no encoding for a UTF-8 log that log rotation has padded with NULs.
    texts = codecs.iterdecode(chain([head], chunks), detected["encoding"] or "utf-8", "replace")
    return (text.encode() for text in texts)
