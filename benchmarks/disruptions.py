"""Kills the nodes of a test cluster and cuts their links, and remembers when, for chaos.py."""

import math
import time
from typing import NamedTuple

NODE_CPUS_AND_GPUS = (4, 4)
GRACE_SECONDS = 6
NETWORK_TIMEOUT_SECONDS = 15  # Of the cells' own sockets.
# A brief cut must harm nothing. A longer one ends the cells that span it.
CUTS = {"brief cut": 2, "long cut": 12, "cut between two nodes": 18, "lasting cut": math.inf}
# After a cut, TCP waits for up to as long again before it sends what was lost.
_RECOVERY_SECONDS = 30


class Disruption(NamedTuple):
    kind: str
    node: str
    start: float
    end: float


class Disruptor:
    """Disrupts the cluster's nodes one at a time, and replaces each that it ends."""

    def __init__(self, cluster, node_count, rng):
        self._cluster, self._rng = cluster, rng
        self._nodes = [cluster.ask("add", *NODE_CPUS_AND_GPUS) for _ in range(node_count)]
        self.done = []

    def run(self, planned, count_attempts, finished):
        """Make each disruption once the number of attempts reaches its threshold."""
        for threshold, kind in planned:
            while count_attempts() < threshold:
                if finished.wait(0.2):
                    return
            self._disrupt(kind)

    def _disrupt(self, kind):
        ask, (node, other) = self._cluster.ask, self._rng.sample(self._nodes, 2)
        seconds, start = CUTS.get(kind, math.inf), time.time()
        self.done.append(Disruption(kind, node, start, start + seconds + _RECOVERY_SECONDS))
        link = ("set_path", node, other) if kind == "cut between two nodes" else ("set_link", node)
        if kind == "kill":
            ask("kill", node)
        else:
            ask(*link, False)
        if seconds < math.inf:
            time.sleep(seconds)
            ask(*link, True)
        else:
            self._nodes.remove(node)
            self._nodes.append(ask("add", *NODE_CPUS_AND_GPUS))


def may_have_ended(disruptions, attempt):
    """Whether a disruption that may end an attempt hit one of its nodes while it ran."""
    return any(
        one.kind != "brief cut" and one.start <= attempt["end"] and attempt["start"] <= one.end
        for one in disruptions
        for part in attempt["parts"]
        if one.node in part["node"].split("-")
    )
