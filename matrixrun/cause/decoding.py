"""Reads a log as people save it: gzipped, in the UTF-16 that PowerShell's `>` writes, or as JSON."""

import codecs
import json
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import BinaryIO

_CHUNK = 1024 * 1024
_SAMPLE = 64
_GZIP = b"\x1f\x8b"
_TEXT_KEYS = ("log", "message", "msg", "exc_info", "exc_text", "exception")
_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


def read_chunks(stream: BinaryIO) -> Iterator[bytes]:
    """The log as UTF-8, or as it is if its encoding is unknown."""
    head, chunks = _peek(iter(partial(stream.read, _CHUNK), b""))
    if head.startswith(_GZIP):
        head, chunks = _peek(_gunzip(chunks))
    if (encoding := _wide_encoding(head)) is None:
        return chunks
    return (text.encode("utf-8", "replace") for text in codecs.iterdecode(chunks, encoding, "replace"))


def unpack_json_record(line: str) -> list[str]:
    """Return the text lines in a JSON record from Docker or a logger, or else the line itself."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return [line]
    texts = [record[key] for key in _TEXT_KEYS if isinstance(record.get(key), str)]
    prefix = ""
    if (name := record.get("processName")) and (pid := record.get("process")):
        prefix = f"({name} pid={pid}) "
    if (level := str(record.get("levelname") or record.get("level")).upper()) in _LEVELS:
        prefix += f"{level} 00:00:00 "
    return [prefix + part for text in texts for part in text.splitlines()] or [line]


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= _SAMPLE:
            break
    return head[:_SAMPLE], chain([head], chunks)


def _gunzip(chunks: Iterator[bytes]) -> Iterator[bytes]:
    # Not gzip.open, which refuses a file that a dying job cut short.
    member = zlib.decompressobj(wbits=31)
    for data in chunks:
        while data:
            if member.eof:
                if not (data := data.lstrip(b"\0")):
                    break
                member = zlib.decompressobj(wbits=31)
            try:
                yield member.decompress(data, _CHUNK)
            except zlib.error as error:
                raise OSError(f"damaged gzip data: {error}") from error
            data = member.unused_data if member.eof else member.unconsumed_tail
    yield member.flush()


def _wide_encoding(head: bytes) -> str | None:
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        if head.startswith("\ufeff".encode(encoding)):
            return encoding
    # With no byte order mark, mostly ASCII text shows as a zero in every other byte.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if min(even, odd) == 0 and max(even, odd) > len(head) // 4:
        return "utf-16-le" if odd else "utf-16-be"
    return None
