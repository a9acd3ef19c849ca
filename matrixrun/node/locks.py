"""Machine-wide locks on names and on blocks of ports, which also exclude other runs."""

import contextlib
import itertools
import socket
from collections.abc import Iterator

_PORTS_PER_BLOCK = 100
# These ports are below the kernel's ephemeral ports, and above those of Ray's workers.
_BLOCKS = range(20_000, 32_700, _PORTS_PER_BLOCK)
_SPARE_BLOCKS = range(10_100, 20_000, _PORTS_PER_BLOCK)
_block_counter = itertools.count()


def claim(name: str) -> socket.socket | None:
    """Lock a name until the returned socket is closed. Return None if the name is taken.

    Unlike a lock file, an abstract socket needs no permissions and leaves nothing behind.
    """
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0matrixrun-{name}")
    except OSError:
        holder.close()
        return None
    return holder


@contextlib.contextmanager
def claim_ports() -> Iterator[int]:
    """Lock a block of ports and yield the first. Blocks rotate, since a closed port stays in TIME_WAIT."""
    round_robin = (_BLOCKS[next(_block_counter) % len(_BLOCKS)] for _ in _BLOCKS)
    for first in itertools.chain(round_robin, _BLOCKS, _SPARE_BLOCKS):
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
