"""Runs suites with gates through the real planner, dispatcher and journal, on a simulated cluster."""

import json
import textwrap

import builders
from simulated_cluster import SimulatedCluster

from matrixrun.cell import outputs, score_file
from matrixrun.core import events
from matrixrun.matrix.expand import Matrix
from matrixrun.results.run import Run
from matrixrun.runner.dispatcher import Dispatcher
from matrixrun.runner.planning import expand_for, make_plan
from matrixrun.runner.request import RunRequest
from matrixrun.storage.journal import JOURNAL, Journal, read_run

NODES = (builders.node(gpus=4),)


class GatedProject:
    """A folder with the suite `demo`.

    `measure(vars, round)` returns what an attempt measures: its metrics, with its rows' results under `rows`
    and further fields of its `TaskResult` under `result`.
    """

    def __init__(self, path, suite):
        self.path = path
        self.write(suite)

    def write(self, suite):
        (self.path / "suites").mkdir(exist_ok=True)
        (self.path / "suites/demo.yaml").write_text(textwrap.dedent(suite))

    def plan(self, *overrides, nodes=NODES, **request):
        return make_plan(
            *expand_for(RunRequest(overrides=["suite=demo", *overrides], cwd=self.path, **request), nodes)
        )

    def run(self, measure, *overrides, name="run", steps=None, nodes=NODES, day=0, **request):
        """Start a run in the folder `name`, or resume the one there. With `steps`, stop after that many."""
        folder = self.path / name
        if (folder / JOURNAL).exists():
            run = read_run(folder)
            todo = tuple(record.cell for record in run.records.values() if not record.finished)
            plan = make_plan(Matrix(run.started.suites, todo), run.started.settings, nodes)
            opening = [events.RunResumed(time=builders.START, nodes=nodes)]
        else:
            folder.mkdir()
            plan = self.plan(*overrides, nodes=nodes, **request)
            fields = {
                "nodes": nodes,
                "settings": plan.settings,
                "suites": plan.suites,
                "folder": str(self.path),
            }
            opening = builders.make_events(
                plan.cells, ended=False, time=builders.START - 86400 * (30 - day), **fields
            )
            run = Run(opening[0])

        def outcome(request, node):
            if request.task != "attempt":
                return 0.1, {}
            round = 1 + sum(attempt.counts for attempt in run.records[request.cell].attempts)
            return 0.1, _store(folder / request.path_prefix, dict(measure(request.config["vars"], round)))

        cluster = SimulatedCluster(nodes, outcome)
        cluster.now += 1000 * sum(len(record.attempts) for record in run.records.values())
        with Journal(folder) as journal:

            def emit(event):
                run.on_event(event)
                journal(event)

            for event in (*opening, *plan.skips.values()):
                emit(event)
            cells = {cell.key: cell for cell in plan.cells}
            dispatcher = Dispatcher(
                run, cells, plan.settings, plan.schedule.jobs, cluster, folder, emit, lambda: cluster.now, {}
            )
            for _ in range(steps or 5000):
                if not dispatcher.done:
                    dispatcher.step()
            assert steps or dispatcher.done
            dispatcher.abandon()
            emit(events.RunEnded(time=cluster.now, stop=None if dispatcher.done else "interrupted"))
        return read_run(folder)


def judgements(run):
    return {record.cell.id: run.judgement(record) for record in run.records.values()}


def _store(out, metrics):
    out.mkdir(parents=True, exist_ok=True)
    result = metrics.pop("result", {})
    if (rows := metrics.pop("rows", None)) is not None:
        scored = [
            score_file.ScoredRow(
                row=n, prompt=f"q{n}", expected="4", answer="4" if ok else "5", share=float(ok)
            )
            for n, ok in enumerate(rows, 1)
        ]
        result = {
            "metrics": {"accuracy": score_file.write(out, scored, rows="r", scorer="exact", sampling="s")}
        }
        (out / outputs.FILE).unlink(missing_ok=True)
        outputs.append(out, [outputs.Answer(row=1, text="4", finish_reason="stop")], phase=1, replica=0)
    (out / "metrics.json").write_text(metrics.pop("text", None) or json.dumps(metrics))
    return {"phase": "run", "has_out": True, "processor": "2 cores of a CPU", **result}
