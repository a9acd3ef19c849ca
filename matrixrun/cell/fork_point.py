"""The point at which a fork server stops preparing, and starts to fork attempts.

It normally follows `Driver.preload`. A driver whose preparation cannot return, because it runs inside a hook
of another framework, calls `reach` from there.
"""

from collections.abc import Callable

_serve: Callable[[], None] | None = None


class CannotFork(Exception):
    """Forks of this process could not run attempts correctly. The message is the reason."""


def install(serve: Callable[[], None]) -> None:
    global _serve
    _serve = serve


def reach() -> None:
    """Serve attempts, and return in the process of each, with its variables and output set up.

    In the fork server this can only raise `CannotFork`. In an attempt it does nothing.
    """
    global _serve
    serve, _serve = _serve, None
    if serve:
        serve()
