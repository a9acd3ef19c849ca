"""Checks that take long run beside the dispatcher."""

import threading

import builders
import pytest
from simulated_cluster import SimulatedCluster, dispatch

from matrixrun.core import events
from matrixrun.runner import attempts


def simulate(listener=lambda event: None):
    model = {"driver": "vllm", "model.id": "org/model"}
    cells = [
        builders.cell({"vars.n": n}, set={"resources.gpus": 1, **({} if n else model)}) for n in range(3)
    ]
    nodes = [builders.node(gpus=1)]
    cluster = SimulatedCluster(nodes, lambda request, node: (1 if request.task == "attempt" else 0, {}))
    return dispatch(cells, nodes, cluster, listener=listener)


def test_other_cells_take_the_gpu_and_finish_while_a_cells_answers_are_checked(monkeypatch):
    finished, checking, released = [], threading.Event(), threading.Event()

    def slow_checks(*arguments):
        checking.set()
        assert released.wait(60), "no other cell finished meanwhile"

    def listener(event):
        if isinstance(event, events.CellFinished):
            finished.append(event.cell)
            if checking.is_set():
                released.set()

    monkeypatch.setattr(attempts, "run_checks", slow_checks)
    run = simulate(listener)
    assert [run.judgement(record).verdict for record in run.records.values()] == ["passed"] * 3


def test_an_error_in_the_checks_reaches_the_runner(monkeypatch):
    monkeypatch.setattr(attempts, "run_checks", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        simulate()
