"""A vLLM plugin that keeps the stores at which the ranks of one machine meet on loopback.

torch's `TCPStore` listens on every interface whatever its host, unless it is given a socket.

This file is imported from a copy in the attempt's temp folder, so it imports nothing of matrixrun.
"""

import contextlib
import socket
from typing import Any

_LOOPBACK = "127.0.0.1"
# Before this release of torch, only the store's older backend can be given a socket.
_LIBUV_TAKES_SOCKETS = "2.8"


def register() -> None:
    import torch
    from torch.distributed import TCPStore

    initialise = TCPStore.__init__

    def initialise_on_loopback(
        store: Any,
        host_name: str,
        port: int,
        world_size: Any = None,
        is_master: bool = False,
        *rest: Any,
        **options: Any,
    ) -> None:
        if is_master and host_name == _LOOPBACK and options.get("master_listen_fd") is None:
            # If the port is taken, torch either shares an earlier store's listener or raises its usual error.
            with contextlib.suppress(OSError):
                listener = socket.create_server((host_name, port))
                port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
                if torch.__version__ < _LIBUV_TAKES_SOCKETS:
                    options["use_libuv"] = False
        initialise(store, host_name, port, world_size, is_master, *rest, **options)

    TCPStore.__init__ = initialise_on_loopback


def register_on_import(module: object) -> None:
    """The form of `register` that `import_hook` calls."""
    register()
