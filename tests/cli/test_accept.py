"""A gate on a command's own metrics, from its first run through `accept` to a regression, on real Ray."""

import json
import xml.etree.ElementTree as ET

import pytest
from project import Project

SUITE = """
    set:
      command: [sh, -c, 'cp measured.json $MATRIXRUN_OUT/metrics.json']
      gates: {step_seconds: {max_rise: 10%}, loss: {max: 1}}
"""


@pytest.mark.ray
def test_a_run_is_new_until_it_is_accepted_and_then_a_slower_one_is_red(tmp_path):
    project = Project(tmp_path)
    project.write("suites/training.yaml", SUITE)
    project.write("measured.json", '{"step_seconds": 2, "loss": 0.5}')
    first = project.run("suite=training")
    assert (first.code, "step_seconds 2 s, no baseline yet" in first.output) == (0, True), first.output

    assert project.run("accept", "reports/latest").code == 0
    (stored,) = json.loads((tmp_path / "baselines/training.json").read_text())["cells"].values()
    assert " of " in stored[0]["hardware"]

    project.write("measured.json", '{"step_seconds": 3, "loss": 0.5}')
    second = project.run("suite=training")
    (cell,) = second.cells.values()
    assert (second.code, cell["cause"]["kind"], len(cell["attempts"])) == (1, "regression", 3), second.output
    assert cell["cause"]["message"] == (
        "step_seconds is 3 s against the baseline's 2 s (baselines/training.json),"
        " a rise of 50.0%, and the limit is max_rise 10%"
    )
    properties = ET.parse(tmp_path / "reports/latest/junit.xml").iterfind("testsuite/properties/property")
    values = {item.get("name"): item.get("value") for item in properties}
    assert float(values["default:step_seconds.baseline"]) == 2, values


def test_a_missing_baseline_exits_2_before_anything_starts(tmp_path):
    project = Project(tmp_path)
    project.write("suites/training.yaml", SUITE)
    outcome = project.run("suite=training", "baseline=lost.json")
    assert (outcome.code, "lost.json" in outcome.output) == (2, True)
    assert not (tmp_path / "reports").exists()
