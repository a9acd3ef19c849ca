"""Files that the release wrote are read whole, and the same names are written today."""

import dataclasses
import json
import typing

import pytest

import matrixrun
from matrixrun.cell import outputs, score_file
from matrixrun.core import events
from matrixrun.results.checks import prompts
from matrixrun.storage.history.store import record_run
from matrixrun.storage.journal import Journal, read_run


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def stored_events(folder):
    found = []
    read_run(folder, found.append)
    return found


def field_names(hint, found):
    """Collect the fields of each dataclass that a value of this type can hold."""
    if dataclasses.is_dataclass(hint) and hint.__name__ not in found:
        found[hint.__name__] = " ".join(sorted(field.name for field in dataclasses.fields(hint)))
        for inner in typing.get_type_hints(hint).values():
            field_names(inner, found)
    for inner in typing.get_args(hint):
        field_names(inner, found)
    return found


def test_the_journal_keeps_the_names_of_its_fields(samples):
    """The journal drops a renamed field in silence. Add a new name to the sample, and remove none."""
    assert field_names(events.Event, {}) == json.loads((samples / "field_names.json").read_text())


def test_every_field_of_every_event_is_read(samples, assert_contains):
    found = [[type(e).__name__, dataclasses.asdict(e)] for e in stored_events(samples / "every_field")]
    assert_contains(found, json_lines(samples / "every_field/expected.jsonl"))


def test_every_field_of_every_event_is_written_under_the_same_name(samples, tmp_path, assert_contains):
    with Journal(tmp_path) as journal:
        for event in stored_events(samples / "every_field"):
            journal(event)
    assert_contains(json_lines(tmp_path / "events.jsonl"), json_lines(samples / "every_field/events.jsonl"))


def test_results_json_is_rebuilt_with_every_field(project, samples, assert_contains):
    results = samples / "every_field/results.json"
    expected = json.loads(results.read_text())
    results.unlink()
    outcome = project.run("report", results.parent)
    assert results.exists(), outcome.output
    assert_contains(json.loads(results.read_text()), expected, ignored=("reason", "notes", "cut_short"))


def test_history_keeps_every_field_when_a_run_is_added(samples, assert_contains):
    path = samples / "history.json"
    before = json.loads(path.read_text())
    assert record_run(path, read_run(samples / "every_field"), "later") is None
    after = json.loads(path.read_text())
    assert len(after["cells"]) > len(before["cells"])
    for history in (before, after):
        tables = {
            "run": history.pop("runs"),
            "cause": history.pop("causes"),
            "versions": history.pop("versions"),
        }
        for outcome in (outcome for cell in history["cells"].values() for outcome in cell["outcomes"]):
            outcome.update({name: table[outcome[name]] for name, table in tables.items() if name in outcome})
    assert_contains(after, before)


@pytest.mark.parametrize("override", ["timeout.total=2h", "retry.backoff=9"])
def test_history_keeps_its_estimates(project, samples, override):
    overrides = ("suite=estimates", "device=cuda", "cluster=h100_x8", f"history={samples / 'history.json'}")
    plan = matrixrun.load(*overrides, override, cwd=project.path).plan()
    seconds = {cell.id: cell.end - cell.start for cell in plan.cells}
    assert seconds == pytest.approx(json.loads((samples / "estimates.json").read_text()))


def test_stored_prompts_are_read(samples):
    assert prompts.read(samples / "prompts.jsonl") == {
        1: ("2+2?", "4 or four", 1),
        2: ("And twice that?", "", 2),
    }


def test_every_field_of_an_answer_is_read_and_written(samples, tmp_path, assert_contains):
    expected = json_lines(samples / "outputs.jsonl")
    outputs.append(tmp_path, outputs.read(samples), phase=3, replica=1)
    assert_contains(json_lines(tmp_path / "outputs.jsonl"), expected)


def test_stored_scores_are_read(samples):
    scores, rows = score_file.read_scores(samples), score_file.read_rows(samples, [1])
    assert (scores.scorer, scores.rows, scores.sampling) == ("number", "a1", "b2")
    assert list(scores.results()) == [True, False]
    assert vars(rows[1]) == {"row": 2, "prompt": "3+3?", "expected": "6", "answer": "7", "share": 0.25}
