"""Names the attempts' cache folders so that one path can replace another inside any cached file.

Compilers write absolute paths into their caches. Inductor writes them into pickles, which hold the length of
each string, and wraps those in a CRC-32. Both stay valid if the new path has the same length and the same
CRC-32 as the old. Giving every attempt the very same path would need a mount, which most users may not make.
"""

import functools
import os
import zlib
from pathlib import Path

_LENGTH_STEP = 96
_CRC_BITS = 32


def interchangeable_path(prefix: str) -> Path:
    """Extend `prefix` with digits, to a multiple of a fixed length and a CRC-32 of zero."""
    start = os.fsencode(prefix)
    start += b"-" * (-(len(start) + _CRC_BITS) % _LENGTH_STEP)
    _, digits = _reduce(_rows(), zlib.crc32(start + _suffix(0)), 0)
    return Path(os.fsdecode(start + _suffix(digits)))


def _suffix(digits: int) -> bytes:
    return f"{digits:0{_CRC_BITS}b}".encode()


@functools.cache
def _rows() -> list[tuple[int, int]]:
    """Pair changes of the CRC with the digits that make them, by Gaussian elimination.

    A CRC is linear in its input, so the rows are the same whatever comes before the digits.
    """
    plain = zlib.crc32(_suffix(0))
    rows: list[tuple[int, int]] = []
    for digit in range(_CRC_BITS):
        rows.append(_reduce(rows, zlib.crc32(_suffix(1 << digit)) ^ plain, 1 << digit))
    return rows


def _reduce(rows: list[tuple[int, int]], change: int, digits: int) -> tuple[int, int]:
    """Clear from `change` the highest bit of each row."""
    for row_change, row_digits in rows:
        if change ^ row_change < change:
            change, digits = change ^ row_change, digits ^ row_digits
    return change, digits
