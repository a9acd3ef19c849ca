"""`matrixrun debug`, on real pseudo-terminals and pipes."""

import json
import shlex
import subprocess
import time
from xml.etree import ElementTree

import pytest
from project import MATRIXRUN, Project, eventually
from ray_cluster import RayCluster
from terminal import Terminal

SECRET = "hf_0123456789abcdefghij"
CELLS = """
    import multiprocessing, os, subprocess, sys, time

    def tour(config):
        print("streams", sys.stdin.isatty(), sys.stdout.isatty(), *os.get_terminal_size())
        print("gpus", os.environ["CUDA_VISIBLE_DEVICES"], "token", os.environ["HF_TOKEN"])
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        name, waiting = input("name? "), True
        breakpoint()
        print("spinning")
        while waiting:
            time.sleep(0.01)
        workers = [multiprocessing.get_context("spawn").Process(target=work, args=(n,)) for n in (1, 2)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        fail(name)

    def work(rank):
        os.setpgrp()
        breakpoint()
        return rank

    def fail(name):
        depth = 6 * 7
        raise ValueError(f"no good: {name}")

    def piped(config):
        print("token", os.environ["HF_TOKEN"])
        breakpoint()
        fail("piped")

    def hang(config):
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        print("hanging")
        time.sleep(600)
"""
SUITE = """
    set: {timeout: {total: 1s, silence: 1s}, retry: {attempts: 3, kinds: [any]}}
    cases:
      tour: {set: {function: "cells:tour", resources.gpus: 2}}
      piped: {set: {function: "cells:piped"}}
      hang: {set: {function: "cells:hang"}}
      count: {set: {command: [sha256sum]}}
      shell: {set: {command: [sh, -c, 'read line; echo "got $line"; trap "" INT TERM; sleep 600']}}
    known_issues:
      unsteady: {issue: "a/b#1", reason: Sometimes., action: flaky, error: no good}
"""


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.env["HF_TOKEN"] = SECRET
    project.write("cells.py", CELLS)
    project.write("suites/s.yaml", SUITE)
    return project


def debug(case, *arguments):
    return ["debug", "suite=s", "--cell", f"case={case}", *arguments]


def run_piped(project, arguments, data):
    process = subprocess.run(
        [MATRIXRUN, *arguments],
        input=data,
        capture_output=True,
        cwd=project.path,
        env=project.env,
        check=False,
    )
    return process.returncode, (process.stdout + process.stderr).decode()


def stored(project):
    """Return the folder of the only debug run, and its cells."""
    (folder,) = (project.path / "reports/debug").iterdir()
    return folder, json.loads((folder / "results.json").read_text())["cells"]


def test_several_cells_are_refused_with_the_choices(project):
    outcome = project.run("debug", "suite=s", "--only", "case=tour,hang")
    assert outcome.code == 2
    assert [line.strip() for line in outcome.output.splitlines()[-2:]] == [
        "--cell case=tour",
        "--cell case=hang",
    ]
    assert not (project.path / "reports").exists()


def test_no_cell_is_refused(project):
    outcome = project.run("debug", "suite=s", "--only", "case=tour,resources.gpus=5")
    assert outcome.code == 2
    assert "leaves no cell" in outcome.output


@pytest.mark.ray
def test_a_session_on_a_terminal(project):
    with Terminal(project, *debug("tour", "cluster.gpus=2", "repeat=3")) as terminal:
        terminal.expect("streams True True 100 30")
        terminal.expect("gpus 0,1")
        terminal.expect("name? ")
        time.sleep(1.5)  # This exceeds both of the cell's timeouts.
        terminal.type("Zoéé\x7f\r")
        terminal.expect("(Pdb) ")
        terminal.resize(40, 120)
        terminal.type("p name.upper(), tuple(os.get_terminal_size())\r")
        terminal.expect("('ZOÉ', (120, 40))")
        terminal.answer("(Pdb) ", "import time; print('sleep' + 'ing'); time.sleep(600)")
        terminal.expect("sleeping")
        terminal.type("\x03")
        terminal.answer("(Pdb) ", "c")
        terminal.expect("spinning")
        terminal.type("\x03")
        terminal.expect("Program interrupted")
        terminal.answer("(Pdb) ", "waiting = False")
        terminal.answer("(Pdb) ", "c")
        for _ in range(2):
            terminal.answer("(Pdb SpawnProcess-", "p f'rank{rank}'")
            terminal.answer("(Pdb SpawnProcess-", "c")
        terminal.expect("ValueError: no good: Zoé")
        terminal.answer("(Pdb) ", "p depth")
        terminal.expect("42")
        terminal.answer("(Pdb) ", "p mistyped")
        terminal.answer("(Pdb) ", "q")
        assert terminal.finish() == 1
        assert terminal.has_first_modes
    assert "'rank1'" in terminal.output
    assert "'rank2'" in terminal.output
    folder, (cell,) = stored(project)
    (attempt,) = cell["attempts"]
    assert (cell["verdict"], attempt["cause"]["message"]) == ("failed", "no good: Zoé")
    assert [leak["kind"] for leak in attempt["leaks"]] == ["process"]
    assert b"streams True True 100 30\ngpus 0,1" in (folder / attempt["log"]).read_bytes()
    assert not [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert [path.name for path in (project.path / "reports").iterdir()] == ["debug"]
    eventually(lambda: not project.processes())


@pytest.mark.ray
@pytest.mark.parametrize("start", ["warm", "cold"])
def test_pdb_reads_a_pipe_and_the_output_is_masked(project, start):
    code, output = run_piped(project, debug("piped", f"start={start}"), b"c\np depth\n")
    assert code == 1
    assert "(Pdb) p depth\n42\n" in output
    assert "token " in output
    assert SECRET not in output
    assert stored(project)[1][0]["cause"]["message"] == "no good: piped"


@pytest.mark.ray
def test_a_command_gets_every_byte_of_a_pipe(project):
    data = b"".join(number.to_bytes(4) for number in range(100_000))
    code, output = run_piped(project, debug("count"), data)
    assert code == 0
    assert subprocess.check_output(["sha256sum"], input=data).decode() in output


@pytest.mark.ray
def test_ctrl_c_ends_a_cell_outside_pdb(project):
    with Terminal(project, *debug("hang")) as terminal:
        terminal.expect("hanging")
        terminal.type("\x03")
        terminal.expect("time.sleep(600)")
        assert terminal.finish() == 130
        assert terminal.has_first_modes
    eventually(lambda: not project.processes())


@pytest.mark.ray
def test_a_remote_command_has_a_terminal_and_ctrl_backslash_ends_it(project):
    with RayCluster() as cluster:
        cluster.ask("add", 1, 0)
        arguments = debug("shell", f"cluster.address={cluster.address}")
        with Terminal(project, *arguments, env=cluster.env) as terminal:
            terminal.answer("Debugging", "hello")
            terminal.expect("got hello")
            terminal.type("\x1c")
            assert terminal.finish() == 143
            assert terminal.has_first_modes
        eventually(lambda: "sleep 600" not in cluster.commands())


@pytest.mark.ray
def test_each_report_gives_the_command_of_a_failure(project):
    project.write("suites/t.yaml", "set: {command: [sh, -c, 'read line']}\nmatrix: {vars.x: ['a b']}")
    outcome = project.run("suite=t")
    line = ElementTree.parse(outcome.folder / "junit.xml").findtext(".//failure").partition("\ndebug: ")[2]
    command = line.splitlines()[0]
    assert f"debug  {command}\n" in outcome.output
    assert command in (outcome.folder / "summary.md").read_text()
    assert "<dt>debug</dt>" in (outcome.folder / "report.html").read_text()
    history = (project.path / "reports/history.json").read_bytes()
    assert run_piped(project, shlex.split(command)[1:], b"a line\n")[0] == 0
    assert (project.path / "reports/latest").resolve() == outcome.folder
    assert (project.path / "reports/history.json").read_bytes() == history


@pytest.mark.ray
@pytest.mark.parametrize("start", ["warm", "cold"])
def test_pdb_opens_in_a_pytest_test_and_at_each_failure(project, start):
    tests = """
        import unittest, pytest

        def test_stops(capfd):
            size = 21
            breakpoint()
            pytest.fail("too small")

        class TestCase(unittest.TestCase):
            def test_later(self):
                word = "ab"
                self.assertEqual(word, "c")
    """
    project.write("test_it.py", tests)
    with Terminal(project, "debug", "driver=pytest", "pytest.per=file", f"start={start}") as terminal:
        terminal.answer("(Pdb) ", "p size * 2")
        terminal.expect("42")
        terminal.answer("(Pdb) ", "c")
        terminal.expect("Failed: too small")
        terminal.answer("(Pdb) ", "p size * 3")
        terminal.expect("63")
        terminal.answer("(Pdb) ", "q")
        terminal.answer("(Pdb) ", "p word * 2")
        terminal.expect("'abab'")
        terminal.answer("(Pdb) ", "c")
        assert terminal.finish() == 1
    (attempt,) = stored(project)[1][0]["attempts"]
    assert attempt["warm"] == (start == "warm")
    assert attempt["cause"]["message"].endswith("in different ways: test_stops, TestCase::test_later")
