"""The request with which the cells of an earlier run are run again."""

import builders
import pytest

from matrixrun.runner.resume import request_from_run


@pytest.mark.parametrize(
    ("override", "folder"),
    [("reports.dir=again", "again"), ("++reports.dir=again", "again"), ("reports.dir=null", None)],
)
def test_the_reports_folder_is_the_callers_or_unset(tmp_path, monkeypatch, override, folder):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path)
    run = builders.run([], folder=str(tmp_path / "project"), arguments=("command=[ls]",))
    request = request_from_run(run, [override], "run")
    assert request.settings.reports.dir == (folder and str(tmp_path / folder))
