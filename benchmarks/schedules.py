"""How good the schedules are, and how planning time grows.

    python benchmarks/schedules.py [quality] [optimum] [scale] [live] [--seeds N]

`optimum` needs ortools. Its protobuf clashes with vLLM's, so install it in a folder of its own and
name that in PYTHONPATH.
"""

import argparse
import heapq
import importlib.util
import random
import statistics
import time
from dataclasses import replace

from matrixrun.core.machine import Gpu, Node
from matrixrun.core.settings import ClusterSettings
from matrixrun.plan.bound import lower_bound
from matrixrun.plan.demand import Demand
from matrixrun.plan.job import Job
from matrixrun.plan.ledger import shareable
from matrixrun.plan.packer import Packer
from matrixrun.plan.schedule import schedule
from matrixrun.plan.trial import simulate

GIB = 2**30
CARD = 80 * GIB
CLUSTER = ClusterSettings()


def whole(rng):
    """1, 2, 4 or 8 whole GPUs."""
    return Demand(rng.choices([1, 2, 4, 8], [50, 30, 15, 5])[0], None, 1, 0)


def odd(rng):
    """Widths of 3 and 6 too, which do not divide a node."""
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


def distinct(rng):
    """No two demands are alike."""
    budget = rng.randint(2 * GIB, 60 * GIB) if rng.random() < 0.7 else None
    return Demand(
        rng.choices([1, 2, 4], [6, 3, 1])[0], budget, rng.uniform(0.5, 8), rng.randint(GIB, 64 * GIB)
    )


def make_nodes(gpus):
    cards = tuple(Gpu(id=str(n), memory=CARD) for n in range(8))
    return [Node(name=f"node{n}", cpus=64, memory=512 * GIB, gpus=cards) for n in range(gpus // 8)]


def make_jobs(mix, count, seed):
    """Odd seeds spread the estimates evenly over 30 to 600 s, even ones by ratio over 30 to 900 s."""
    rng = random.Random(f"{mix.__name__} {count} {seed}")
    seconds = [rng.uniform(30, 600) if seed % 2 else 30 * 30 ** rng.random() for _ in range(count)]
    return [Job(f"{n:06}", mix(rng), float(round(each))) for n, each in enumerate(seconds)]


def live_ratio(jobs, nodes, seed):
    """The packer follows the plan while each cell takes from half to twice its estimate."""
    rng = random.Random(seed)
    actual = {job.key: job.estimate * 2 ** rng.uniform(-1, 1) for job in jobs}
    bound = lower_bound([replace(job, estimate=actual[job.key]) for job in jobs], nodes, CLUSTER)
    return simulate(jobs, nodes, CLUSTER, actual).makespan / bound


def excess(ratios, target):
    met = f"{sum(ratio <= target for ratio in ratios)}/{len(ratios)}"
    return f"{statistics.mean(ratios) - 1:6.1%} {max(ratios) - 1:6.1%} {met:>7}"


def quality(seeds):
    print("Over the lower bound, on 8, 16 and 32 GPUs")
    print(f"{'mix':12} cells/GPU  plan: mean  worst   in 2%  live: mean  worst  in 10%  slowest plan")
    for mix in (whole, odd, host, half_cpu, half_shared, all_shared):
        for per_gpu in (8, 24):
            planned, followed, seconds = [], [], []
            for gpus in (8, 16, 32):
                for seed in range(seeds):
                    nodes, jobs = make_nodes(gpus), make_jobs(mix, gpus * per_gpu, seed)
                    plan, took = timed(jobs, nodes)
                    seconds.append(took)
                    planned.append(plan.makespan / plan.lower_bound)
                    followed += [live_ratio(list(plan.jobs.values()), nodes, each) for each in range(3)]
            figures = f"{excess(planned, 1.02)}      {excess(followed, 1.1)} {max(seconds):11.2f} s"
            print(f"{mix.__name__:12} {per_gpu:9}      {figures}", flush=True)


def optimum(seeds):
    if importlib.util.find_spec("ortools") is None:
        print("Not compared with CP-SAT: ortools is not installed")
        return
    print("Over CP-SAT's optimum, on 8 GPUs; only optima that it proved count")
    print(f"{'mix':12} cells   mean  worst   in 2%  unproved")
    for mix in (whole, odd, half_shared):
        for count in (10, 14):
            ratios, nodes = [], make_nodes(8)
            for seed in range(seeds):
                jobs = make_jobs(mix, count, seed)
                plan = schedule(jobs, nodes, CLUSTER)
                if best := solve(jobs, nodes[0], int(plan.makespan)):
                    assert plan.lower_bound <= best, "the lower bound is not one"
                    ratios.append(plan.makespan / best)
            figures = excess(ratios, 1.02) if ratios else " " * 21
            print(f"{mix.__name__:12} {count:5} {figures} {seeds - len(ratios):9}", flush=True)


def solve(jobs, node, horizon):
    """The least makespan on one node whose cores and memory suffice, or None if it is not proved in time."""
    from ortools.sat.python import cp_model

    model, card = cp_model.CpModel(), shareable(CARD, CLUSTER) // GIB
    makespan = model.new_int_var(0, horizon, "")
    starts = [model.new_int_var(0, horizon, "") for _ in jobs]
    lengths = [int(job.estimate) for job in jobs]
    sizes = [card if job.demand.gpu_memory is None else job.demand.gpu_memory // GIB for job in jobs]
    for start, length in zip(starts, lengths, strict=True):
        model.add(start + length <= makespan)
    model.add_cumulative(
        [model.new_fixed_size_interval_var(*each, "") for each in zip(starts, lengths, strict=True)],
        [job.demand.gpus * size for job, size in zip(jobs, sizes, strict=True)],
        len(node.gpus) * card,
    )
    # Whole GPUs are interchangeable, so only sharing needs to say which cell is on which.
    if min(sizes) < card:
        uses = [[model.new_bool_var("") for _ in jobs] for _ in node.gpus]
        for n, job in enumerate(jobs):
            model.add(sum(gpu[n] for gpu in uses) == job.demand.gpus)
        for gpu in uses:
            spans = zip(starts, lengths, gpu, strict=True)
            model.add_cumulative(
                [model.new_optional_fixed_size_interval_var(*s, "") for s in spans], sizes, card
            )
    model.minimize(makespan)
    solver = cp_model.CpSolver()
    solver.parameters.max_time_in_seconds = 5
    return solver.objective_value if solver.solve(model) == cp_model.OPTIMAL else None


def scale(_seeds):
    print("Planning time")
    print(f"{'mix':12}  GPUs  10,000 cells  100,000 cells  ratio  100,000 over the bound")
    for mix in (whole, half_shared, distinct):
        for gpus in (32, 1024):
            nodes = make_nodes(gpus)
            small = min(timed(make_jobs(mix, 10_000, 0), nodes)[1] for _ in range(3))
            plan, large = timed(make_jobs(mix, 100_000, 0), nodes)
            figures = f"{small:11.2f} s {large:12.2f} s {large / small:6.1f}"
            print(
                f"{mix.__name__:12} {gpus:5} {figures} {plan.makespan / plan.lower_bound - 1:23.1%}",
                flush=True,
            )
            del plan


def live(_seeds):
    print("The live packer with 100,000 cells waiting on 1,024 GPUs, in milliseconds")
    print(f"{'mix':12} first take  a cell ends  and is retried  slowest")
    for mix in (whole, half_shared, distinct):
        packer, jobs = Packer(CLUSTER), {job.key: job for job in make_jobs(mix, 100_000, 0)}
        for node in make_nodes(1024):
            packer.set_node(node)
        for job in jobs.values():
            packer.add(job)
        ends, now, took = [], 0.0, []
        for step in range(4001):
            began = time.process_time()
            if ends:
                now, key = heapq.heappop(ends)
                packer.release(key)
                if step % 2:
                    packer.add(replace(jobs[key], rank=-step))
            placements = packer.take(now)
            took.append(1000 * (time.process_time() - began))
            for key, _, _ in placements:
                heapq.heappush(ends, (now + jobs[key].estimate, key))
        figures = (
            f"{statistics.mean(took[2::2]):12.3f} {statistics.mean(took[1::2]):15.3f} {max(took[1:]):8.1f}"
        )
        print(f"{mix.__name__:12} {took[0]:10.0f} {figures}", flush=True)


def timed(jobs, nodes):
    began = time.process_time()
    return schedule(jobs, nodes, CLUSTER), time.process_time() - began


def main():
    parts = {part.__name__: part for part in (quality, optimum, scale, live)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), help="default: all")
    parser.add_argument("--seeds", type=int, default=6)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no part is named {', '.join(sorted(unknown))}")
    for name in arguments.parts or parts:
        parts[name](arguments.seeds)
        print()


if __name__ == "__main__":
    main()
