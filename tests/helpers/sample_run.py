"""A run with every verdict and every kind of event.

`python tests/helpers/sample_run.py FOLDER` stores it. tests/storage/stored/ holds one such folder for
each released format: add one when the format changes, and never rewrite one.
"""

import sys
from pathlib import Path

import builders as b

from matrixrun.core import events
from matrixrun.core.attempt import Leak
from matrixrun.core.environment import Environment
from matrixrun.core.machine import Facts
from matrixrun.storage.journal import Journal

VERDICTS = {
    "vars.n=passes": "passed",
    "vars.n=leaks": "passed",
    "vars.n=patched": "passed",
    "vars.n=flakes": "flaky",
    "vars.n=fails": "failed",
    "vars.n=fails_too": "failed",
    "vars.n=differs": "failed",
    "vars.n=hangs": "timeout",
    "vars.n=lost": "error",
    "vars.n=known": "xfailed",
    "vars.n=fixed": "xpassed",
    "vars.n=barred": "skipped",
    "vars.n=unfit": "skipped",
    "vars.n=late": "not_run",
}
XFAIL = b.rule("overflow", error="IndexError", when=({"vars.n": ["known", "fixed"]},))
SKIP = b.rule("wedges", action="skip", issue="owner/repo#2", link="https://github.com/owner/repo/issues/2")
PATCH = b.rule(
    "eager",
    action="workaround",
    set={"engine.enforce_eager": True},
    issue="owner/repo#3",
    link="https://github.com/owner/repo/issues/3",
)
LOG = "loading\nTraceback (most recent call last):\n    return rows[3]\nIndexError: list index out of range\n"


def make_events(folder):
    """Return the run's events, and write the logs that they refer to into the folder."""
    rules = {"known": (XFAIL,), "fixed": (XFAIL,), "barred": (SKIP,), "patched": (PATCH,)}
    names = [id.removeprefix("vars.n=") for id in VERDICTS]
    patches = {"patched": {PATCH.name: PATCH.set}}
    c = {n: b.cell({"vars.n": n}, rules=rules.get(n, ()), patches=patches.get(n, {})) for n in names}

    def failure(name):
        log = f"{c[name].folder}/attempt-1.log"
        (folder / log).parent.mkdir(parents=True, exist_ok=True)
        (folder / log).write_text(LOG)
        return b.attempt("failed", cause=b.cause(code="return rows[3]", line=4), log=log, phase="run")

    stacks = f"{c['hangs'].folder}/attempt-1.stacks.txt"
    (folder / stacks).parent.mkdir(parents=True, exist_ok=True)
    (folder / stacks).write_text("Thread 4243 (idle)\n    wait (threading.py:327)\n")
    port = b.cause("[Errno 98] Address already in use", type="OSError", kind="port")
    mismatch = b.cause("row 2 differs from the baseline", type="Mismatch", kind="mismatch")
    facts = Facts(versions={"vllm": "0.32.0"}, placed=True, gpu=b.node(gpus=1).gpus[0])
    nodes = (b.node(gpus=2),)
    start, *rest = b.make_events(
        list(c.values()),
        events.CellSkipped(cell=c["barred"].key, reason=str(SKIP), rule=SKIP.name),
        events.CellSkipped(cell=c["unfit"].key, reason="needs 4 GPUs, and a node has 2"),
        b.attempt_events(
            c["passes"], b.attempt(gpus=("0", "1"), facts=facts, metrics={"tokens_per_second": 41.5})
        ),
        b.attempt_events(c["leaks"], b.attempt(leaks=(Leak(kind="process", detail="pid 4242: sleep 1000"),))),
        b.attempt_events(c["patched"], b.attempt(workarounds=(PATCH.name,))),
        b.attempt_events(c["flakes"], b.attempt("failed", cause=port), "passed"),
        b.attempt_events(c["fails"], failure("fails")),
        events.RunEnded(time=b.START + 20, stop="terminated"),
        events.RunResumed(time=b.START + 30, nodes=nodes),
        b.attempt_events(c["fails_too"], failure("fails_too")),
        b.attempt_events(c["differs"], "passed", finished=False),
        events.CellCompared(cell=c["differs"].key, baseline=c["passes"].key, cause=mismatch),
        events.CellFinished(cell=c["differs"].key),
        b.attempt_events(c["hangs"], b.attempt("timeout", seconds=600, stacks=stacks)),
        events.Noticed(time=b.START + 40, text="GPU 1 of node-1 is set aside: 20 GiB stay in use"),
        b.attempt_events(c["lost"], "error", "error"),
        b.attempt_events(c["known"], failure("known")),
        b.attempt_events(c["fixed"], "passed"),
        events.TrendFound(cell=c["flakes"].key, text="flaky in 3 of 20 runs (15%)"),
        events.EnvironmentListed(id="e1", environment=Environment(packages={"vllm": "0.32.0"})),
        events.ChangesFound(
            cells=(c["hangs"].key,),
            text="since it passed in run run-1 (2026-01-01): vllm 0.31.0 -> 0.32.0",
            searches=(("--package", "vllm", "--good", "0.31.0", "--bad", "0.32.0"),),
        ),
        events.MetricHistoryFound(
            cell=c["flakes"].key,
            runs=tuple(
                events.PastMetrics(
                    time=b.START - 86400 * days, run=f"run-{days}", red=False, metrics={"n": days / 2}
                )
                for days in (1, 0)
            ),
        ),
        events.AttemptStarted(time=b.START + 50, cell=c["late"].key, number=1, node="node-1", gpus=("0",)),
        events.PhaseReached(time=b.START + 51, cell=c["late"].key, phase="load"),
        events.AttemptEnded(cell=c["late"].key, attempt=b.attempt("interrupted", phase="load")),
        stop="interrupted",
        nodes=nodes,
        makespan=70.0,
    )
    planned = [
        events.CellPlanned(cell=cell, slot=events.Slot(start=5.0 * n, end=5.0 * n + 5, node="node-1"))
        for n, cell in enumerate(c.values())
    ]
    return [start, *planned, *rest[len(planned) :]]


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir(parents=True)
    with Journal(target) as journal:
        b.replay(make_events(target), journal)
