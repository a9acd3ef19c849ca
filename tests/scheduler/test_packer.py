"""The packer, driven as a live run drives it."""

import heapq
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scheduler_helpers import GIB, assert_not_overbooked, clusters, demands, make_node, nodes

from matrixrun.core.machine import Gpu, Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.demand import Demand, why_no_room
from matrixrun.scheduler.job import Job
from matrixrun.scheduler.packer import Packer


def make_job(key, gpus=1, gib=None, seconds=10, cpus=0, memory=0, rank=None, needs=()):
    return Job(key, Demand(gpus, gib and gib * GIB, cpus, memory, frozenset(needs)), seconds, rank)


def make_packer(*jobs, gpus=1, gib=80, cpus=8, **cluster):
    packer = Packer(ClusterSettings(**cluster))
    packer.set_node(make_node("a", [gib] * gpus, cpus=cpus))
    for job in jobs:
        packer.add(job)
    return packer


def placed_keys(placements):
    return [placement.key for placement in placements]


def test_ranked_jobs_start_first_and_then_the_longest():
    packer = make_packer(
        make_job("short", seconds=1),
        make_job("long", seconds=9),
        make_job("ranked", seconds=2, rank=5),
        gpus=2,
    )
    assert placed_keys(packer.start_ready_jobs(0)) == ["ranked", "long"]


def test_sharing_keeps_the_headroom_free():
    packer = make_packer(*(make_job(key, gib=20) for key in "abcd"))
    assert placed_keys(packer.start_ready_jobs(0)) == ["a", "b", "c"]
    assert packer.neighbours("a") == {"b", "c"}
    assert packer.waiting() == {make_job("d", gib=20).demand: 1}


def test_budgets_may_fill_all_but_the_headroom_exactly():
    assert len(make_packer(*(make_job(key, gib=24) for key in "abc")).start_ready_jobs(0)) == 3


def test_sharing_stops_at_max_per_gpu():
    assert len(make_packer(*(make_job(key, gib=1) for key in "abcd"), max_per_gpu=2).start_ready_jobs(0)) == 2


def test_a_budget_that_needs_the_headroom_runs_alone():
    packer = make_packer(make_job("big", gib=80, rank=0), make_job("small", gib=1))
    packer.set_foreign_memory("a", "0", GIB // 2)
    assert placed_keys(packer.start_ready_jobs(0)) == ["big"]


def test_a_gpu_of_unknown_size_runs_any_job_but_one_at_a_time():
    packer = make_packer(make_job("a", gib=10_000), make_job("b", gib=1), make_job("c", gib=1), gib=None)
    for key in "abc":
        assert placed_keys(packer.start_ready_jobs(0)) == [key]
        packer.release(key)


def test_a_job_waits_until_other_processes_free_enough_gpu_memory():
    packer = make_packer(make_job("a", gib=30), make_job("b", gib=30))
    packer.set_foreign_memory("a", "0", 60 * GIB)
    assert packer.start_ready_jobs(0) == []
    packer.set_foreign_memory("a", "0", 20 * GIB)
    assert placed_keys(packer.start_ready_jobs(1)) == ["a"]
    packer.set_foreign_memory("a", "0", 0)
    assert placed_keys(packer.start_ready_jobs(2)) == ["b"]


@pytest.mark.parametrize(
    ("card", "foreign", "starts"),
    [(80, 5.5, True), (80, 6, False), (80, 7, False), (8, 0.4, True), (8, 0.6, False)],
)
def test_a_whole_gpu_needs_vllms_share_free_after_its_context(card, foreign, starts):
    packer = make_packer(make_job("a"), gib=card)
    packer.set_foreign_memory("a", "0", int(foreign * GIB))
    assert bool(packer.start_ready_jobs(0)) == starts


@pytest.mark.parametrize(("budget", "starts"), [(72, True), (73, False), (80, False)])
def test_a_budget_on_a_filled_card_must_be_free_after_its_context(budget, starts):
    packer = make_packer(make_job("a", gib=budget))
    packer.set_foreign_memory("a", "0", 7 * GIB)
    assert bool(packer.start_ready_jobs(0)) == starts


def test_whole_gpus_go_where_there_is_least_foreign_memory():
    packer = make_packer(make_job("a"), gpus=2)
    packer.set_foreign_memory("a", "0", 30 * GIB)
    assert packer.start_ready_jobs(0)[0].gpus == ("1",)


def test_weights_get_a_card_that_holds_them():
    packer = Packer(ClusterSettings())
    packer.set_node(make_node("a", [16, 80, 16]))
    packer.add(make_job("small", rank=0))
    packer.add(Job("large", Demand(1, None, 1, 0, min_card=40 * GIB), 1))
    assert {p.key: p.gpus for p in packer.start_ready_jobs(0)} == {"small": ("0",), "large": ("1",)}


def test_a_job_waits_for_its_node_tags_without_blocking_others():
    packer = make_packer(make_job("wide", 2, needs=["env", "model"]), make_job("narrow"), gpus=2)
    packer.add_node_tag("a", "env")
    assert placed_keys(packer.start_ready_jobs(0)) == ["narrow"]
    packer.release("narrow")
    assert packer.start_ready_jobs(1) == []
    packer.add_node_tag("a", "model")
    assert placed_keys(packer.start_ready_jobs(2)) == ["wide"]


def test_a_dropped_gpu_keeps_its_job_and_gets_no_other():
    packer = make_packer(make_job("a", gib=10))
    packer.start_ready_jobs(0)
    packer.set_node(make_node("a", []))
    packer.add(make_job("b", gib=10))
    assert (packer.start_ready_jobs(1), packer.busy_gpus("a")) == ([], {"0"})
    packer.release("a")
    assert (packer.start_ready_jobs(2), packer.busy_gpus("a")) == ([], set())
    packer.set_node(Node(name="a", cpus=1, memory=0, gpus=(Gpu(id="GPU-x", memory=80 * GIB),)))
    assert packer.start_ready_jobs(3) == [("b", (("a", ("GPU-x",)),))]


def test_the_jobs_of_a_lost_node_can_be_added_again():
    packer = make_packer(make_job("a"))
    packer.start_ready_jobs(0)
    with pytest.raises(ValueError, match="already"):
        packer.add(make_job("a"))
    packer.drop_node("a")
    packer.release("a")
    packer.add(make_job("a"))
    packer.set_node(make_node("b", [80]))
    assert packer.start_ready_jobs(1) == [("a", (("b", ("0",)),))]


@pytest.mark.parametrize(("cpus", "at_once"), [(0.1, 10), (1 / 3, 3), (1 / 6, 6), (0.07, 14)])
def test_fractions_of_a_core_never_drift(cpus, at_once):
    packer = make_packer(*(make_job(str(n), 0, cpus=cpus) for n in range(50 * at_once)), cpus=1)
    for now in range(50):
        started = placed_keys(packer.start_ready_jobs(now))
        assert len(started) == at_once
        for key in started:
            packer.release(key)


@pytest.mark.parametrize("estimate", [0, 0.01, 10, 1000])
@pytest.mark.parametrize(
    ("large", "small"),
    [
        ({"gpus": 4}, {"gpus": 1}),
        ({"gpus": 1}, {"gpus": 1, "gib": 30}),
        ({"gpus": 1, "gib": 70}, {"gpus": 1, "gib": 30}),
        ({"gpus": 0, "cpus": 8}, {"gpus": 0, "cpus": 1}),
    ],
)
def test_a_large_job_does_not_starve_whatever_the_estimates(large, small, estimate):
    """Small jobs really take 10 to 13 s each, staggered, and there are enough for many minutes."""
    packer = make_packer(*(make_job(f"{n:03}", seconds=estimate, **small) for n in range(400)), gpus=4)
    ends = sorted((10 + n / 3, key) for n, key in enumerate(placed_keys(packer.start_ready_jobs(0))))
    packer.add(make_job("large", rank=0, **large))
    while True:
        now, key = heapq.heappop(ends)
        packer.release(key)
        started = placed_keys(packer.start_ready_jobs(now))
        if "large" in started:
            break
        for key in started:
            heapq.heappush(ends, (now + 10 + int(key) % 4, key))
    assert now < 55


def test_a_reserved_node_is_backfilled_with_what_ends_in_time():
    packer = make_packer(make_job("running", seconds=100), gpus=2)
    packer.start_ready_jobs(0)
    packer.add(make_job("wide", 2, rank=0))
    for n in range(3):
        packer.add(make_job(f"brief{n}", seconds=1, rank=1 + n))
    packer.add(make_job("too long", seconds=200, rank=4))
    packer.add(make_job("in time", seconds=50, rank=5))
    order = []
    for now in range(5):
        order += (started := placed_keys(packer.start_ready_jobs(now)))
        for key in started:
            packer.release(key)
    assert order == ["brief0", "brief1", "brief2", "in time"]
    packer.remove("wide")
    assert placed_keys(packer.start_ready_jobs(5)) == ["too long"]


def test_an_idle_node_finds_the_one_job_that_fits_among_thousands():
    packer = Packer(ClusterSettings())
    packer.set_node(make_node("a", [40], memory=10))
    for n in range(3000):
        packer.add(make_job(str(n), gib=(1, 50)[n % 2], memory=(20, 1)[n % 2], rank=n))
    packer.add(make_job("fits", gib=1, memory=1))
    assert placed_keys(packer.start_ready_jobs(0)) == ["fits"]


@settings(derandomize=True, database=None, deadline=None, max_examples=120)
@given(
    st.lists(nodes("a") | nodes("b"), min_size=1, max_size=4),
    st.lists(demands(), min_size=1),
    clusters(),
    st.randoms(use_true_random=True),
)
def test_no_sequence_of_calls_overbooks_a_node(node_choices, demand_choices, cluster, rng):
    packer, current_nodes, waiting, running = Packer(cluster), {}, {}, {}

    def bookings_on(name):
        return [(demand, gpus) for demand, node, gpus in running.values() if node == name]

    def take(now):
        for key, ((name, gpus),) in packer.start_ready_jobs(now):
            demand = waiting.pop(key)
            running[key] = (demand, name, gpus)
            assert_not_overbooked(current_nodes[name], bookings_on(name), cluster, (demand, gpus))
        assert packer.waiting() == Counter(waiting.values())
        for name in current_nodes:
            assert packer.busy_gpus(name) == {gpu for _, gpus in bookings_on(name) for gpu in gpus}
        if not running:
            assert all(why_no_room(demand, list(current_nodes.values())) for demand in waiting.values())

    for now in range(120):
        step, key = rng.random(), str(rng.randrange(60))
        if step < 0.5 and key not in waiting and key not in running:
            waiting[key] = rng.choice(demand_choices)
            packer.add(Job(key, waiting[key], rng.choice([0, 1, 5, 50]), rng.choice([None, rng.random()])))
        elif step < 0.8 and running:
            packer.release(key := rng.choice(sorted(running)))
            del running[key]
        elif step < 0.85:
            packer.remove(key)
            waiting.pop(key, None)
        elif step < 0.99:
            node = rng.choice(node_choices)
            packer.set_node(node)
            current_nodes[node.name] = node
        else:
            packer.drop_node("a")
            current_nodes.pop("a", None)
            running = {key: placement for key, placement in running.items() if placement[1] != "a"}
        if rng.random() < 0.7:
            take(now)
    take(120)
    while running:
        packer.release(running.popitem()[0])
        take(121)
