"""Tests of the history file: concurrent writers, damage, and stored formats."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from builders import START, attempt, attempt_events, cell, rule, run
from hypothesis import given, settings
from hypothesis import strategies as st
from project import Project

from matrixrun.storage.history.encoding import decode, encode
from matrixrun.storage.history.records import History
from matrixrun.storage.history.store import load_history, record_run
from matrixrun.storage.history.trends import flaky_cells, persistent_failures
from matrixrun.storage.history.update import with_run


def flaky_run(n):
    target = cell({"vars.n": n}, rules=(rule(),))
    return run(
        [target], attempt_events(target, "failed", attempt(metrics={"peak_memory": 2**30})), time=START + n
    )


VALID_HISTORY = encode(with_run(History(), flaky_run(1), "run"))


def test_concurrent_writers_lose_no_run(tmp_path):
    path = tmp_path / "new" / "history.json"
    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(lambda n: record_run(path, flaky_run(n), "run"), range(16)))

    assert len(load_history(path).cells) == 16
    assert list(path.parent.iterdir()) == [path]


def test_a_damaged_history_is_reset(tmp_path):
    (path := tmp_path / "history.json").write_bytes(VALID_HISTORY[:-40])

    assert "is damaged" in load_history(path).problem
    assert "starts anew" in record_run(path, flaky_run(2), "run")
    assert [recorded.id for recorded in load_history(path).cells.values()] == ["vars.n=2"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_HISTORY.replace(b'"format":1', b'"format":2'), "has format 2"),
        (b'{"format": 1, "cells": []}', "is no history"),
        (b"set: {command: [echo]}", "is no history"),
        (b"\xff\0" * 9, "is no history"),
        (b"[" * 100_000, "is no history"),
    ],
    ids=["newer", "results", "suite", "binary", "deep"],
)
def test_a_newer_or_unrelated_file_is_never_replaced(tmp_path, content, message):
    (path := tmp_path / "history.json").write_bytes(content)

    assert message in load_history(path).problem
    assert message in record_run(path, flaky_run(2), "run")
    assert path.read_bytes() == content


def test_an_unusable_path_is_a_warning(tmp_path):
    (tmp_path / "file").touch()

    assert "cannot be read" in load_history(tmp_path).problem
    assert "cannot write" in record_run(tmp_path / "file" / "history.json", flaky_run(1), "run")


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.data(), st.sampled_from([None, -1, 9, 1e400, float("nan"), "x", [], {}, True]))
def test_any_wrong_value_is_rejected_or_harmless(data, wrong):
    inner = document = json.loads(VALID_HISTORY)
    while True:
        key = data.draw(st.sampled_from(list(inner) if isinstance(inner, dict) else range(len(inner))))
        if not (isinstance(inner[key], dict | list) and inner[key] and data.draw(st.integers(0, 4))):
            break
        inner = inner[key]
    inner[key] = wrong
    try:
        history = decode(json.dumps({**document, "format": 1}).encode())
    except ValueError:
        return
    history = decode(encode(with_run(history, flaky_run(1), "run")))
    assert [flaky.cell.id for flaky in flaky_cells(history)] == ["vars.n=1"]
    assert persistent_failures(history) == []


@pytest.mark.ray
def test_history_changes_the_next_plan_but_not_the_shards(tmp_path):
    project = Project(tmp_path)
    project.write(
        "suites/s.yaml",
        """
        set: {command: [test, "${vars.n}", "!=", "3"], estimate: 1000, cluster.cpus: 1}
        matrix: {vars.n: [0, 1, 2, 3]}
        """,
    )

    def planned(*more):
        cells = json.loads(project.run("plan", "suite=s", "--json", *more).output)["cells"]
        return {cell["axes"]["vars.n"]: (cell["start"], cell["end"] - cell["start"]) for cell in cells}

    half = planned("shard=1/2")
    outcome = project.run("suite=s", "shard=1/2")
    learned = planned()

    assert list(outcome.cells) == [f"vars.n={n}" for n in half] == ["vars.n=1", "vars.n=3"]
    assert "Shard 1/2 has 2 of 4 cells." in outcome.output
    assert [n for n, (_, seconds) in learned.items() if seconds < 999] == [1, 3]
    assert learned[3][0] == 0
    assert planned("shard=1/2").keys() == half.keys()
    assert planned("history=null")[3][1] == 1000


def test_a_stored_format_1_history_can_be_read():
    history = load_history(Path(__file__).parent / "stored/format-1.json")
    last = {recorded.key: recorded.outcomes[-1] for recorded in history.cells.values()}
    chat, lora = (
        last["text:case=chat,model=smollm"],
        last["lora:engine.max_loras=1,model=smollm,parallel.tp=1"],
    )

    assert (history.problem, len(last)) == (None, 7)
    assert (chat.verdict, chat.run, chat.versions["torch"]) == ("passed", "text-0755", "2.13.0+cpu")
    assert (lora.red, lora.seconds, lora.cause.type) == (True, 12.455, "CheckFailed")
    assert history.rule_outcome("text", "cpu_pipeline_parallel").verdicts == {"xfailed": 1}
