"""Whatever ends a run, it writes all of its reports and exits with the documented code."""

import contextlib
import json
import signal
import subprocess
import sys

import psutil
import pytest
from project import MATRIXRUN, eventually
from ray_cluster import RayCluster

from matrixrun.cli.main import main
from matrixrun.runner.signals import caught_signals

REPORTS = {"junit.xml", "results.json", "summary.md", "report.html"}
WAITS = """
    set: {cluster.cpus: 1, command: [sh, -c, 'test $0 = a || { touch $1; sleep 600; }', "${vars.n}", "%s"]}
    matrix: {vars.n: [a, b]}
    """
SKIPS = "set: {command: [echo], resources.gpus: 2, cluster.gpus: 0, unfit: skip}"
API = """
import matrixrun, sys
try:
    matrixrun.load(*sys.argv[1:]).run()
except matrixrun.RunError as error:
    print("survived:", error)
"""


def reports(folder):
    return REPORTS & {path.name for path in folder.iterdir()}


def named(processes, name):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.name() == name:
                return process
    return None


def write_waiting_suite(workplace):
    started = workplace.path / "started"
    workplace.write("suites/s.yaml", WAITS % started)
    return started


@pytest.mark.ray
@pytest.mark.parametrize("server", ["gcs_server", "raylet"])
def test_the_death_of_the_embedded_ray_breaks_the_run_and_keeps_its_results(workplace, server):
    started = write_waiting_suite(workplace)
    process = workplace.start("suite=s")
    eventually(started.exists)
    named(psutil.Process(process.pid).children(recursive=True), server).kill()

    run = workplace.finish(process)

    assert (run.code, run.results["exit_code"], reports(run.folder)) == (3, 3, REPORTS), run.output
    assert run.verdicts == {"vars.n=a": "passed", "vars.n=b": "not_run"}
    assert "lost" in run.results["cut_short"]
    eventually(lambda: workplace.processes() == [])


@pytest.mark.ray
def test_a_program_that_calls_the_api_survives_the_death_of_the_head(workplace):
    started = write_waiting_suite(workplace)
    with RayCluster() as cluster:
        cluster.ask("add", 1, 0)
        process = subprocess.Popen(
            [sys.executable, "-c", API, "suite=s", f"cluster.address={cluster.address}"],
            cwd=workplace.path,
            env={**workplace.env, **cluster.env, "RAY_gcs_rpc_server_reconnect_timeout_s": "5"},
            stdout=subprocess.PIPE,
            text=True,
        )
        eventually(started.exists)
        named(cluster.processes(), "gcs_server").kill()
        run = workplace.finish(process)

    assert (run.code, run.results["exit_code"], reports(run.folder)) == (0, 3, REPORTS)
    assert "survived: lost" in run.output
    assert run.verdicts == {"vars.n=a": "passed", "vars.n=b": "not_run"}


@pytest.mark.ray
def test_a_failed_start_of_ray_is_retried_and_sigusr1_then_ends_the_run(workplace):
    started = write_waiting_suite(workplace)
    process = workplace.start("suite=s", "-v")
    server = eventually(lambda: named(psutil.Process(process.pid).children(recursive=True), "gcs_server"))
    server.parent().kill()
    eventually(lambda: started.exists() or process.poll() is not None)
    process.send_signal(signal.SIGUSR1)

    run = workplace.finish(process)

    assert (run.code, reports(run.folder)) == (143, REPORTS), run.output
    assert run.output.count("Trying again after attempt 1") == 1
    assert run.verdicts["vars.n=a"] == "passed"
    assert workplace.processes() == []


@pytest.mark.parametrize("name", ["SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGPWR", "SIGRTMIN"])
def test_a_signal_that_would_end_the_process_is_a_request_to_stop(name, request):
    number = signal.Signals[name]
    # A shell starts a background job with SIGQUIT ignored.
    inherited = signal.signal(number, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(number, inherited))
    with caught_signals() as received:
        assert callable(signal.getsignal(number))
        signal.raise_signal(number)
    assert (received, signal.getsignal(number)) == (["terminated"], signal.SIG_DFL)


def test_a_calling_program_keeps_its_own_handler_of_a_signal():
    handled = []
    previous = signal.signal(signal.SIGUSR2, lambda *_: handled.append(True))
    try:
        with caught_signals() as received:
            signal.raise_signal(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert (received, handled) == ([], [True])


@pytest.mark.parametrize(
    ("suite", "target", "missing"),
    [
        ("set: {command: [echo]}", "runner.cluster_session.ClusterSession.open", set()),
        (SKIPS, "runner.execution.history_path", set()),
        (SKIPS, "report.terminal.reporter.TerminalReporter.__call__", set()),
        (SKIPS, "report.markdown.render_summary", {"summary.md"}),
    ],
    ids=["cluster", "history", "listener", "one-report"],
)
def test_a_fault_in_matrixrun_loses_no_other_report(workplace, monkeypatch, capsys, suite, target, missing):
    workplace.write("suites/s.yaml", suite)
    monkeypatch.chdir(workplace.path)
    monkeypatch.setattr(f"matrixrun.{target}", lambda *arguments: 1 / 0)

    assert main(["suite=s", "reports.dir=r"]) == 3

    assert reports(workplace.path / "r") == REPORTS - missing
    assert "ZeroDivisionError" in capsys.readouterr().err
    if not missing:
        results = json.loads((workplace.path / "r/results.json").read_text())
        assert results["exit_code"] == 3
        assert "ZeroDivisionError" in results["cut_short"]


def shell(workplace, line):
    workplace.write("suites/s.yaml", SKIPS)
    command = ["sh", "-c", f'"$0" {line}', MATRIXRUN]
    env = {**workplace.env, "PYTHONUNBUFFERED": ""}
    return subprocess.run(command, cwd=workplace.path, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", ">/dev/full 2>/dev/full"])
def test_a_run_needs_no_standard_stream(workplace, redirection):
    assert shell(workplace, f"suite=s reports.dir=r -v {redirection}").returncode == 5
    assert reports(workplace.path / "r") == REPORTS


@pytest.mark.parametrize("command", ["plan suite=s", "plan suite=s --json", "--version", "plan --help"])
def test_output_that_cannot_be_written_is_an_error_of_one_line(workplace, command):
    result = shell(workplace, f"{command} >/dev/full")
    expected = "matrixrun: cannot write to standard output: No space left on device\n"
    assert (result.returncode, result.stderr) == (3, expected)


@pytest.mark.parametrize("line", ["plan suite=absent 2>/dev/full", "plan --absent 2>/dev/full", "x 2>&-"])
def test_an_error_that_cannot_be_printed_keeps_its_exit_code(workplace, line):
    result = shell(workplace, line)
    assert (result.returncode, result.stdout) == (2, "")
