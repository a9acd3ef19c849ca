"""Times the real dispatcher, journal and reports at 1,024 GPUs and 100,000 cells, on simulated nodes.

python benchmarks/dispatching.py [CELLS]
"""

import random
import resource
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))

import builders
from schedules import CLUSTER, half_shared, make_jobs, make_nodes
from simulated_cluster import SimulatedCluster, dispatch

from matrixrun.report.writer import write_reports
from matrixrun.scheduler.job import Job
from matrixrun.scheduler.lower_bound import lower_bound
from matrixrun.scheduler.schedule import schedule
from matrixrun.storage.journal import Journal


def main(count: int = 100_000) -> None:
    nodes, rng = make_nodes(1024), random.Random(0)
    cells = [builders.cell({"vars.n": n}) for n in range(count)]
    mix = make_jobs(half_shared, count, 0)
    jobs = [Job(cell.key, job.demand, job.estimate) for cell, job in zip(cells, mix, strict=True)]
    actual = [job.estimate * 2 ** rng.uniform(-1, 1) for job in jobs]
    cluster = SimulatedCluster(
        nodes,
        lambda request, node: (actual[request.config["vars"]["n"]] if request.task == "attempt" else 1, {}),
    )
    with tempfile.TemporaryDirectory() as name, Journal(Path(name)) as journal:
        marks = [time.process_time()]
        plan = schedule(jobs, nodes, CLUSTER)
        marks.append(time.process_time())
        run = dispatch(cells, nodes, cluster, plan.jobs, journal)
        marks.append(time.process_time())
        write_reports(run, Path(name))
        marks.append(time.process_time())
    assert all(run.judgement(record).verdict == "passed" for record in run.records.values())
    planning, dispatching, reporting = (marks[n + 1] - marks[n] for n in range(3))
    elapsed = cluster.now - builders.START
    bound = lower_bound([Job(j.key, j.demand, s) for j, s in zip(jobs, actual, strict=True)], nodes, CLUSTER)
    print(
        f"{count:,} cells on 1,024 GPUs: {elapsed / 3600:.1f} hours, {elapsed / bound - 1:.1%} over the bound"
    )
    print(f"CPU: planning {planning:.1f} s, dispatching {dispatching:.1f} s, reports {reporting:.1f} s")
    print(
        f"The dispatcher serves {count / dispatching:,.0f} cells/s, and was {dispatching / elapsed:.2%} busy"
    )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
