"""Small builders of cells, attempts and runs. Each takes any field of what it builds as a keyword."""

import dataclasses

from matrixrun.core import events
from matrixrun.core.attempt import Attempt
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell, Suite, assign
from matrixrun.core.machine import Gpu, Node
from matrixrun.core.rule import Rule
from matrixrun.core.settings import Settings
from matrixrun.results.run import Run

START = 1_798_171_200.0  # 2026-12-25 04:00 UTC
GIB = 2**30
CONFIG = {
    "device": "cpu",
    "driver": "command",
    "model": {
        "id": None,
        "revision": None,
        "heads": None,
        "kv_heads": None,
        "layers": None,
        "head_dim": None,
        "weights": None,
        "dtype": None,
        "needs_gpu": False,
    },
    "parallel": {"tp": 1, "pp": 1, "replicas": 1},
    "engine": {},
    "ray_data": {},
    "vars": {},
    "env": {},
    "workload": {"task": "generate", "rows": None, "data": None, "sampling": {}, "phases": [], "checks": {}},
    "compare": {},
    "command": ["true"],
    "function": None,
    "pytest": {"tests": [], "args": [], "per": "test", "test": None},
    "environment": {"python": None, "packages": {}, "paths": None, "preload": []},
    "start": "warm",
    "resources": {"gpus": None, "gpu_memory": None, "cpus": None, "memory": None},
    "estimate": None,
    "timeout": {"total": 1800, "silence": 600, "grace": 15},
    "retry": {"attempts": 3, "kinds": None, "backoff": 1.0},
}


def cell(axes=None, *, set=None, **fields):
    """Build a cell. `axes` and `set` map dotted keys to values in its config. Only `axes` form the id."""
    axes = {"vars.n": 1} if axes is None else axes
    config = CONFIG
    for key, value in {**(set or {}), **axes}.items():
        config = assign(config, key, value)
    id = ",".join(f"{key}={value}" for key, value in sorted(axes.items()))
    return Cell(**{"suite": "demo", "id": id, "axes": axes, "config": config, **fields})


def rule(name="known_bug", **fields):
    defaults = {
        "issue": "owner/repo#1",
        "link": "https://github.com/owner/repo/issues/1",
        "reason": "It is known.",
        "origin": "suites/demo.yaml:7",
    }
    return Rule(name=name, **{**defaults, **fields})


def cause(message="list index out of range", **fields):
    return Cause(message=message, **{"type": "IndexError", "kind": "bug", **fields})


def attempt(ending="passed", number=1, *, seconds=2.0, **fields):
    """Build an attempt, with a default cause if its ending needs one."""
    causes = {
        "failed": cause(),
        "timeout": cause("no output for 600s", type="Timeout", kind="hang"),
        "error": cause("lost contact with node-1", type="NodeLost", kind="distributed"),
    }
    start = START + 10 * number
    defaults = {"start": start, "end": start + seconds, "node": "node-1", "cause": causes.get(ending)}
    return Attempt(number=number, ending=ending, **{**defaults, **fields})


def node(name="node-1", gpus=0, **fields):
    cards = tuple(Gpu(id=str(index), memory=80 * GIB, name="NVIDIA H100") for index in range(gpus))
    return Node(name=name, gpus=cards, **{"cpus": 8, "memory": 64 * GIB, **fields})


def started(planned, /, **fields):
    """Build the RunStarted event for these cells, with their suites and rules."""
    rules = {}
    for cell in planned:
        rules.setdefault(cell.suite, {}).update({r.name: r for r in cell.rules})
    defaults = {
        "time": START,
        "version": "0.1.0",
        "arguments": (f"suite={','.join(rules)}", "-m"),
        "folder": "/project",
        "settings": Settings(device="cpu"),
        "suites": tuple(
            Suite(name=name, file=f"/project/suites/{name}.yaml", rules=tuple(result.values()))
            for name, result in rules.items()
        ),
        "nodes": (node(),),
        "cells": len(planned),
    }
    return events.RunStarted(**{**defaults, **fields})


def attempt_events(cell, *attempts, finished=True):
    """Build the events of a cell's attempts, and number them. Give each as an Attempt or as its ending."""
    result = []
    for number, item in enumerate(attempts, 1):
        item = attempt(item, number) if isinstance(item, str) else dataclasses.replace(item, number=number)
        result += [
            events.AttemptStarted(
                time=item.start, cell=cell.key, number=number, node=item.node, gpus=item.gpus
            ),
            events.AttemptEnded(cell=cell.key, attempt=item),
        ]
        if item.cause and number < len(attempts):
            result.append(events.RetryDecided(cell=cell.key, again=True, reason="a retry may pass"))
    return [*result, events.CellFinished(cell=cell.key)] if finished else result


def make_events(planned, /, *happened, ended=True, stop=None, **fields):
    """Build all events of a run. `happened` are events or lists of them, and `fields` go to RunStarted."""
    result = [started(planned, **fields), *(events.CellPlanned(cell=cell) for cell in planned)]
    for item in happened:
        result += item if isinstance(item, list) else [item]
    return [*result, events.RunEnded(time=START + 60, stop=stop)] if ended else result


def replay(all_events, *listeners):
    """Build a Run from these events. As in the dispatcher, it gets each event before the listeners do."""
    run = Run(all_events[0])
    for event in all_events:
        run.on_event(event)
        for listener in listeners:
            listener(event)
    return run


def run(planned, /, *happened, **options):
    return replay(make_events(planned, *happened, **options))
