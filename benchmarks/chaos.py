"""Cells crash, hang, escape and flood on a real Ray cluster whose nodes are killed. Nothing may go wrong.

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

# What a cell can do last: how often, and the verdict and the cause that it has to get.
ENDS = {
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
# What it can do before that, and be retried for.
MISHAPS = {"port_always_taken": "OSError", "kills_its_group": "SIGKILL"}
LOST = "NodeLost"
_NODE = (4, 4)


def make_scripts(cells, rng):
    ends = list(ENDS)[:cells] + rng.choices(list(ENDS), [each[0] for each in ENDS.values()], k=cells)
    scripts = []
    for end in ends[:cells]:
        # A hanging cell has a short time limit, which a busy machine could make its other steps miss.
        mishaps = 0 if ENDS[end][1] == "timeout" else rng.choice([0, 0, 0, 1, 2])
        scripts.append([*rng.choices(list(MISHAPS), k=mishaps), end])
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


def kill_nodes(cluster, nodes, ledger, marks, over, rng, killed):
    """Kills a node, and adds another, each time the ledger reaches a mark."""
    for mark in marks:
        while len(ledger.read_text().splitlines()) < mark:
            if over.wait(0.05):
                return
        killed.append(nodes.pop(rng.randrange(len(nodes))))
        cluster.ask("kill", killed[-1])
        nodes.append(cluster.ask("add", *_NODE))


def is_right(cell, script, killed):
    """Judged from the script alone. An attempt may instead be lost, but only with a node that was killed."""
    for place, attempt in enumerate(cell["attempts"], 1):
        step, found = script[min(place, len(script)) - 1], attempt["cause"] and attempt["cause"]["type"]
        last = place == len(cell["attempts"])
        if found in (LOST, "SupervisorLost") and attempt["node"][-6:] in killed and not last:
            continue
        if found != (MISHAPS.get(step) or ENDS[step][2]) or last == (step in MISHAPS):
            return False
        if step == "escapes" and len(attempt["leaks"]) != 4:
            return False
    verdict = ENDS[script[-1]][1]
    return cell["verdict"] == ("flaky" if verdict == "passed" and len(cell["attempts"]) > 1 else verdict)


def survivors(cluster, project):
    """Of the cluster's processes, all but Ray's own, and any of the runner's."""
    rays = ("ray::IDLE", "ray::DashboardAgent", "ray::RuntimeEnvAgent", "/ray/", "ray_cluster.py")
    return [each for each in cluster.commands() if not any(r in each for r in rays)] + project.processes()


def storm(folder, cells, kills, seed):
    """Returns what happened, and the faults by kind."""
    rng, project, ledger = random.Random(seed), Project(folder / "project"), folder / "ledger"
    ledger.touch()
    scripts = make_scripts(cells, rng)
    write_suite(project, scripts, ledger, rng)
    marks = sorted(rng.randint(cells // 5, cells * 4 // 5) for _ in range(kills))
    killed, over = [], threading.Event()
    with RayCluster() as cluster:
        nodes = [cluster.ask("add", *_NODE) for _ in range(2)]
        killer = threading.Thread(target=kill_nodes, args=(cluster, nodes, ledger, marks, over, rng, killed))
        killer.start()
        try:
            run = project.run(
                "suite=chaos", f"cluster.address={cluster.address}", env=cluster.env, timeout=3600
            )
        finally:
            over.set()
            killer.join()
        try:
            eventually(lambda: not survivors(cluster, project) and not cluster.work_folders(), 90)
        except AssertionError:
            print("The cluster did not come clean.", file=sys.stderr)
        faults = {"surviving processes": survivors(cluster, project), "work folders": cluster.work_folders()}

    results = run.results["cells"]
    reported = Counter(cell["axes"]["vars.n"] for cell in results)
    in_junit = Counter(
        case.name for suite in JUnitXml.fromfile(str(run.folder / "junit.xml")) for case in suite
    )
    signed = Counter(tuple(map(int, line.split())) for line in ledger.read_text().splitlines())
    known = {(cell["axes"]["vars.n"], k + 1) for cell in results for k in range(len(cell["attempts"]))}
    faults |= {
        "shared memory": list(Path("/dev/shm").glob(f"*matrixrun-chaos-{os.getpid()}-*")),
        "lost cells": [n for n in range(cells) if not reported[n]]
        + [cell["id"] for cell in results if not in_junit[cell["id"]]],
        "doubled cells": [key for tally in (reported, in_junit, signed) for key in tally if tally[key] > 1]
        + sorted(signed.keys() - known),
        "wrong verdicts": [c for c in results if not is_right(c, scripts[c["axes"]["vars.n"]], killed)],
    }
    causes = Counter(a["cause"]["type"] if a["cause"] else "passed" for c in results for a in c["attempts"])
    return {"attempts": causes.total(), "nodes killed": len(killed), **causes}, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cells", type=int, default=700)
    parser.add_argument("--kills", type=int, default=6)
    parser.add_argument("--seed", type=int, default=1)
    arguments, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        happened, faults = storm(Path(folder), arguments.cells, arguments.kills, arguments.seed)
    print(f"{arguments.cells} cells in {time.monotonic() - began:.0f} s:", json.dumps(happened))
    for kind, found in faults.items():
        print(f"{kind}: {len(found)}", *found[:5], sep="\n  ")
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
