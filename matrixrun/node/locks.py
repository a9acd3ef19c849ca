"""What one attempt or run has to itself on a machine, against other runs too."""

import contextlib
import itertools
import socket
from collections.abc import Iterator

_BLOCK = 100
# Below the ports that the kernel hands out, and above those of Ray's workers.
_BLOCKS = range(20_000, 32_700, _BLOCK)
_SPARE_BLOCKS = range(10_100, 20_000, _BLOCK)
_turn = itertools.count()


def claim(name: str) -> socket.socket | None:
    """Hold a name until the socket is closed. Unlike a lock file, this needs no rights and leaves nothing."""
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0matrixrun-{name}")
    except OSError:
        holder.close()
        return None
    return holder


@contextlib.contextmanager
def claim_ports() -> Iterator[int]:
    """The first of a block of ports. Blocks are taken in turn, as a closed port stays taken for a minute."""
    in_turn = (_BLOCKS[next(_turn) % len(_BLOCKS)] for _ in _BLOCKS)
    for first in itertools.chain(in_turn, _BLOCKS, _SPARE_BLOCKS):
        if holder := claim(f"ports-{first}"):
            with holder:
                if _is_free(first):
                    yield first
                    return
    raise OSError("every block of ports is taken: run fewer cells at once")


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
