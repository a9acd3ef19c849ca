"""Checks every verdict while cells crash, hang and leak, on a real Ray cluster whose nodes are killed.

python benchmarks/chaos.py [--cells N] [--kills N] [--seed N] [--parts [--cuts N]]

With --parts, most cells have several parts, of which one misbehaves. The nodes are then network namespaces,
whose links are cut too.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import disruptions
from junitparser import JUnitXml

TESTS = Path(__file__).parents[1] / "tests/helpers"
sys.path.append(str(TESTS))

from networked_cluster import NetworkedCluster  # noqa: E402
from project import Project, eventually  # noqa: E402
from ray_cluster import RayCluster  # noqa: E402

# A cell's last step, with its weight in the random choice, its expected verdict and its expected cause.
FINAL_STEPS = {
    "passes": (160, "passed", None),
    "clears_its_environment": (10, "passed", None),
    "sends_malformed_messages": (10, "passed", None),
    "locks_its_folder": (10, "passed", None),
    "links_to_a_secret": (10, "passed", None),
    "stops_its_fork_server_and_guard": (1, "passed", None),
    "handles_an_error": (15, "passed", None),
    "escapes": (3, "passed", None),
    "leaves_shared_memory": (2, "passed", None),
    "leaves_temp_files": (10, "passed", None),
    "fails": (25, "failed", "AssertionError"),
    "segfaults": (20, "failed", "SIGSEGV"),
    "exits_early": (15, "failed", "NoResult"),
    "floods": (2, "failed", "IndexError"),
    "rank_raises": (2, "failed", "TypeError"),
    "hangs": (2, "timeout", "Timeout"),
    "floods_for_ever": (1, "timeout", "Timeout"),
}
# Earlier steps, which must be retried, with their weights and their expected causes.
TRANSIENT_STEPS = {
    "port_always_taken": (110, "OSError"),
    "kills_its_group": (8, "SIGKILL"),
    "terminates_its_supervisor": (10, "SupervisorLost"),
    "stops_its_supervisor": (1, "SupervisorLost"),
}
SECRET = "hf_chaos0secret0value"
# A run in which no attempt starts for this long has hung. A node is given up after 90 s.
_HANG_SECONDS = 150
# The keys of each kind of cell under --parts, and whether each of its parts is a companion.
LAYOUTS = [
    ({}, [False]),
    ({"parallel.nodes": 2}, [False] * 2),
    ({"parallel.nodes": 2, "resources.gpus": 2}, [False] * 2),
    ({"parallel.nodes": 2, "resources.gpus": 4}, [False] * 2),
    ({"parallel.nodes": 3}, [False] * 3),
    ({"roles": {"server": {"companion": True, "resources.gpus": 1}, "client": {}}}, [True, False]),
    ({"roles": {"worker": {"parallel.nodes": 2}, "store": {"companion": True}}}, [False, False, True]),
]


def make_scripts(cells, rng):
    """Return a script for each cell: one step for each of its attempts. Every step occurs."""
    weights = [weight for weight, _, _ in FINAL_STEPS.values()]
    transient_weights = [weight for weight, _ in TRANSIENT_STEPS.values()]
    final_steps = list(FINAL_STEPS) + rng.choices(list(FINAL_STEPS), weights, k=cells)
    scripts = []
    for final_step in final_steps[: cells - len(TRANSIENT_STEPS)]:
        # A hanging cell has a short time limit, which a busy machine could make its other steps miss.
        retries = 0 if FINAL_STEPS[final_step][1] == "timeout" else rng.choice([0, 0, 0, 1, 2])
        scripts.append([*rng.choices(list(TRANSIENT_STEPS), transient_weights, k=retries), final_step])
    return [[step, "passes"] for step in TRANSIENT_STEPS] + scripts


def draw_layout(script, rng):
    """Return the keys that give a cell several parts, and choose the one that follows the script."""
    keys, companions = rng.choice(LAYOUTS)
    # What a companion leaves behind is not reported, since it is ended with no chance to clean up.
    victims = [n for n, is_companion in enumerate(companions) if not (is_companion and "escapes" in script)]
    return {
        "resources.gpus": 0,
        **keys,
        "vars.victim": rng.choice(victims),
        "vars.peers": rng.choice(["hang", "exit"]),
    }


def write_suite(project, scripts, attempt_log, rng, parts):
    suite = {
        "set": {
            "function": "part_cells:follow_script" if parts else "misbehaving:follow_script",
            "vars.attempt_log": str(attempt_log),
            "vars.network_timeout": disruptions.NETWORK_TIMEOUT_SECONDS,
            "env.SEGMENT": f"matrixrun-chaos-{os.getpid()}",
            "env.HF_TOKEN": SECRET,
            "retry": {"attempts": 50, "backoff": 0.05},
            "timeout.grace": disruptions.GRACE_SECONDS if parts else 1,
            "reports.log_cap": "64KiB",
        },
        "include": [
            {
                "vars.n": n,
                "vars.script": "+".join(script),
                "resources.gpus": rng.choice([0, 1, 1, 2]),
                "estimate": rng.randint(1, 100),
                **(draw_layout(script, rng) if parts else {}),
            }
            for n, script in enumerate(scripts)
        ],
        "adjust": [{"when": {"vars.script": ["hangs", "floods_for_ever"]}, "set": {"timeout.silence": 1}}],
    }
    project.write("suites/chaos.yaml", json.dumps(suite))
    for module in ("misbehaving.py", "part_cells.py"):
        shutil.copy(TESTS / module, project.path)


def read_attempt_log(attempt_log):
    """Count the lines, each of which has a cell's number, an attempt's, and under --parts a part's."""
    return Counter(tuple(map(int, line.split())) for line in attempt_log.read_text().splitlines())


def finish_or_stop(project, runner, attempt_log):
    """Wait for the runner, and stop it if it has hung. Return its outcome, and whether it hung."""
    size, changed_at = 0, time.monotonic()
    while time.monotonic() - changed_at < _HANG_SECONDS:
        try:
            runner.communicate(timeout=1)
        except subprocess.TimeoutExpired:
            if attempt_log.stat().st_size != size:
                size, changed_at = attempt_log.stat().st_size, time.monotonic()
        else:
            return project.finish(runner), False
    runner.terminate()
    return project.finish(runner), True


def leaked_secrets(run):
    """Return the paths in the run's folder that reveal the secret, also through a link."""
    paths = [
        Path(parent, name) for parent, _, names in os.walk(run.folder, followlinks=True) for name in names
    ]
    leaks = [path for path in paths if SECRET in str(path) or SECRET.encode() in path.read_bytes()]
    return leaks + ["the terminal"] * (SECRET in run.output)


def is_correct(cell, script, disrupted):
    """Return whether the attempts and verdict match the script. Only a disruption may lose an attempt."""
    for number, attempt in enumerate(cell["attempts"], 1):
        step, found = script[min(number, len(script)) - 1], attempt["cause"] and attempt["cause"]["type"]
        last = number == len(cell["attempts"])
        is_lost = found and (found == "SupervisorLost" or attempt["cause"]["kind"] == "network")
        if is_lost and not last and disruptions.may_have_ended(disrupted, attempt):
            continue
        if found != (TRANSIENT_STEPS.get(step) or FINAL_STEPS[step])[-1] or last == (step in TRANSIENT_STEPS):
            return False
        # When all parts are silent, none is more to blame than the others.
        if len(attempt["parts"]) > 1 and found not in (None, "Timeout"):
            victim = attempt["parts"][cell["axes"]["vars.victim"]]
            if attempt["cause"]["part"] != f"{victim['role']} on {victim['node']}":
                return False
        if step == "escapes" and len(attempt["leaks"]) != 4:
            return False
    verdict = FINAL_STEPS[script[-1]][1]
    return cell["verdict"] == ("flaky" if verdict == "passed" and len(cell["attempts"]) > 1 else verdict)


def survivors(cluster, project):
    """Return the leftover processes: the runner's, and the cluster's other than Ray's own."""
    ray_markers = ("ray::IDLE", "ray::DashboardAgent", "ray::RuntimeEnvAgent", "/ray/", "ray_cluster.py")
    # The second of these holds a node's network namespace open.
    ray_markers += ("ray.util.client.server", "sleep infinity")
    leftovers = [line for line in cluster.commands() if not any(marker in line for marker in ray_markers)]
    return leftovers + project.processes()


def run_chaos(folder, cells, kills, seed, parts=False, cuts=0):
    """Run the cells. Return counts of attempts and causes, and the faults by kind."""
    rng, project, attempt_log = random.Random(seed), Project(folder / "project"), folder / "attempt_log"
    attempt_log.touch()
    scripts = make_scripts(cells, rng)
    write_suite(project, scripts, attempt_log, rng, parts)
    kinds = ["kill"] * kills + list(itertools.islice(itertools.cycle(disruptions.CUTS), cuts))
    planned = sorted((rng.randint(cells // 5, cells * 4 // 5), kind) for kind in kinds)
    finished = threading.Event()

    def count_attempts():
        return len({line[:2] for line in read_attempt_log(attempt_log)})

    with NetworkedCluster() if parts else RayCluster() as cluster:
        disruptor = disruptions.Disruptor(cluster, 3 if parts else 2, rng)
        killer = threading.Thread(target=disruptor.run, args=(planned, count_attempts, finished))
        killer.start()
        try:
            arguments = ("suite=chaos", f"cluster.address={cluster.address}")
            runner = project.start(*arguments, env=cluster.env, prefix=cluster.prefix if parts else ())
            run, hung = finish_or_stop(project, runner, attempt_log)
        finally:
            finished.set()
            killer.join()
        try:
            eventually(lambda: not survivors(cluster, project) and not cluster.work_folders(), 120)
        except AssertionError:
            print("Processes or work folders are left on the cluster.", file=sys.stderr)
        faults = {"surviving processes": survivors(cluster, project), "work folders": cluster.work_folders()}

    results = run.results["cells"]
    reported = Counter(cell["axes"]["vars.n"] for cell in results)
    in_junit = Counter(
        case.name
        for file in run.folder.glob("junit*.xml")
        for suite in JUnitXml.fromfile(str(file))
        for case in suite
    )
    recorded = read_attempt_log(attempt_log)
    started = {line[:2] for line in recorded}
    known = {(cell["axes"]["vars.n"], k + 1) for cell in results for k in range(len(cell["attempts"]))}
    faults |= {
        "hangs": [f"no attempt started for {_HANG_SECONDS} s"] * hung,
        "leaked secrets": leaked_secrets(run),
        "shared memory": list(Path("/dev/shm").glob(f"*matrixrun-chaos-{os.getpid()}-*")),
        "lost cells": [n for n in range(cells) if not reported[n]]
        + [cell["id"] for cell in results if not in_junit[cell["id"]]],
        "doubled cells": [key for tally in (reported, in_junit, recorded) for key in tally if tally[key] > 1]
        + sorted(started - known),
        "wrong verdicts": [
            c for c in results if not is_correct(c, scripts[c["axes"]["vars.n"]], disruptor.done)
        ],
    }
    causes = Counter(a["cause"]["type"] if a["cause"] else "passed" for c in results for a in c["attempts"])
    steps = Counter(scripts[n][min(number, len(scripts[n])) - 1] for n, number in started)
    attempts = [attempt for cell in results for attempt in cell["attempts"]]
    counts = {
        "attempts": len(attempts),
        "of several parts": sum(len(attempt["parts"]) > 1 for attempt in attempts),
        "disruptions": dict(Counter(one.kind for one in disruptor.done)),
    }
    return {**counts, **causes, "steps": dict(steps)}, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cells", type=int, default=700)
    parser.add_argument("--kills", type=int, default=6)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--parts", action="store_true")
    parser.add_argument("--cuts", type=int, default=8)
    arguments, start = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        options = {"parts": True, "cuts": arguments.cuts} if arguments.parts else {}
        counts, faults = run_chaos(Path(folder), arguments.cells, arguments.kills, arguments.seed, **options)
    print(f"{arguments.cells} cells in {time.monotonic() - start:.0f} s:", json.dumps(counts))
    for kind, found in faults.items():
        print(f"{kind}: {len(found)}", *found[:5], sep="\n  ")
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
