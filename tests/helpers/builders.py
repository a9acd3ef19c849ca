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
    """`axes` and `set` are dotted keys that go into a whole config. Only `axes` make the id."""
    axes = {"vars.n": 1} if axes is None else axes
    config = CONFIG
    for key, value in {**(set or {}), **axes}.items():
        config = assign(config, key, value)
    id = ",".join(f"{key}={value}" for key, value in sorted(axes.items()))
    return Cell(**{"suite": "demo", "id": id, "axes": axes, "config": config, **fields})


def rule(name="known_bug", **fields):
    known = {
        "issue": "owner/repo#1",
        "link": "https://github.com/owner/repo/issues/1",
        "reason": "It is known.",
        "origin": "suites/demo.yaml:7",
    }
    return Rule(name=name, **{**known, **fields})


def cause(message="list index out of range", **fields):
    return Cause(message=message, **{"type": "IndexError", "kind": "bug", **fields})


def attempt(ending="passed", number=1, *, seconds=2.0, **fields):
    """An ending that needs a cause gets one."""
    causes = {
        "failed": cause(),
        "timeout": cause("no output for 600s", type="Timeout", kind="hang"),
        "error": cause("lost contact with node-1", type="NodeLost", kind="distributed"),
    }
    start = START + 10 * number
    usual = {"start": start, "end": start + seconds, "node": "node-1", "cause": causes.get(ending)}
    return Attempt(number=number, ending=ending, **{**usual, **fields})


def node(name="node-1", gpus=0, **fields):
    cards = tuple(Gpu(id=str(index), memory=80 * GIB, name="NVIDIA H100") for index in range(gpus))
    return Node(name=name, gpus=cards, **{"cpus": 8, "memory": 64 * GIB, **fields})


def started(planned, /, **fields):
    """The RunStarted of these cells, with a suite for each that they name, holding their rules."""
    rules = {}
    for each in planned:
        rules.setdefault(each.suite, {}).update({r.name: r for r in each.rules})
    usual = {
        "time": START,
        "version": "0.1.0",
        "arguments": (f"suite={','.join(rules)}", "-m"),
        "folder": "/project",
        "settings": Settings(device="cpu"),
        "suites": tuple(
            Suite(name=name, file=f"/project/suites/{name}.yaml", rules=tuple(found.values()))
            for name, found in rules.items()
        ),
        "nodes": (node(),),
        "cells": len(planned),
    }
    return events.RunStarted(**{**usual, **fields})


def tried(cell, *attempts, finished=True):
    """The events of these attempts at a cell, each an Attempt or just its ending. They are numbered here."""
    found = []
    for number, each in enumerate(attempts, 1):
        each = attempt(each, number) if isinstance(each, str) else dataclasses.replace(each, number=number)
        found += [
            events.AttemptStarted(
                time=each.start, cell=cell.key, number=number, node=each.node, gpus=each.gpus
            ),
            events.AttemptEnded(cell=cell.key, attempt=each),
        ]
        if each.cause and number < len(attempts):
            found.append(events.RetryDecided(cell=cell.key, again=True, reason="a second try may mend it"))
    return [*found, events.CellFinished(cell=cell.key)] if finished else found


def story(planned, /, *happened, ended=True, stop=None, **fields):
    """All events of a run. `happened` are events or lists of them, and `fields` are RunStarted's."""
    found = [started(planned, **fields), *(events.CellPlanned(cell=each) for each in planned)]
    for each in happened:
        found += each if isinstance(each, list) else [each]
    return [*found, events.RunEnded(time=START + 60, stop=stop)] if ended else found


def replay(story, *listeners):
    """The run of these events. As in the dispatcher, it hears each before the listeners do."""
    run = Run(story[0])
    for event in story:
        run.on_event(event)
        for listener in listeners:
            listener(event)
    return run


def run(planned, /, *happened, **options):
    return replay(story(planned, *happened, **options))
