"""However a run is cut short, no cell survives, no result is lost, and it never looks green."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from junitparser import JUnitXml
from project import eventually

pytestmark = pytest.mark.ray

SUITE = """
    set:
      cluster.cpus: 1
      command:
        - sh
        - -c
        - 'echo $0 >> ran; test $0 = b -a ! -e fixed || exit 0; setsid sleep 600 & touch stuck; wait'
        - ${vars.n}
    matrix: {vars.n: [a, b, c]}
    """
CUT_SHORT = {"vars.n=a": "passed", "vars.n=b": "not_run", "vars.n=c": "not_run"}


def start_stuck(workplace, *overrides):
    workplace.write("suites/s.yaml", SUITE)
    process = workplace.start("suite=s", *overrides)
    eventually((workplace.path / "stuck").exists)
    return process


def junit(run):
    return JUnitXml.fromfile(str(run.folder / "junit.xml"))


@pytest.mark.parametrize(
    ("send", "number", "code"),
    [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGTERM, 143), (os.killpg, signal.SIGTERM, 143)],
    ids=["ctrl-c", "sigterm", "sigterm-to-ray-too"],
)
def test_a_signal_stops_the_cells_and_writes_the_reports(workplace, send, number, code):
    process = start_stuck(workplace)
    send(process.pid, number)
    run = workplace.finish(process)
    assert (run.code, run.verdicts) == (code, CUT_SHORT), run.output
    assert junit(run).errors == 1
    assert workplace.processes() == []


def test_after_sigkill_nothing_survives_and_the_run_is_rebuilt_and_resumed(workplace):
    process = start_stuck(workplace)
    results = workplace.path / "reports/latest/results.json"
    eventually(lambda: json.loads(results.read_text())["counts"].get("passed"))
    process.kill()
    run = workplace.finish(process)
    eventually(lambda: workplace.processes() == [])
    assert (junit(run).errors, run.verdicts) == (1, CUT_SHORT)

    with (run.folder / "events.jsonl").open("a") as events:
        events.write('{"format": 1, "event": "Attem')
    results.unlink()
    assert workplace.run("report", run.folder).verdicts == CUT_SHORT

    (workplace.path / "fixed").touch()
    (workplace.path / "suites/s.yaml").unlink()
    resumed = workplace.run("resume", run.folder)
    assert (resumed.code, set(resumed.verdicts.values())) == (0, {"passed"}), resumed.output
    assert (workplace.path / "ran").read_text().split() == ["a", "b", "b", "c"]
    assert junit(resumed).errors == 0


def test_a_budget_ends_the_run_and_does_not_apply_to_its_resume(workplace):
    workplace.write("suites/s.yaml", SUITE)
    run = workplace.run("suite=s", "budget=1s")
    assert (run.code, run.verdicts["vars.n=b"], run.verdicts["vars.n=c"]) == (1, "not_run", "not_run")
    assert "budget" in run.results["cut_short"]
    assert workplace.processes() == []
    (workplace.path / "fixed").touch()
    assert workplace.run("resume", run.folder).code == 0


def test_max_failures_starts_no_more_and_rerun_takes_only_the_red(workplace):
    workplace.write("suites/s.yaml", SUITE.replace("setsid sleep 600 & touch stuck; wait", "exit 1"))
    run = workplace.run("suite=s", "max_failures=1")
    assert (run.code, run.verdicts) == (1, {**CUT_SHORT, "vars.n=b": "failed"})
    (workplace.path / "fixed").touch()
    again = workplace.run("rerun", run.folder)
    assert (again.code, again.verdicts) == (0, {"vars.n=b": "passed"})
    assert again.folder != run.folder


def test_two_runs_at_once_do_not_disturb_each_other(workplace):
    first = start_stuck(workplace, "reports.dir=first")
    assert workplace.run("suite=s", "reports.dir=first").code == 2
    assert workplace.run("suite=s", "vars.n=c").code == 0
    assert ["sleep", "600"] in workplace.processes()
    first.terminate()
    assert workplace.finish(first).code == 143


def test_a_full_disk_is_a_clear_error_and_keeps_earlier_results(workplace):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("a small file system needs a mount namespace")
    workplace.write(
        "suites/s.yaml",
        """
        set: {cluster.cpus: 1,
              command: [sh, -c, 'test $0 != 2 || cat /dev/zero > small/filler; true', "${vars.n}"]}
        matrix: {vars.n: [1, 2, 3, 4, 5, 6, 7, 8, 9, a, b, c, d, e, f]}
        """,
    )
    script = (
        'mkdir small; mount -t tmpfs -o size=1m small small; "$@"; code=$?; cp -r small/run kept; exit $code'
    )
    run = workplace.run(
        "suite=s", "reports.dir=small/run", prefix=["unshare", "-rm", "sh", "-c", script, "sh"]
    )
    assert run.code == 3 and "the disk is full" in run.output and "Traceback" not in run.output
    assert JUnitXml.fromfile(str(workplace.path / "kept/junit.xml")).errors == 1
    workplace.run("report", "kept")
    cells = json.loads((workplace.path / "kept/results.json").read_text())["cells"]
    assert (cells[0]["verdict"], cells[-1]["verdict"]) == ("passed", "not_run")
