"""Functions for cells of several parts. The parts find each other only through their variables."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

VARIABLES = (
    *("MATRIXRUN_ROLE", "MATRIXRUN_NODE_RANK", "MATRIXRUN_NODES", "MATRIXRUN_PORT", "MATRIXRUN_HOST"),
    *("MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES", "VLLM_HOST_IP", "GLOO_SOCKET_IFNAME"),
)


def rank():
    return int(os.environ["MATRIXRUN_NODE_RANK"])


def connect(host, port):
    while True:
        try:
            return socket.create_connection((host, int(port)))
        except ConnectionRefusedError:
            time.sleep(0.02)


def meet():
    """Connect each part to the first. Return the first's connections to all others, or the one to it."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if os.environ["MATRIXRUN_PART"] != "0":
        return [connect(host, port)]
    with socket.create_server((host, port)) as server:
        return [server.accept()[0] for _ in json.loads(os.environ["MATRIXRUN_PARTS"])[1:]]


def wait_for_peer(connection):
    if not connection.recv(1):
        raise ConnectionResetError("Connection closed by peer")


def reports_variables(config):
    meet()
    print(json.dumps({name: os.environ[name] for name in VARIABLES}))
    Path(os.environ["MATRIXRUN_OUT"], "metrics.json").write_text(json.dumps({f"rank{rank()}": 1}))


def reports_loss(config):
    Path(os.environ["MATRIXRUN_OUT"], "metrics.json").write_text(
        json.dumps({"loss": 0.5 + rank(), "steps": 9})
    )


def waits_for_ever():
    time.sleep(3600)


def follower_raises(config):
    meet()
    if rank():
        raise IndexError("no block 9")
    waits_for_ever()


def follower_raises_after_closing(config):
    """The first part sees the closed connection, and exits, before the real error is printed."""
    (connection,) = meet()
    if rank():
        connection.close()
        time.sleep(0.3)
        raise IndexError("no block 9")
    wait_for_peer(connection)


def follower_is_killed(config):
    (connection,) = meet()
    if rank():
        os.kill(os.getpid(), signal.SIGKILL)
    wait_for_peer(connection)


def all_hang(config):
    meet()
    waits_for_ever()


def follower_is_quiet(config):
    (connection,) = meet()
    if rank():
        connection.recv(1)
        return
    for word in ("one", "two", "three", "four", "five", "six", "seven", "eight") * 2:
        print(word, os.urandom(4).hex())
        time.sleep(0.25)


def follower_skips(config):
    from unittest import SkipTest

    meet()
    if rank():
        raise SkipTest("no second network card")
    waits_for_ever()


def serves(config):
    with socket.create_server((os.environ["MATRIXRUN_HOST"], int(os.environ["MATRIXRUN_PORT"]))) as server:
        while True:
            with server.accept()[0] as connection:
                connection.sendall(config.vars.greeting.encode())


def asks(config):
    with connect(os.environ["MATRIXRUN_SERVER_HOST"], os.environ["MATRIXRUN_SERVER_PORT"]) as connection:
        print(config.vars.greeting, "got", connection.recv(100).decode())


def exits_with_3(config):
    sys.exit(3)


def follow_script(config):
    """Like `misbehaving.follow_script` in the part `vars.victim`. The other parts wait for it."""
    import misbehaving

    values, index = config.vars, int(os.environ["MATRIXRUN_PART"])
    with Path(values.attempt_log).open("a") as attempt_log:
        attempt_log.write(f"{values.n} {misbehaving.attempt()} {index}\n")
    own = json.loads(os.environ["MATRIXRUN_PARTS"])[index]
    socket.setdefaulttimeout(values.network_timeout)
    # Each part has one connection to the victim, which stays open for as long as both live.
    if index == values.victim:
        with socket.create_server((own["host"], own["port"])) as server:
            connections = [server.accept()[0] for _ in json.loads(os.environ["MATRIXRUN_PARTS"])[1:]]
        steps = values.script.split("+")
        getattr(misbehaving, steps[min(misbehaving.attempt(), len(steps)) - 1])()
        for connection in connections:
            connection.sendall(b"1")
    else:
        victim = json.loads(os.environ["MATRIXRUN_PARTS"])[values.victim]
        connection = connect(victim["host"], victim["port"])
        if values.peers == "hang":  # As a rank does in a collective.
            connection.settimeout(None)
            connection.recv(1) or waits_for_ever()
        else:
            wait_for_peer(connection)
    if own["companion"]:
        waits_for_ever()
