"""Tests `matrixrun bisect` through the command line, with real repositories, environments and processes."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from planted_history import FAILS, PASSES, SUITE, git, make_repository, plant_fault
from project import Project, eventually
from wheels import write_wheel

pytestmark = pytest.mark.ray

# A build backend with no requirements, so that building needs no index.
BACKEND = f"""\
import pathlib, sys
sys.path.append({str(Path(__file__).parents[2] / "helpers")!r})
from wheels import write_wheel

def build_wheel(folder, config_settings=None, metadata_directory=None):
    return write_wheel(folder, "engine", "1.0", pathlib.Path("kernel.txt").read_text()).name
"""
PYPROJECT = """\
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""


@pytest.fixture
def project(tmp_path):
    created = Project(tmp_path / "project")
    created.path.mkdir()
    created.env |= {"MATRIXRUN_CACHE": str(tmp_path / "cache"), "UV_OFFLINE": "1"}
    return created


def bisect(project, *arguments):
    outcome = project.run("bisect", "suite=s", *arguments, "--json", timeout=1800)
    *progress, last = outcome.output.splitlines()
    assert last.startswith("{"), outcome.output
    print(outcome.output)
    return outcome.code, json.loads(last), "\n".join(progress)


def snapshot(folder):
    paths = (path for path in folder.rglob("*") if path.relative_to(folder).parts[0] != "reports")
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in paths if path.is_file()}


def test_a_bisection_that_is_interrupted_goes_on_and_never_touches_the_working_tree(project):
    commits = plant_fault(project.path, 5, first_bad=3, broken=[1])
    project.write("check.py", "uncommitted work")
    project.write("notes.txt", "untracked")
    before, status = snapshot(project.path), git(project.path, "--no-optional-locks", "status", "--short")
    arguments = ("--good", "main~4", "--bad", "main", "--jobs=4")

    process = project.start("bisect", "suite=s", *arguments)
    folder = eventually(lambda: next(project.path.glob("reports/bisect/*/trial-3"), None), 600).parent
    os.killpg(process.pid, signal.SIGINT)
    stopped = project.finish(process)
    assert stopped.code == 130 and "The same command goes on" in stopped.output, stopped.output
    eventually(lambda: not project.processes())
    done = [trial["folder"] for trial in json.loads((folder / "bisect.json").read_text())["trials"]]
    assert sorted(done) == ["trial-1", "trial-2"]

    code, found, progress = bisect(project, *arguments)
    assert (code, found["first_bad"], found["candidates"]) == (0, commits[3], [commits[3]]), progress
    assert "Going on after 2 trials." in progress and "uncommitted changes" in progress
    assert [trial["folder"] for trial in found["trials"]][:2] == done
    assert {trial["at"]: trial["outcome"] for trial in found["trials"]} == dict(
        zip(commits, ["good", "skipped", "good", "bad", "bad"], strict=True)
    )
    assert "4 suspects left, about 1 step. Trying 3." in progress
    assert found["cause"].endswith(f" of {project.path}/check.py is out of range")
    assert snapshot(project.path) == before
    assert git(project.path, "--no-optional-locks", "status", "--short") == status
    assert not any((project.path.parent / "cache/checkouts").iterdir())


def test_a_good_end_that_fails_is_reported_even_if_the_suite_was_never_committed(project):
    make_repository(project.path, [{"check.py": FAILS}] * 3)
    project.write("suites/s.yaml", SUITE + "known_issues: {k: {issue: o/r#1, reason: Known., error: slot}}")
    code, found, progress = bisect(project, "--good", "main~2", "--bad", "main", "--jobs=4")
    assert (code, found["first_bad"], found["candidates"]) == (1, None, []), progress
    assert "Change 0, fails as the bad end does: IndexError" in found["summary"]


@pytest.mark.slow
def test_a_drop_in_a_metric_is_found_against_the_good_end_and_another_broken_gate_is_skipped(project):
    suite = "set: {command: [python, check.py], gates: {score: {max_drop: 5%}, size: {max: 10}}}\n"
    check = "import json, os\njson.dump({}, open(os.environ['MATRIXRUN_OUT'] + '/metrics.json', 'w'))\n"
    metrics = [(100, 1), (98, 11), (80, 1), (60, 11)]
    commits = make_repository(
        project.path,
        [{"suites/s.yaml": suite, "check.py": check.format({"score": a, "size": b})} for a, b in metrics],
    )
    code, found, progress = bisect(project, "--good", commits[0], "--bad", commits[3], "--jobs=3")
    assert (code, found["first_bad"], found["candidates"]) == (1, None, commits[1:3]), progress
    assert found["cause"].startswith("Regression: score is 60 against the baseline's 100")


@pytest.mark.slow
def test_a_test_file_that_can_no_longer_be_imported_is_bisected(project):
    files = {"suites/s.yaml": "set: {driver: pytest}\n", "test_a.py": "import kernel\ndef test_a(): ...\n"}
    commits = make_repository(project.path, [{**files, "kernel.py": code} for code in (PASSES, FAILS, FAILS)])
    code, found, progress = bisect(project, "--good=main~2", "--bad=main", "--jobs=3")
    assert (code, found["first_bad"]) == (0, commits[1]), progress


@pytest.mark.slow
def test_a_test_of_another_repository_is_collected_with_the_code_of_each_commit(project, tmp_path):
    tests = (
        "import pytest, kernel\n@pytest.mark.parametrize('n', kernel.SIZES)\ndef test_a(n): kernel.run(n)\n"
    )
    kernels = [
        "SIZES = [1, '${a}', 3]\ndef run(n): ...\n",
        "SIZES = [1, '${a}']\ndef run(n): [][0]\n",
        "SIZES = ['${a}']\ndef run(n): [][0]\n",
    ]
    commits = make_repository(tmp_path / "engine", [{"test_a.py": tests, "kernel.py": k} for k in kernels])
    project.write("suites/s.yaml", "set: {pytest.tests: [../engine]}")
    code, found, progress = bisect(project, "--repo=../engine", "--good=main~2", "--bad=main", "--jobs=3")
    assert (code, found["first_bad"]) == (0, commits[1]), progress


@pytest.mark.slow
def test_a_command_that_reads_pwd_is_given_the_checkout(project):
    suite = SUITE.replace(
        "check.py", """-c, 'import os; exec(open(os.environ["PWD"] + "/check.py").read())'"""
    )
    codes = (PASSES, "raise IndexError\n")
    commits = make_repository(project.path, [{"suites/s.yaml": suite, "check.py": code} for code in codes])
    project.env["PWD"] = str(project.path)
    code, found, progress = bisect(project, "--good=main~1", "--bad=main", "--jobs=4")
    assert (code, found["first_bad"]) == (0, commits[1]), progress


@pytest.mark.slow
def test_an_editable_engine_is_built_again_at_each_commit_and_a_broken_build_is_skipped(project, tmp_path):
    engine, backend = tmp_path / "engine", {"backend.py": BACKEND, "pyproject.toml": PYPROJECT}
    kernels = [{**backend, "kernel.txt": code} for code in (PASSES, FAILS, FAILS, FAILS)]
    kernels[2]["backend.py"] = "raise SystemExit('the compiler failed')\n"
    commits = make_repository(engine, kernels)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    site = next(tmp_path.glob("venv/lib/*/site-packages"))
    (site / "engine.py").write_text("raise SystemExit('a stale build')")
    (site / "engine-1.0.dist-info").mkdir()
    (site / "engine-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: engine\nVersion: 1.0\n")
    origin = {"url": engine.as_uri(), "dir_info": {"editable": True}}
    (site / "engine-1.0.dist-info/direct_url.json").write_text(json.dumps(origin))
    project.write("suites/s.yaml", "set: {command: [python, -c, import engine], environment.python: ../venv}")

    code, found, progress = bisect(project, "--repo=../engine", "--good=main~3", "--bad=main", "--jobs=3")
    assert (code, found["first_bad"]) == (0, commits[1]), progress
    assert "builds and installs engine" in progress and "BuildFailed" in progress


@pytest.mark.slow
def test_the_command_of_a_newly_red_cell_finds_the_package_and_then_its_release(project):
    folder = project.path / "wheels"
    for version in ("1.9", "1.10", "1.11"):
        write_wheel(folder, "widget", version, PASSES if version == "1.9" else FAILS)
        write_wheel(folder, "innocent", version)
    suite = """
        set:
          command: [python, -c, 'import widget, innocent']
          env.UV_FIND_LINKS: wheels
          environment.packages: {widget: "VERSION", innocent: "VERSION"}
        """
    project.write("suites/s.yaml", suite.replace("VERSION", "1.9"))
    assert project.run("suite=s").code == 0
    project.write("suites/s.yaml", suite.replace("VERSION", "1.11"))
    red = project.run("suite=s")
    assert "its config, innocent 1.9 -> 1.11, widget 1.9 -> 1.11" in red.output, red.output
    (command,) = (line for line in red.output.splitlines() if "matrixrun bisect" in line)

    code, found, progress = bisect(project, *shlex.split(command)[4:], "--jobs=3")
    assert (code, found["package"], found["first_bad"]) == (0, "widget", "1.10"), progress


def test_each_attempt_names_an_environment_with_all_packages_and_the_commit(project):
    (commit,) = plant_fault(project.path, 1, first_bad=1)
    results = project.run("suite=s", "-m", "vars.n=1,2").results
    ((id, environment),) = results["environments"].items()
    assert [cell["attempts"][0]["environment"] for cell in results["cells"]] == [id, id]
    assert environment["checkouts"]["."] == {"commit": commit, "folder": str(project.path), "modified": False}
    assert environment["packages"]["pytest"] == pytest.__version__
