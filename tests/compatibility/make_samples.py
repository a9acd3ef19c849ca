"""Writes `samples/`. Run it only with the interpreter of an installed matrixrun 0.1.0 (commit 3741c09).

The samples record what that release did. If a test fails against them, fix the code and keep the samples.
"""

import dataclasses
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import typing
from pathlib import Path

from matrixrun.cause.cause import Cause
from matrixrun.history.encoding import encode
from matrixrun.history.fingerprints import Fingerprints
from matrixrun.history.records import CellHistory, History, Outcome, RuleOutcome
from matrixrun.report.journal import Journal

import matrixrun
from matrixrun.cell import outputs
from matrixrun.core import events
from matrixrun.core.attempt import Attempt, Leak
from matrixrun.core.cell import Cell, Suite
from matrixrun.core.machine import Facts, Gpu, Node
from matrixrun.core.rule import Rule
from matrixrun.core.settings import ClusterSettings, ReportSettings, Settings

HERE = Path(__file__).parent.resolve()
SAMPLES = HERE / "samples"
INSTALLED = Path(matrixrun.__file__).parents[1]
MACHINES = {"cpu": ("device=cpu",), "cuda": ("device=cuda", "cluster=h100_x8")}
TIME = 1_700_000_000.0
CAUSE = Cause(type="ValueError", message="too large", code="raise error", line=3, kind="config")


def every_event(project):
    """Every event, with a value other than the default in every field of every type."""
    gpu = Gpu(id="0", memory=2**34, name="Card", capability="9.0")
    nodes = (Node(name="host", cpus=4.0, memory=2**36, gpus=(gpu,)),)
    rule = Rule(
        name="known", issue="o/r#1", link="https://github.com/o/r/issues/1", reason="Known.",
        origin="suites/s.yaml:4", when=({"vars.n": 1},), versions={"vllm": "<9"}, error="too", kind="config",
        action="workaround", strict=False, expires="2099-01-01", enabled=False, set={"env.FIXED": "1"},
    )  # fmt: skip
    cluster = ClusterSettings(
        address="auto", nodes=2, gpus=1, gpu_memory=2**34, cpus=4.0, memory=2**36, headroom=0.2,
        max_per_gpu=3, lease_timeout=5.0,
    )  # fmt: skip
    settings = Settings(
        device="cuda", cluster=cluster, reports=ReportSettings(dir="out", log_cap=4096), unfit="fail",
        leaks="fail", compile_cache="shared", max_failures=3, budget=60.0, repeat=2, history=None, coverage=2,
        shard="1/2",
    )  # fmt: skip
    attempt = Attempt(
        number=1, start=TIME + 1, end=TIME + 3, ending="failed", node="host", gpus=("0",), round=2,
        cause=CAUSE, log="cells/a.log", out="cells/a", stacks="cells/a.txt", notes=("a note",), phase="run",
        leaks=(Leak(kind="shm", detail="psm_1"),), warm=True, shared_gpu=True, workarounds=("known",),
        facts=Facts(versions={"vllm": "0.1"}, placed=True, gpu=gpu), metrics={"x": 1.5, "y": float("inf")},
    )  # fmt: skip
    config = (
        matrixrun.load("model=distilgpt2", "workload=generate", "device=cpu", cwd=project).cells[0].config
    )
    cells = [
        Cell(
            suite="s", id=f"vars.n={n}", axes={"vars.n": n}, config={**config, "vars": {"n": n, "$key": 1}},
            groups={"model": "distilgpt2"}, rules=(rule,), patches={"known": {"env.FIXED": "1"}},
            adjusted={"engine.dtype": "float32"}, included=True, baseline="s:vars.n=2",
        )
        for n in (1, 2, 3)
    ]  # fmt: skip
    key, slot = cells[0].key, events.Slot(start=1.0, end=2.0, node="host", gpus=("0",))
    suite = Suite(name="s", file="suites/s.yaml", description="A suite.", rules=(rule,))
    return [
        events.RunStarted(
            time=TIME, version="0.1.0", arguments=("suite=s", "-m"), folder="/missing/project", cells=3,
            settings=settings, suites=(suite,), nodes=nodes, left_out=4, makespan=9.0, secrets=("env.TOKEN",),
        ),
        *(events.CellPlanned(cell=cell, slot=slot) for cell in cells),
        events.CellSkipped(cell=cells[1].key, reason="Known.", rule="known"),
        events.RunResumed(time=TIME + 1, nodes=nodes),
        events.AttemptStarted(time=TIME + 1, cell=key, number=1, node="host", gpus=("0",)),
        events.PhaseReached(time=TIME + 2, cell=key, phase="run"),
        events.AttemptEnded(cell=key, attempt=attempt),
        events.RetryDecided(cell=key, again=True, reason="a reason", delay=2.0),
        events.CellCompared(cell=key, baseline=cells[1].key, cause=CAUSE, judged=False),
        events.CellFinished(cell=key),
        events.TrendFound(cell=key, text="a trend"),
        events.Noticed(time=TIME + 4, text="a notice", warning=False),
        events.RunEnded(time=TIME + 5, stop="budget", detail="a detail"),
    ]  # fmt: skip


def require_no_defaults(value):
    for item in value if isinstance(value, list | tuple) else ():
        require_no_defaults(item)
    for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
        default = field.default_factory() if callable(field.default_factory) else field.default
        assert getattr(value, field.name) != default, field
        require_no_defaults(getattr(value, field.name))


def write_journal(project):
    folder, stored = project / "every_field", every_event(project)
    assert set(map(type, stored)) == set(typing.get_args(events.Event))
    require_no_defaults(stored)
    folder.mkdir()
    with Journal(folder) as journal:
        for event in stored:
            journal(event)
    run(project, "report", folder)
    for name in ("events.jsonl", "results.json"):
        keep(project, folder / name, f"every_field/{name}")
    lines = [json.dumps([type(event).__name__, dataclasses.asdict(event)]) + "\n" for event in stored]
    (SAMPLES / "every_field/expected.jsonl").write_text("".join(lines))


def write_history(project):
    """Each cell gets its own duration, under the key that the release computes for it."""
    cells, seconds = {}, {}
    for number, cell in enumerate(matrixrun.load("suite=estimates", *MACHINES["cuda"], cwd=project).cells):
        seconds[cell.id] = 101.0 + number
        outcome = Outcome(
            time=TIME - 60, run="earlier", verdict="flaky", red=True, unsteady=True, seconds=seconds[cell.id],
            peak_memory=2**29, peak_gpu_memory=2**30, cause=CAUSE, versions={"vllm": "0.1"},
        )  # fmt: skip
        cells[Fingerprints().of(cell.config)] = CellHistory(
            suite=cell.suite, id=cell.id, axes=cell.axes, outcomes=(outcome,), gpu_budget=2**31
        )
    rules = {"estimates:known": RuleOutcome(time=TIME - 60, run="earlier", verdicts={"xfailed": 2})}
    (SAMPLES / "history.json").write_bytes(encode(History(cells=cells, rules=rules)))
    write_json("estimates.json", seconds)


def write_outputs():
    answer = outputs.Answer(
        row=2, text="Paris", finish_reason="stop", prompt_tokens=5, token_ids=[7], top_logprobs=[[[7, -0.5]]],
        embedding=[0.25], probabilities=[0.75],
    )  # fmt: skip
    require_no_defaults(answer)
    outputs.append(SAMPLES, [answer], phase=3, replica=1)


def write_cell_ids(project):
    names = sorted(path.stem for path in (INSTALLED / "suites").glob("[!_]*.yaml"))
    ids = {
        f"{name} {device}": [cell.id for cell in matrixrun.load(f"suite={name}", *machine, cwd=project).cells]
        for name in names
        for device, machine in MACHINES.items()
    }
    write_json("cell_ids.json", ids)


def write_runs(project):
    for suite in ("cut_short", "cut_short_vllm"):
        run(project, f"suite={suite}", "device=cpu", "cluster.cpus=1", "max_failures=1")
        keep(project, project / "reports/latest/events.jsonl", f"{suite}/events.jsonl")
    run(project, "audit", "suite=audited", "device=cpu")
    keep(project, project / "reports/latest/audit.json", "audit.json")
    results = json.loads((project / "reports/latest/trials/results.json").read_text())
    write_json("audit_cell_ids.json", sorted(cell["id"] for cell in results["cells"]))


def run(project, *arguments):
    env = {**os.environ, "PYTHONPATH": str(project / "site"), "MATRIXRUN_CACHE": str(project / ".cache")}
    subprocess.run([sys.executable, "-m", "matrixrun", *arguments], cwd=project, env=env, check=False)


def keep(project, file, name):
    """Copy a file into the samples, without this machine's paths and host name."""
    text = file.read_text().replace(str(project), "/missing/project")
    text = text.replace(str(INSTALLED), "/missing/matrixrun")
    text = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "host", text)
    (SAMPLES / name).parent.mkdir(exist_ok=True)
    (SAMPLES / name).write_text(text)


def write_json(name, value):
    (SAMPLES / name).write_text(json.dumps(value, indent=1) + "\n")


if __name__ == "__main__":
    SAMPLES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(shutil.copytree(HERE / "user_project", Path(temporary, "project")))
        write_journal(copy)
        write_history(copy)
        write_outputs()
        write_cell_ids(copy)
        write_runs(copy)
