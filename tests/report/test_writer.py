import itertools
import json

import builders as b
import pytest
import sample_run

from matrixrun.core import events
from matrixrun.core.errors import RunError
from matrixrun.report.writer import PeriodicWriter, write_reports
from matrixrun.results.run import Run
from matrixrun.storage.journal import Journal, read_run


def read_results(folder):
    return json.loads((folder / "results.json").read_text(), parse_constant=pytest.fail)


def read_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_results_hold_the_verdicts_and_attempts(sample, tmp_path):
    write_reports(sample, tmp_path)
    results = read_results(tmp_path)
    cells = {cell["axes"]["vars.n"]: cell for cell in results["cells"]}
    assert (results["format"], results["exit_code"], results["counts"]["failed"]) == (1, 130, 3)
    assert {cell["id"]: cell["verdict"] for cell in cells.values()} == sample_run.VERDICTS
    assert [name for name in cells if cells[name]["red"]] == [
        "fails",
        "fails_too",
        "differs",
        "hangs",
        "lost",
        "fixed",
    ]
    assert (cells["known"]["rules"], cells["known"]["links"]) == (
        ["overflow"],
        {"overflow": sample_run.XFAIL.link},
    )
    assert cells["leaks"]["attempts"][0]["leaks"] == [{"kind": "process", "detail": "pid 4242: sleep 1000"}]
    assert cells["passes"]["attempts"][0]["gpus"] == ["0", "1"]
    assert [attempt["retry"] and attempt["retry"]["again"] for attempt in cells["flakes"]["attempts"]] == [
        True,
        None,
    ]
    (attempt,) = cells["fails"]["attempts"]
    assert (tmp_path / attempt["log"]).read_text() == sample_run.LOG
    assert attempt["cause"] == {
        "type": "IndexError",
        "message": "list index out of range",
        "code": "return rows[3]",
        "line": 4,
        "kind": "bug",
        "part": None,
    }


def test_results_are_strict_json_whatever_the_values(tmp_path):
    cell = b.cell({"vars.a": float("inf"), "vars.b": "\udcff\n"})
    write_reports(b.run([cell], b.attempt_events(cell, b.attempt(metrics={"speed": float("nan")}))), tmp_path)
    (result,) = read_results(tmp_path)["cells"]
    assert result["axes"] == {"vars.a": "inf", "vars.b": "\udcff\n"}
    assert result["attempts"][0]["metrics"] == {"speed": "nan"}


def test_reports_rebuilt_from_the_events_are_the_same_bytes(tmp_path):
    with Journal(tmp_path) as journal:
        write_reports(b.replay(sample_run.make_events(tmp_path), journal), tmp_path)
    live = read_files(tmp_path)
    write_reports(read_run(tmp_path), tmp_path)
    assert read_files(tmp_path) == live


def test_a_failed_write_leaves_earlier_reports_unchanged(sample, tmp_path, file_size_limit):
    write_reports(b.run([b.cell()]), tmp_path)
    before = read_files(tmp_path)
    with file_size_limit(100), pytest.raises(RunError, match=r"cannot write .*junit\.xml"):
        write_reports(sample, tmp_path)
    assert read_files(tmp_path) == before


def test_reports_are_refreshed_during_the_run_and_show_it_as_unfinished(tmp_path):
    cells = [b.cell({"vars.n": n}) for n in range(2)]
    start, *planned = b.make_events(cells, ended=False)
    run, now = Run(start), [0.0]
    refresher = PeriodicWriter(run, tmp_path, clock=lambda: now[0])

    def send(*new_events):
        for event in new_events:
            run.on_event(event)
            refresher(event)

    send(planned[0])
    refresher.tick()
    assert read_files(tmp_path) == {}
    send(planned[1])
    assert read_results(tmp_path)["counts"]["not_run"] == 2
    send(*b.attempt_events(cells[0], "passed"), *b.attempt_events(cells[1], "passed"))
    now[0] = 1.0
    refresher.tick()
    assert (read_results(tmp_path)["counts"]["passed"], read_results(tmp_path)["exit_code"]) == (2, None)
    assert b'type="aborted"' in read_files(tmp_path)["junit.xml"]

    (tmp_path / "junit.xml").unlink()
    now[0] = 100.0
    refresher.tick()
    assert "junit.xml" not in read_files(tmp_path), "nothing changed, so nothing is written"


def test_slow_writes_take_a_fiftieth_of_the_time(tmp_path, monkeypatch):
    now, writes = [0.0], itertools.count()

    def slow_write(*_):
        now[0] += 2
        next(writes)

    monkeypatch.setattr("matrixrun.report.writer._write_junit_and_results", slow_write)
    refresher = PeriodicWriter(b.run([b.cell()], ended=False), tmp_path, clock=lambda: now[0])
    while now[0] < 400:
        refresher(events.Noticed(time=0, text="a change"))
        refresher.tick()
        now[0] += 0.25
    assert next(writes) == 4
