"""Each report gives a gated metric beside its baseline."""

import json
import shutil
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
from gated_runs import GatedProject

from matrixrun.report.terminal.summary import closing_lines
from matrixrun.report.trends import trend_events
from matrixrun.report.writer import write_reports
from matrixrun.results.failures.groups import failure_groups
from matrixrun.storage.history.store import load_history, record_run
from matrixrun.storage.history.trends import flaky_cells

SUITE = """
    set:
      model: {id: org/model, heads: 8, kv_heads: 8, layers: 2, head_dim: 8, weights: 1MiB, dtype: bfloat16}
      workload: {data: [{prompt: q, expected: "4"}], score: exact}
      baseline: {vars.v: old}
      gates: {ttft_p99: {max: 2s, max_rise: 10%}, "a|b": {min: 0}}
    matrix: {vars.v: [old, new]}
"""


def measure(vars, round):
    is_new = vars["v"] == "new"
    return {
        "rows": [not is_new or n >= 20 for n in range(100)],
        "ttft_p99": 0.52 if is_new else 0.5,
        "a|b": 1,
    }


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    path = tmp_path_factory.mktemp("gates")
    run = GatedProject(path, SUITE).run(measure)
    write_reports(run, path / "run")
    return run, path / "run"


def test_the_terminal(reported):
    text = "\n".join("".join(part for part, _ in line) for line in closing_lines(*reported))
    assert "passed  ttft_p99 0.52 s, baseline 0.5 s (+4.0%); max 2 s, max_rise 10%" in text
    assert "FAILED  accuracy 0.8, baseline 1 (-20.0%); paired test" in text
    assert "row 1 ('q1'): expected '4', found '5'" in text


def test_the_summary(reported):
    text = (reported[1] / "summary.md").read_text()
    assert "| `vars.v=new` | `ttft_p99` | `0.52 s` | `0.5 s` | `+4.0%` |" in text
    assert "| `a\\|b` |" in text


def test_results_json(reported):
    _, new = json.loads((reported[1] / "results.json").read_text())["cells"]
    accuracy, ttft, _ = new["gates"]
    assert (ttft["value"], ttft["baseline"], ttft["state"], ttft["rounds"]) == (0.52, 0.5, "passed", 3)
    assert accuracy["turned_wrong"] == list(range(1, 21))


def test_junit(reported):
    root = ET.parse(reported[1] / "junit.xml")
    properties = {
        item.get("name"): item.get("value") for item in root.iterfind("testsuite/properties/property")
    }
    assert (properties["vars.v=new:ttft_p99"], properties["vars.v=new:ttft_p99.baseline"]) == ("0.52", "0.5")
    assert properties["vars.v=new:accuracy.state"] == "failed"
    assert [child.tag for child in root.find("testsuite")] == ["properties", "testcase", "testcase"]


def test_a_regression_over_several_rounds_is_not_called_flaky(reported, tmp_path):
    run, _ = reported
    (group,) = failure_groups(run)
    assert len(group.records[0].attempts) == 3
    assert (group.explanation, "strict" in group.draft) == ("fails exactly when vars.v=new", False)
    record_run(tmp_path / "history.json", run, "run")
    assert flaky_cells(load_history(tmp_path / "history.json")) == []


def test_the_history_of_a_metric_becomes_an_event_once_it_has_two_runs(tmp_path):
    project, history = GatedProject(tmp_path, "set: {command: ['true']}"), tmp_path / "history.json"
    found = []
    for day, loss in enumerate((3, 2.5)):
        run = project.run(lambda vars, round, loss=loss: {"loss": loss}, name=f"day-{day}", day=day)
        record_run(history, run, f"day-{day}")
        found.append(
            [[(past.run, past.metrics) for past in event.runs] for event in trend_events(run, history)]
        )
    assert found == [[], [[("day-0", {"loss": 3}), ("day-1", {"loss": 2.5})]]]


def test_a_history_from_before_metrics_were_kept_gains_them_and_loses_nothing(reported, tmp_path):
    path = shutil.copy(
        Path(__file__).parents[1] / "storage/history/stored/format-1.json", tmp_path / "h.json"
    )
    before = load_history(path).cells
    record_run(path, reported[0], "run")
    after = load_history(path).cells
    assert before and all(after[key] == cell for key, cell in before.items())
    added = [cell.outcomes[0].metrics["ttft_p99"] for key, cell in after.items() if key not in before]
    assert sorted(added) == [0.5, 0.52]
