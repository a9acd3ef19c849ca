"""Leases for cells of several parts, with the machine-wide locks that an embedded Ray uses for real GPUs."""

import functools
import uuid

import pytest
from scheduler_helpers import GIB

from matrixrun.cluster import leases
from matrixrun.cluster.embedded import _GpuLocks
from matrixrun.core.machine import Gpu, Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.demand import Demand

NODES = [
    Node(name=name, cpus=8, memory=GIB, gpus=tuple(Gpu(id=id, memory=80 * GIB) for id in ids))
    for name, ids in (("a", "01"), ("b", "23"))
]
NARROW, WIDE = Demand(2, None, 1, 0), Demand(2, None, 1, 0, nodes=2)


class Tenant:
    """One run's leases, and the GPUs that it has been told of."""

    def __init__(self, uuids):
        self.leases = leases.Leases(functools.partial(_GpuLocks, NODES, uuids), ClusterSettings(), "")
        self.gpus = {}
        for node in NODES:
            self.leases.add_node(node)

    def want(self, *demands, busy=""):
        for event in self.leases.adjust(dict.fromkeys(demands, 1), lambda node: set(busy)):
            self.gpus[event.node.name] = "".join(gpu.id for gpu in event.node.gpus)
        return "".join(sorted("".join(self.gpus.values())))


@pytest.fixture
def tenants(monkeypatch):
    monkeypatch.setattr(leases, "_IDLE_TIMEOUT", -1)
    monkeypatch.setattr(leases, "_WARN_AFTER", 1e9)
    uuids = {gpu: uuid.uuid4().hex for node in NODES for gpu in node.gpus}
    both = Tenant(uuids), Tenant(uuids)
    yield both
    for tenant in both:
        tenant.leases.close()


def test_two_runs_that_each_hold_one_node_do_not_deadlock_on_cells_of_two(tenants):
    one, other = tenants
    assert (one.want(NARROW), other.want(NARROW)) == ("01", "23")

    assert one.want(WIDE) == ""
    assert other.want(WIDE) == "0123"
    assert (one.want(WIDE), other.want(WIDE)) == ("", "0123")
    assert (other.want(), one.want(WIDE)) == ("", "0123")


def test_roles_that_share_a_card_lease_only_that_card(tenants):
    roles = [Demand(1, 30 * GIB, 1, 0, role=name) for name in ("prefill", "decode")]

    assert tenants[0].want(Demand.of_roles(roles)) == "0"


def test_a_lease_that_lost_a_node_is_kept_until_its_other_part_has_ended(tenants):
    one, other = tenants
    one.want(WIDE)
    one.leases.drop_node("a")
    del one.gpus["a"]

    assert (one.want(busy="23"), other.want(WIDE)) == ("", "")
    assert (one.want(), other.want(WIDE)) == ("", "0123")


@pytest.mark.parametrize("polls", [1, 2, 3])
def test_a_request_that_waits_for_its_node_to_join_locks_only_the_gpus_that_it_gets(tenants, polls):
    one, other = tenants
    single = Demand(1, None, 1, 0)
    for node in NODES:
        one.leases.drop_node(node.name)
    for _ in range(polls):
        assert one.want(single) == ""
    for node in NODES:
        one.leases.add_node(node)

    assert one.want(single) == "0"
    assert other.want(single, NARROW) == "123"
