"""A vLLM plugin that keeps the stores at which data parallel ranks meet on loopback.

torch's `TCPStore` listens on every interface whatever its host, unless it is given a socket.

This file is imported from a copy in the attempt's temp folder, so it imports nothing of matrixrun.
"""

import socket
from typing import Any

_LOOPBACK = "127.0.0.1"


def register() -> None:
    from vllm.distributed import utils

    create_store = getattr(utils, "create_tcp_store", None)
    if create_store is None:
        return

    def create_on_loopback(host: str, port: int, listen_socket: Any = None, **options: Any) -> Any:
        # A store on a given port may share the listener of an earlier one, so only a new port is bound here.
        if (host, port, listen_socket) == (_LOOPBACK, 0, None) and options.get("is_master"):
            listen_socket = socket.create_server((host, 0))
            port = listen_socket.getsockname()[1]
        return create_store(host, port, listen_socket=listen_socket, **options)

    utils.create_tcp_store = create_on_loopback
