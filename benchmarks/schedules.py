"""Measures schedule quality: against the lower bound, against CP-SAT, and with wrong estimates.

CP-SAT is in ortools, whose protobuf conflicts with vLLM's. So it is installed separately and runs in its own
process: `python benchmarks/schedules.py SEEDS` prints the ratios to its optimum.
"""

import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace

from measuring import Row, install_into

from matrixrun.core.machine import Gpu, Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.scheduler.allocations import shareable
from matrixrun.scheduler.demand import Demand
from matrixrun.scheduler.job import Job
from matrixrun.scheduler.lower_bound import lower_bound
from matrixrun.scheduler.schedule import schedule
from matrixrun.scheduler.simulation import simulate

GIB = 2**30
CARD = 80 * GIB
CLUSTER = ClusterSettings()


# Each of these mixes draws one job's demand. A mix's name is a part of its seed, so renaming changes results.
def whole(rng):
    """1, 2, 4 or 8 whole GPUs."""
    return Demand(rng.choices([1, 2, 4, 8], [50, 30, 15, 5])[0], None, 1, 0)


def odd(rng):
    """1 to 8 whole GPUs, including 3 and 6, which do not divide a node."""
    return Demand(rng.choices([1, 2, 3, 4, 6, 8], [35, 25, 10, 15, 10, 5])[0], None, 1, 0)


def host(rng):
    """Cores and host memory run short too, and some cells take no GPU."""
    gpus = rng.choices([0, 1, 2, 4, 8], [10, 45, 25, 15, 5])[0]
    cpus = min(max(gpus, 1) * rng.choice([2, 4, 8, 12]), 48)
    return Demand(gpus, None, cpus, max(gpus, 1) * rng.choice([8, 32, 64]) * GIB)


def half_cpu(rng):
    """Half of the cells take no GPU, but would fill the cores that the others need."""
    return whole(rng) if rng.random() < 0.5 else Demand(0, None, rng.choice([1, 4, 8, 16]), 0)


def half_shared(rng):
    """Half of the cells have a budget of 4 to 40 GiB."""
    if rng.random() < 0.5:
        return whole(rng)
    return Demand(rng.choices([1, 2], [3, 1])[0], rng.choice([4, 8, 16, 20, 32, 40]) * GIB, 1, 0)


def all_shared(rng):
    """Every cell has a budget of 10 to 70 GiB, on 1, 2 or 4 GPUs."""
    return Demand(rng.choices([1, 2, 4], [6, 3, 1])[0], rng.choice([10, 20, 40, 70]) * GIB, 1, 0)


def wide(rng):
    """A third of the cells take 2 to 4 whole nodes, and the rest 1 to 8 GPUs of one."""
    return whole(rng) if rng.random() < 2 / 3 else Demand(8, None, 1, 0, nodes=rng.randint(2, 4))


def spread(rng):
    """Every cell takes 1 to 8 GPUs on each of 1 to 4 nodes."""
    return Demand(rng.choice([1, 2, 4, 8]), None, 1, 0, nodes=rng.randint(1, 4))


def with_roles(rng):
    """A third of the cells have two roles of 1 or 2 nodes each, and the rest are as in `wide`."""
    if rng.random() < 2 / 3:
        return wide(rng)
    sizes = {role: (rng.choice([1, 2, 4, 8]), rng.randint(1, 2)) for role in ("prefill", "decode")}
    return Demand.of_roles(
        [Demand(gpus, None, 1, 0, role=role, nodes=nodes) for role, (gpus, nodes) in sizes.items()]
    )


def make_nodes(gpus):
    cards = tuple(Gpu(id=str(n), memory=CARD) for n in range(8))
    return [Node(name=f"node{n}", cpus=64, memory=512 * GIB, gpus=cards) for n in range(gpus // 8)]


def make_jobs(mix, count, seed):
    """Draw jobs. Estimates are uniform over 30 to 600 s for odd seeds, else log-uniform over 30 to 900 s."""
    rng = random.Random(f"{mix.__name__} {count} {seed}")
    seconds = [rng.uniform(30, 600) if seed % 2 else 30 * 30 ** rng.random() for _ in range(count)]
    return [Job(f"{n:06}", mix(rng), float(round(estimate))) for n, estimate in enumerate(seconds)]


def live_ratio(jobs, nodes, seed):
    """Return makespan over bound when each job really takes from half to twice its estimate."""
    rng = random.Random(seed)
    actual = {job.key: job.estimate * 2 ** rng.uniform(-1, 1) for job in jobs}
    bound = lower_bound([replace(job, estimate=actual[job.key]) for job in jobs], nodes, CLUSTER)
    return simulate(jobs, nodes, CLUSTER, actual).makespan / bound


def ratio_row(work, against, target, ratios):
    met_count = sum(ratio <= 1 + target for ratio in ratios)
    return Row(
        work=work,
        against=against,
        target=f"within {target:.0%}",
        found=f"at worst {max(ratios) - 1:.1%}",
        met=met_count == len(ratios),
        detail=f"mean {statistics.mean(ratios) - 1:.1%}; {met_count} of {len(ratios)} within",
    )


def mean_row(work, target, ratios):
    mean, met_count = statistics.mean(ratios) - 1, sum(ratio <= 1 + target for ratio in ratios)
    return Row(
        work=work,
        against="the lower bound",
        target=f"within {target:.0%} on average",
        found=f"mean {mean:.1%}",
        met=mean <= target,
        detail=f"at worst {max(ratios) - 1:.1%}; {met_count} of {len(ratios)} within",
    )


def measure_parts(quick):
    planned, followed = [], []
    sizes = itertools.product((4, 8, 16), (8, 24), range(1 if quick else 2))
    for mix, (node_count, per_node, seed) in itertools.product((wide, spread, with_roles), list(sizes)):
        nodes = make_nodes(8 * node_count)
        plan = schedule(make_jobs(mix, node_count * per_node, seed), nodes, CLUSTER)
        planned.append(plan.makespan / plan.lower_bound)
        followed += [live_ratio(list(plan.jobs.values()), nodes, noise_seed) for noise_seed in range(3)]
    return [
        mean_row("Schedules of cells of 1 to 4 nodes, on 4 to 16 nodes", 0.05, planned),
        mean_row("The live scheduler on those, estimates off by up to 2×", 0.1, followed),
    ]


def measure(quick):
    seeds, plan_rows, live_rows = 2 if quick else 6, [], []
    kinds = {"whole GPUs": (whole, odd, host, half_cpu), "shared GPUs": (half_shared, all_shared)}
    for kind, mixes in kinds.items():
        planned, followed = [], []
        for mix, per_gpu, gpus, seed in itertools.product(mixes, (8, 24), (8, 16, 32), range(seeds)):
            nodes = make_nodes(gpus)
            plan = schedule(make_jobs(mix, gpus * per_gpu, seed), nodes, CLUSTER)
            planned.append(plan.makespan / plan.lower_bound)
            followed += [live_ratio(list(plan.jobs.values()), nodes, noise_seed) for noise_seed in range(3)]
        plan_rows.append(ratio_row(f"Schedules on 8 to 32 GPUs, {kind}", "the lower bound", 0.02, planned))
        live_rows.append(
            ratio_row(
                f"The live scheduler, estimates off by up to 2×, {kind}", "the lower bound", 0.1, followed
            )
        )
    with tempfile.TemporaryDirectory() as site:
        install_into(site, "ortools")
        command, env = [sys.executable, __file__, str(seeds)], {**os.environ, "PYTHONPATH": site}
        ratios = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)
    proved = [ratio for ratio in ratios if ratio]
    against = f"CP-SAT's optimum, where it proved one in 5 s ({len(proved)} of {len(ratios)})"
    return [
        *plan_rows,
        ratio_row("Schedules of 10 and 14 cells on 8 GPUs", against, 0.02, proved),
        *live_rows,
    ]


def ratio_to_optimum(mix, count, seed):
    nodes, jobs = make_nodes(8), make_jobs(mix, count, seed)
    plan = schedule(jobs, nodes, CLUSTER)
    best = solve_optimum(jobs, nodes[0], int(plan.makespan))
    assert not best or plan.lower_bound <= best, "the lower bound exceeds the optimum"
    return best and plan.makespan / best


def solve_optimum(jobs, node, horizon):
    """Return the optimal makespan on one node, ignoring cores and memory, or None if unproved in time."""
    from ortools.sat.python import cp_model

    model, card = cp_model.CpModel(), shareable(CARD, CLUSTER) // GIB
    makespan = model.new_int_var(0, horizon, "")
    starts = [model.new_int_var(0, horizon, "") for _ in jobs]
    lengths = [int(job.estimate) for job in jobs]
    sizes = [card if job.demand.gpu_memory is None else job.demand.gpu_memory // GIB for job in jobs]
    for start, length in zip(starts, lengths, strict=True):
        model.add(start + length <= makespan)
    model.add_cumulative(
        [model.new_fixed_size_interval_var(*interval, "") for interval in zip(starts, lengths, strict=True)],
        [job.demand.gpus * size for job, size in zip(jobs, sizes, strict=True)],
        len(node.gpus) * card,
    )
    # Whole GPUs are interchangeable, so jobs are assigned to particular GPUs only if some share them.
    if min(sizes) < card:
        uses = [[model.new_bool_var("") for _ in jobs] for _ in node.gpus]
        for n, job in enumerate(jobs):
            model.add(sum(gpu[n] for gpu in uses) == job.demand.gpus)
        for gpu in uses:
            spans = zip(starts, lengths, gpu, strict=True)
            model.add_cumulative(
                [model.new_optional_fixed_size_interval_var(*span, "") for span in spans], sizes, card
            )
    model.minimize(makespan)
    solver = cp_model.CpSolver()
    solver.parameters.max_time_in_seconds = 5
    return solver.objective_value if solver.solve(model) == cp_model.OPTIMAL else None


if __name__ == "__main__":
    cases = itertools.product((whole, odd, half_shared), (10, 14), range(int(sys.argv[1])))
    print(json.dumps([ratio_to_optimum(*case) for case in cases]))
