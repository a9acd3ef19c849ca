"""Planned schedules are valid, repeatable and near the lower bound."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scheduler_helpers import GIB, assert_not_overbooked, clusters, demands, make_node, nodes

from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.demand import Demand, why_no_room
from matrixrun.scheduler.job import Job
from matrixrun.scheduler.schedule import schedule
from matrixrun.scheduler.simulation import simulate

CLUSTER = ClusterSettings()


def make_jobs(*rows):
    """Make a job from each row of (GPUs, GiB per GPU or None, seconds)."""
    return [
        Job(f"{number:04}", Demand(gpus, gib and gib * GIB, 1, 0), seconds)
        for number, (gpus, gib, seconds) in enumerate(rows)
    ]


def random_jobs(count, seed, budgets=(None,)):
    rng = random.Random(seed)
    widths = rng.choices([1, 2, 4, 8], [50, 30, 15, 5], k=count)
    return make_jobs(
        *((gpus, rng.choice(budgets) if gpus <= 2 else None, rng.uniform(30, 600)) for gpus in widths)
    )


@st.composite
def problems(draw):
    machines = [draw(nodes(name)) for name in "abc"[: draw(st.integers(1, 3))]]
    seconds = st.sampled_from([10, 20, 0, 0.1, 7.3, 100])
    rows = draw(st.lists(st.tuples(demands(), seconds, st.sampled_from([False] * 5 + [True])), max_size=14))
    jobs = [Job(str(n), demand, estimate, None, urgent) for n, (demand, estimate, urgent) in enumerate(rows)]
    return [job for job in jobs if not why_no_room(job.demand, machines)], machines, draw(clusters())


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(problems())
def test_a_schedule_is_complete_valid_repeatable_and_followed_by_the_packer(problem):
    jobs, machines, cluster = problem
    plan = schedule(jobs, machines, cluster)

    assert plan.slots.keys() == plan.jobs.keys() == {job.key for job in jobs}
    placed = [(job, plan.slots[job.key]) for job in jobs]
    for job, slot in placed:
        assert slot.end == slot.start + job.estimate
        concurrent = [
            (other.demand, other_slot.gpus)
            for other, other_slot in placed
            if other is job
            or (
                job.estimate
                and other_slot.node == slot.node
                and other_slot.start <= slot.start < other_slot.end
            )
        ]
        node = next(node for node in machines if node.name == slot.node)
        assert_not_overbooked(node, concurrent, cluster, (job.demand, slot.gpus))
    assert plan.lower_bound <= plan.makespan == max((slot.end for _, slot in placed), default=0)
    assert schedule(jobs[::-1], machines[::-1], cluster) == plan
    live = simulate(plan.jobs.values(), machines[::-1], cluster)
    assert {start.job.key: (start.time, *start.places[0]) for start in live.starts} == {
        key: (slot.start, slot.node, slot.gpus) for key, slot in plan.slots.items()
    }


@pytest.mark.parametrize(
    ("rows", "cards", "best"),
    [
        pytest.param([(1, None, s) for s in (3, 3, 2, 2, 2)], [[80] * 2], 6, id="longest first gives 7"),
        pytest.param([(1, None, 1.5)] * 9, [[80] * 8], 3, id="one more than a round"),
        pytest.param([(3, None, 1.5)] * 8, [[80] * 8] * 2, 3, id="threes leave two of eight"),
        pytest.param([(5, None, 1.5), (5, None, 2.5), (6, None, 3.5)], [[80] * 8], 7.5, id="no two together"),
        pytest.param([(4, None, 1.5)] * 3, [[80] * 4, [80] * 2, [80] * 2], 4.5, id="one node is wide enough"),
        pytest.param([(1, 40, 1.5)] * 4, [[80] * 2], 3, id="two halves do not fit"),
        pytest.param([(1, 1, 1.5)] * 17, [[80]], 3, id="max_per_gpu"),
        pytest.param([(1, 60, 1.5)] * 3, [[80, 24, 24]], 4.5, id="one card is large enough"),
        pytest.param([(2, None, 5), (1, None, 100), (1, None, 5)], [[80] * 4], 100, id="the longest"),
        pytest.param([(0, None, 1.5)] * 128, [[]], 3, id="cores"),
    ],
)
def test_the_bound_and_the_schedule_meet_at_the_optimum(rows, cards, best):
    plan = schedule(
        make_jobs(*rows), [make_node(str(n), node_cards) for n, node_cards in enumerate(cards)], CLUSTER
    )
    assert plan.lower_bound == plan.makespan == best


@pytest.mark.parametrize("budgets", [(None,), (None, None, None, 8, 20, 40)])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_mixed_cells_end_near_the_bound(count, budgets):
    machines = [make_node(str(n), [80] * 8) for n in range(count)]
    plan = schedule(random_jobs(64 * count, count, budgets), machines, CLUSTER)
    assert plan.makespan <= 1.02 * plan.lower_bound


@pytest.mark.parametrize("seed", range(5))
def test_wrong_estimates_cost_little(seed):
    machines, rng = [make_node(name, [80] * 8) for name in "ab"], random.Random(seed)
    jobs = schedule(random_jobs(128, seed), machines, CLUSTER).jobs.values()
    actual = {job.key: job.estimate * 2 ** rng.uniform(-1, 1) for job in jobs}
    area = sum(job.demand.gpus * actual[job.key] for job in jobs) / 16
    assert simulate(jobs, machines, CLUSTER, actual).makespan <= 1.1 * area


def test_cells_without_gpus_leave_cores_for_those_with_them():
    jobs = make_jobs(*[(1, None, 10)] * 2000, *[(0, None, 10)] * 4000)
    assert schedule(jobs, [make_node("a", [80] * 2, cpus=8)], CLUSTER).makespan == 10_000


def test_an_urgent_job_starts_first_if_the_makespan_stays_the_same():
    jobs = make_jobs(*[(1, None, s) for s in (9, 8, 7, 3, 2, 1)])
    jobs[-1] = replace(jobs[-1], urgent=True)
    plan = schedule(jobs, [make_node("a", [80] * 3)], CLUSTER)
    assert (plan.slots[jobs[-1].key].start, plan.makespan) == (0, 10)


def test_rounding_does_not_keep_an_urgent_job_from_starting_first():
    for milliseconds in range(10, 60):
        jobs = make_jobs(*[(1, None, s) for s in (1000, 1000, 0.013, milliseconds / 1000)])
        jobs[-1] = replace(jobs[-1], urgent=True)
        assert schedule(jobs, [make_node("a", [80])], CLUSTER).slots[jobs[-1].key].start == 0


def test_urgent_jobs_do_not_lengthen_the_run():
    jobs = [
        replace(job, urgent=job.estimate == 1) for job in make_jobs((1, None, 9), (1, None, 1), (1, None, 1))
    ]
    assert schedule(jobs, [make_node("a", [80] * 2)], CLUSTER).makespan == 9


def test_a_job_that_fits_nowhere_is_named():
    with pytest.raises(ValueError, match="0000 cannot be scheduled: needs 2 GPUs"):
        schedule(make_jobs((2, None, 1)), [make_node("a", [80])], CLUSTER)
