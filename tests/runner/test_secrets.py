"""Masking changes what is shown and never a verdict: in a run, in a rebuilt report and after a resume."""

import io
import json
import os
from pathlib import Path

import builders
import pytest

from matrixrun.core.errors import ConfigError
from matrixrun.runner.resume import resume, select_red_cells
from matrixrun.storage.journal import Journal

pytestmark = pytest.mark.ray

# DB_PASSWORD makes "postgres" a secret, and the rule holds it in `when` and in `error`.
PASSWORD = {"DB_PASSWORD": "postgres"}
# The second cell to run fails with an error that the rule does not expect.
RULE_SUITE = """
    set:
      cluster.cpus: 1
      vars.db: postgres-16
      command:
        - sh
        - -c
        - |
          echo >> ran
          test $(wc -l < ran) = 2 && name=sqlite || name=postgres
          echo "RuntimeError: $name driver is too old"; exit 1
    matrix: {vars.n: [1, 2, 3]}
    known_issues:
      old_driver:
        issue: example/project#1
        reason: The image has an old driver.
        when: {vars.db: postgres-*}
        error: /postgres.* driver is too old/
    """
TOKEN_SUITE = """
    set:
      cluster.cpus: 1
      env: {HUB_TOKEN: "${oc.env:HUB_TOKEN}", SUITE_TOKEN: second-secret}
      command: [sh, -c, 'echo $HUB_TOKEN $SUITE_TOKEN > seen; exit 1']
    matrix: {vars.n: [1, 2, 3]}
    """


def test_a_rule_that_holds_a_secret_gives_the_same_verdicts_everywhere(workplace):
    workplace.write("suites/s.yaml", RULE_SUITE)
    first = workplace.run("suite=s", "max_failures=1", env=PASSWORD)
    assert sorted(first.verdicts.values()) == ["failed", "not_run", "xfailed"], first.output

    expected = ["failed", "xfailed", "xfailed"]
    resumed = workplace.run("resume", "reports/latest", env=PASSWORD)
    assert sorted(resumed.verdicts.values()) == expected, resumed.output
    (resumed.folder / "results.json").unlink()
    assert sorted(workplace.run("report", "reports/latest").verdicts.values()) == expected

    history = (workplace.path / "reports/history.json").read_text()
    assert (history.count('"xfailed"'), history.count('"failed"')) == (3, 2), json.loads(history)
    for stored in (history, (resumed.folder / "events.jsonl").read_text()):
        assert "postgres driver" not in stored and "***DB_PASSWORD*** driver" in stored


def test_resume_and_rerun_leave_the_callers_folder_and_environment_alone(
    workplace, tmp_path_factory, monkeypatch
):
    workplace.write("suites/s.yaml", TOKEN_SUITE)
    folder = workplace.run("suite=s", "max_failures=1", env={"HUB_TOKEN": "first-secret"}).folder
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    monkeypatch.setenv("MATRIXRUN_CACHE", workplace.env["MATRIXRUN_CACHE"])
    before = Path.cwd(), dict(os.environ)

    resume(folder, ["HUB_TOKEN=given-again"], io.StringIO())
    rerun = select_red_cells(folder, [])

    assert (Path.cwd(), dict(os.environ)) == before
    assert (workplace.path / "seen").read_text() == "given-again second-secret\n"
    assert (rerun.cwd, len(rerun.cells)) == (workplace.path, 3)
    assert "given-again" not in (folder / "events.jsonl").read_text()


def test_resume_needs_a_secret_that_is_masked_in_the_answers_of_a_baseline_cell(tmp_path, monkeypatch):
    baseline = builders.cell({"vars.n": 0})
    cells = [baseline, builders.cell(baseline=baseline.key)]
    passed = builders.attempt_events(baseline, builders.attempt(out="out"))
    with Journal(tmp_path) as journal:
        builders.replay(builders.make_events(cells, passed, ended=False, secrets=("DB_PASSWORD",)), journal)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/outputs.jsonl").write_text('{"format": 1, "row": 1, "text": "***DB_PASSWORD***"}')
    monkeypatch.delenv("DB_PASSWORD", raising=False)
    with pytest.raises(ConfigError, match="needs DB_PASSWORD again"):
        resume(tmp_path, [], io.StringIO())
