"""Checks every verdict while cells crash, hang and leak, on a real Ray cluster whose nodes are killed.

python benchmarks/chaos.py [--cells N] [--kills N] [--seed N]
"""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from junitparser import JUnitXml

TESTS = Path(__file__).parents[1] / "tests/helpers"
sys.path.append(str(TESTS))

from project import Project, eventually  # noqa: E402
from ray_cluster import RayCluster  # noqa: E402

# A cell's last step, with its weight in the random choice, its expected verdict and its expected cause.
FINAL_STEPS = {
    "passes": (40, "passed", None),
    "handles_an_error": (5, "passed", None),
    "escapes": (10, "passed", None),
    "leaves_shared_memory": (3, "passed", None),
    "leaves_temp_files": (3, "passed", None),
    "fails": (8, "failed", "AssertionError"),
    "segfaults": (8, "failed", "SIGSEGV"),
    "exits_early": (4, "failed", "NoResult"),
    "floods": (4, "failed", "IndexError"),
    "rank_raises": (4, "failed", "TypeError"),
    "hangs": (5, "timeout", "Timeout"),
    "floods_for_ever": (2, "timeout", "Timeout"),
}
# Earlier steps, which must be retried, with their expected causes.
TRANSIENT_STEPS = {"port_always_taken": "OSError", "kills_its_group": "SIGKILL"}
NODE_LOST = "NodeLost"
_NODE_CPUS_AND_GPUS = (4, 4)


def make_scripts(cells, rng):
    """Return a script for each cell: one step for each of its attempts."""
    weights = [weight for weight, _, _ in FINAL_STEPS.values()]
    final_steps = list(FINAL_STEPS)[:cells] + rng.choices(list(FINAL_STEPS), weights, k=cells)
    scripts = []
    for final_step in final_steps[:cells]:
        # A hanging cell has a short time limit, which a busy machine could make its other steps miss.
        retries = 0 if FINAL_STEPS[final_step][1] == "timeout" else rng.choice([0, 0, 0, 1, 2])
        scripts.append([*rng.choices(list(TRANSIENT_STEPS), k=retries), final_step])
    return scripts


def write_suite(project, scripts, ledger, rng):
    suite = {
        "set": {
            "function": "misbehaving:follow_script",
            "vars.ledger": str(ledger),
            "env.SEGMENT": f"matrixrun-chaos-{os.getpid()}",
            "retry": {"attempts": 50, "backoff": 0.05},
            "timeout.grace": 1,
            "reports.log_cap": "64KiB",
        },
        "include": [
            {
                "vars.n": n,
                "vars.script": "+".join(script),
                "resources.gpus": rng.choice([0, 1, 1, 2]),
                "estimate": rng.randint(1, 100),
            }
            for n, script in enumerate(scripts)
        ],
        "adjust": [{"when": {"vars.script": ["hangs", "floods_for_ever"]}, "set": {"timeout.silence": 1}}],
    }
    project.write("suites/chaos.yaml", json.dumps(suite))
    shutil.copy(TESTS / "misbehaving.py", project.path)


def kill_nodes(cluster, nodes, ledger, thresholds, finished, rng, killed):
    """Replace a node each time the number of attempts in the ledger reaches a threshold."""
    for threshold in thresholds:
        while len(ledger.read_text().splitlines()) < threshold:
            if finished.wait(0.05):
                return
        killed.append(nodes.pop(rng.randrange(len(nodes))))
        cluster.ask("kill", killed[-1])
        nodes.append(cluster.ask("add", *_NODE_CPUS_AND_GPUS))


def is_correct(cell, script, killed):
    """Return whether the attempts and verdict match the script. Only a killed node may lose an attempt."""
    for number, attempt in enumerate(cell["attempts"], 1):
        step, found = script[min(number, len(script)) - 1], attempt["cause"] and attempt["cause"]["type"]
        last = number == len(cell["attempts"])
        if found in (NODE_LOST, "SupervisorLost") and attempt["node"][-6:] in killed and not last:
            continue
        if found != (TRANSIENT_STEPS.get(step) or FINAL_STEPS[step][2]) or last == (step in TRANSIENT_STEPS):
            return False
        if step == "escapes" and len(attempt["leaks"]) != 4:
            return False
    verdict = FINAL_STEPS[script[-1]][1]
    return cell["verdict"] == ("flaky" if verdict == "passed" and len(cell["attempts"]) > 1 else verdict)


def survivors(cluster, project):
    """Return the leftover processes: the runner's, and the cluster's other than Ray's own."""
    ray_markers = ("ray::IDLE", "ray::DashboardAgent", "ray::RuntimeEnvAgent", "/ray/", "ray_cluster.py")
    leftovers = [line for line in cluster.commands() if not any(marker in line for marker in ray_markers)]
    return leftovers + project.processes()


def run_chaos(folder, cells, kills, seed):
    """Run the cells. Return counts of attempts and causes, and the faults by kind."""
    rng, project, ledger = random.Random(seed), Project(folder / "project"), folder / "ledger"
    ledger.touch()
    scripts = make_scripts(cells, rng)
    write_suite(project, scripts, ledger, rng)
    thresholds = sorted(rng.randint(cells // 5, cells * 4 // 5) for _ in range(kills))
    killed, finished = [], threading.Event()
    with RayCluster() as cluster:
        nodes = [cluster.ask("add", *_NODE_CPUS_AND_GPUS) for _ in range(2)]
        killer = threading.Thread(
            target=kill_nodes, args=(cluster, nodes, ledger, thresholds, finished, rng, killed)
        )
        killer.start()
        try:
            run = project.run(
                "suite=chaos", f"cluster.address={cluster.address}", env=cluster.env, timeout=3600
            )
        finally:
            finished.set()
            killer.join()
        try:
            eventually(lambda: not survivors(cluster, project) and not cluster.work_folders(), 90)
        except AssertionError:
            print("Processes or work folders are left on the cluster.", file=sys.stderr)
        faults = {"surviving processes": survivors(cluster, project), "work folders": cluster.work_folders()}

    results = run.results["cells"]
    reported = Counter(cell["axes"]["vars.n"] for cell in results)
    in_junit = Counter(
        case.name for suite in JUnitXml.fromfile(str(run.folder / "junit.xml")) for case in suite
    )
    recorded = Counter(tuple(map(int, line.split())) for line in ledger.read_text().splitlines())
    known = {(cell["axes"]["vars.n"], k + 1) for cell in results for k in range(len(cell["attempts"]))}
    faults |= {
        "shared memory": list(Path("/dev/shm").glob(f"*matrixrun-chaos-{os.getpid()}-*")),
        "lost cells": [n for n in range(cells) if not reported[n]]
        + [cell["id"] for cell in results if not in_junit[cell["id"]]],
        "doubled cells": [key for tally in (reported, in_junit, recorded) for key in tally if tally[key] > 1]
        + sorted(recorded.keys() - known),
        "wrong verdicts": [c for c in results if not is_correct(c, scripts[c["axes"]["vars.n"]], killed)],
    }
    causes = Counter(a["cause"]["type"] if a["cause"] else "passed" for c in results for a in c["attempts"])
    return {"attempts": causes.total(), "nodes killed": len(killed), **causes}, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cells", type=int, default=700)
    parser.add_argument("--kills", type=int, default=6)
    parser.add_argument("--seed", type=int, default=1)
    arguments, start = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        counts, faults = run_chaos(Path(folder), arguments.cells, arguments.kills, arguments.seed)
    print(f"{arguments.cells} cells in {time.monotonic() - start:.0f} s:", json.dumps(counts))
    for kind, found in faults.items():
        print(f"{kind}: {len(found)}", *found[:5], sep="\n  ")
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
