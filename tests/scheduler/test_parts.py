"""Jobs of several parts: their demands, their placement, and their share of a busy cluster."""

import heapq
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scheduler_helpers import GIB, assert_not_overbooked, clusters, demands, make_config, make_node, nodes

from matrixrun.core.config import CellConfig
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.demand import Demand, compute_demand
from matrixrun.scheduler.job import Job
from matrixrun.scheduler.packer import Packer
from matrixrun.scheduler.parts import why_unplaceable
from matrixrun.scheduler.schedule import schedule
from matrixrun.scheduler.unfit import why_unfit

CLUSTER = ClusterSettings()
TWO_NODES = [make_node("a", [80] * 4), make_node("b", [80] * 4)]


def gpus(count, nodes=1, role="main", budget=None):
    return Demand(count, budget and budget * GIB, 1, 0, role=role, nodes=nodes)


def make_packer(machines, *jobs):
    packer = Packer(CLUSTER)
    for node in machines:
        packer.set_node(node)
    for job in jobs:
        packer.add(job)
    return packer


def places(demand, machines=TWO_NODES):
    (placement,) = make_packer(machines, Job("j", demand, 1)).start_ready_jobs(0)
    return placement.places


def test_the_gpus_are_the_total_and_a_models_defaults_are_split_too():
    command = make_config(driver="command", parallel={"nodes": 2}, resources={"gpus": 8, "cpus": 3})
    model = make_config(parallel={"tp": 4, "nodes": 2})

    assert compute_demand(CellConfig(command)) == Demand(4, None, 3, 0, nodes=2)
    assert compute_demand(CellConfig(model)) == Demand(2, None, 2.5, 3.25 * GIB, nodes=2)


def test_each_role_has_its_own_demand():
    config = make_config(driver="command", resources={"gpus": 1})
    config["roles"] = {"server": {"resources": {"gpus": 4}, "parallel": {"nodes": 2}}, "client": {}}
    demand = compute_demand(CellConfig(config))

    assert [(part.role, part.gpus) for part in demand.parts] == [("server", 2), ("server", 2), ("client", 1)]
    assert (demand.total_gpus, demand.part_count) == (5, 3)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"parallel": {"nodes": 3}}, "needs 3 nodes (parallel.nodes), and the cluster has 2"),
        ({"parallel": {"nodes": 2}, "resources": {"gpus": 3}}, "cannot be split evenly over 2 nodes"),
        ({"parallel": {"nodes": 2}, "resources": {"gpus": 10}}, "on each of which it needs 5 GPUs"),
        ({"roles": {"a": {}, "b": {"resources": {"gpus": 5}}}}, "role b: needs 5 GPUs"),
        ({"roles": {"a": {}, "b": {}, "c": {}}, "resources": {"gpus": 3}}, "together they need 9 GPUs"),
    ],
)
def test_a_cell_that_cannot_be_placed_is_told_why(changes, reason):
    config = CellConfig({**make_config(driver="command"), **changes})

    assert reason in why_unfit(config, compute_demand(config, TWO_NODES), TWO_NODES, CLUSTER)


def test_the_parts_of_a_role_are_on_different_nodes():
    assert places(gpus(1, nodes=2)) == (("a", ("0",)), ("b", ("0",)))


def test_roles_share_a_node_if_one_holds_them_all():
    small_and_large = [make_node("a", [80] * 2), make_node("b", [80] * 4)]

    together = places(Demand.of_roles([gpus(2, role="p"), gpus(2, role="d")]), small_and_large)
    apart = places(Demand.of_roles([gpus(2, role="p"), gpus(4, role="d")]), small_and_large)

    assert ([node for node, _ in together], [node for node, _ in apart]) == (["b", "b"], ["a", "b"])


def test_roles_with_budgets_share_one_card():
    demand = Demand.of_roles([gpus(1, role="p", budget=30), gpus(1, role="d", budget=30)])

    assert places(demand, [make_node("a", [80])]) == (("a", ("0",)), ("a", ("0",)))


def test_a_job_that_lacks_room_for_one_part_takes_nothing():
    packer = make_packer(TWO_NODES, Job("narrow", gpus(1), 5, 0), Job("wide", gpus(4, nodes=2), 5, 1))

    assert [placement.key for placement in packer.start_ready_jobs(0)] == ["narrow"]
    assert packer.busy_gpus("a") | packer.busy_gpus("b") == {"0"}


def test_the_other_parts_keep_their_gpus_when_a_node_is_lost():
    packer = make_packer(TWO_NODES, Job("wide", gpus(4, nodes=2), 5, 0), Job("next", gpus(1), 5, 1))
    packer.start_ready_jobs(0)
    packer.drop_node("a")

    assert packer.start_ready_jobs(1) == []
    packer.release("wide")
    assert [placement.node for placement in packer.start_ready_jobs(2)] == ["b"]


def test_a_wide_job_is_not_starved_and_short_jobs_backfill_while_it_waits():
    machines = [make_node(name, [80] * 4) for name in "abcd"]
    seconds = {"long": 100.0, **{f"n{n:03}": 7 + n % 5 + n / 1000 for n in range(900)}}
    packer = make_packer(machines, *(Job(key, gpus(1), seconds[key], n) for n, key in enumerate(seconds)))
    ends, starts, now = [], {}, 0.0
    while "wide" not in starts:
        for placement in packer.start_ready_jobs(now):
            starts[placement.key] = now
            heapq.heappush(ends, (now + seconds.get(placement.key, 1), placement.key))
        if now == 0:
            packer.add(Job("wide", gpus(4, nodes=4), 1, -1))
        now, key = heapq.heappop(ends)
        packer.release(key)

    assert starts["wide"] == 100
    assert sum(seconds[key] for key in starts if key != "wide") > 0.9 * 16 * 100


def several_parts():
    roles = st.lists(st.tuples(demands(), st.integers(1, 3)), min_size=1, max_size=3)
    return roles.map(
        lambda drawn: Demand.of_roles(
            [replace(demand, role=f"r{n}", nodes=count) for n, (demand, count) in enumerate(drawn)]
        )
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.tuples(nodes("a"), nodes("b"), nodes("c")),
    st.lists(st.tuples(several_parts() | demands(), st.sampled_from([1.0, 3.0, 10.0])), max_size=12),
    clusters(),
)
def test_no_schedule_overbooks_a_node_or_beats_the_lower_bound(machines, drawn, cluster):
    jobs = {
        str(n): Job(str(n), demand, seconds)
        for n, (demand, seconds) in enumerate(drawn)
        if not why_unplaceable(demand, machines, cluster)
    }
    plan = schedule(jobs.values(), machines, cluster)
    booked = [
        (slot, part, demand)
        for key, slot in plan.slots.items()
        for part, demand in zip(slot.all_parts, jobs[key].demand.parts, strict=True)
    ]

    assert plan.slots.keys() == jobs.keys()
    assert plan.lower_bound <= plan.makespan
    for slot in plan.slots.values():
        assert len({(part.role, part.node) for part in slot.all_parts}) == len(slot.all_parts)
    for slot, part, demand in booked:
        concurrent = [
            (other_demand, other.gpus)
            for other_slot, other, other_demand in booked
            if other.node == part.node and other_slot.start <= slot.start < other_slot.end
        ]
        node = next(node for node in machines if node.name == part.node)
        assert_not_overbooked(node, concurrent, cluster, (demand, part.gpus))


def test_jobs_that_take_turns_may_differ_in_their_parts():
    roles = Demand.of_roles([gpus(2, role="p"), gpus(4, role="d")])
    jobs = [Job("one", gpus(1), 5, turns="t"), Job("two", roles, 5, turns="t")]
    slots = schedule(jobs, TWO_NODES, CLUSTER).slots

    assert [(part.role, len(part.gpus)) for part in slots["two"].parts] == [("p", 2), ("d", 4)]
    assert (slots["one"].node, len(slots["one"].gpus), slots["one"].end) == (slots["two"].node, 1, 5)
