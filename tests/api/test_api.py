import dataclasses
import inspect
import json
import pkgutil
import signal
import subprocess
import sys

import pytest
from project import Project, eventually

import matrixrun

pytestmark = pytest.mark.ray

SUITE = """
set: {command: [sh, -c, 'echo "ValueError: bad $0"; exit $0', '${vars.code}']}
matrix: {vars.code: [0, 1]}
"""
TWO_RUNS = """
import dataclasses, io, json, os, signal, subprocess, threading
import matrixrun

def state():
    return dict(os.environ), os.getcwd(), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

own = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
before, progress = state(), io.StringIO()
both = matrixrun.load("suite=s", "estimate=500", cwd="work")
guessed = both.plan()
results = [both.run(output=progress)]
assert both.plan().cells[0].end - both.plan().cells[0].start < guessed.cells[0].end - guessed.cells[0].start
green = matrixrun.load("suite=s", cells="vars.code=0", cwd="work")
thread = threading.Thread(target=lambda: results.append(green.run(output=progress)))
thread.start()
thread.join()
assert state() == before and own.poll() is None and "failed" in progress.getvalue()
own.communicate()
print(json.dumps([dataclasses.asdict(result) for result in results], default=str))
"""


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("work/suites/s.yaml", SUITE)
    return project


def python(project, code):
    options = {"cwd": project.path, "env": project.env, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code], **options)


def test_the_public_surface():
    """Names may be added here. None may ever be changed or removed."""
    types = {name: getattr(matrixrun, name) for name in matrixrun.__all__}
    fields = {
        name: " ".join(field.name for field in dataclasses.fields(type))
        for name, type in types.items()
        if dataclasses.is_dataclass(type) and type.__dataclass_params__.frozen
    }

    assert fields == {
        "Cell": "suite id axes config",
        "Plan": "cells makespan lower_bound",
        "PlannedCell": "suite id axes skip start end node gpus",
        "RunResult": "cells exit_code folder",
        "CellResult": "suite id axes verdict red reason cause rules log out rerun",
        "Cause": "type message kind code line",
    }
    assert types.keys() - fields.keys() == {"load", "Selection", "ConfigError", "RunError"}
    assert [name for name in dir(matrixrun.Selection) if name[0] != "_"] == ["cells", "plan", "run"]
    assert (
        " ".join(inspect.signature(matrixrun.load).parameters)
        == "overrides multirun only cells config_dirs cwd"
    )
    assert not types.keys() & {module.name for module in pkgutil.iter_modules(matrixrun.__path__)}


def test_importing_the_package_imports_nothing_else(project):
    code = "import sys; before = set(sys.modules); import matrixrun; print(*set(sys.modules) - before)"

    assert python(project, code).communicate()[0] == "matrixrun\n"


def test_a_plan_is_the_command_lines(project):
    overrides = ("suite=s", "resources.gpus=1,9", "cluster.gpus=2", "cluster.cpus=2")

    plan = matrixrun.load(*overrides, multirun=True, config_dirs="work", cwd=project.path).plan()

    printed = json.loads(project.run("plan", *overrides, "-m", "-cd", "work", "--json").output)
    cells = json.loads(json.dumps(dataclasses.asdict(plan)))["cells"]
    assert (plan.makespan, plan.lower_bound) == (printed["makespan"], printed["lower_bound"])
    assert [{key: cell[key] for key in cells[0]} for cell in printed["cells"]] == cells
    assert {cell.axes["resources.gpus"] for cell in plan.cells if cell.skip} == {9}


def test_a_change_to_one_cells_config_reaches_nothing_else(project):
    selection = matrixrun.load("suite=s", cwd=project.path / "work")

    selection.cells[0].config["resources"]["gpus"] = 999

    assert selection.cells[1].config["resources"]["gpus"] is None
    assert not any(cell.skip for cell in selection.plan().cells)


def test_a_mistake_is_raised_by_load(project):
    with pytest.raises(matrixrun.ConfigError, match=r"did you mean 'parallel\.tp'"):
        matrixrun.load("suite=smoke", "parallel.tpp=2", cwd=project.path)
    with pytest.raises(matrixrun.ConfigError, match="no such folder"):
        matrixrun.load("suite=smoke", cwd=project.path / "absent")
    with pytest.raises(TypeError, match=r"load\(\*overrides\)"):
        matrixrun.load(["suite=smoke"])


def test_two_runs_in_one_process_leave_it_as_it_was(project):
    both, green = json.loads(python(project, TWO_RUNS).communicate(timeout=600)[0])

    passed, failed = both["cells"]
    assert (both["exit_code"], passed["verdict"], failed["verdict"], failed["red"]) == (
        1,
        "passed",
        "failed",
        True,
    )
    assert (failed["cause"]["type"], failed["cause"]["message"]) == ("ValueError", "bad 1")
    assert "bad 1" in (project.path / failed["log"]).read_text()
    assert (green["exit_code"], [cell["id"] for cell in green["cells"]]) == (0, ["vars.code=0"])
    assert {path.parent for path in project.path.glob("work/reports/[0-9]*/junit.xml")} == {
        project.path / result["folder"] for result in (both, green)
    }
    assert project.processes() == []


def test_ctrl_c_reaches_the_caller_once_the_reports_are_written(project):
    project.write("suites/wait.yaml", "set: {command: [sh, -c, 'touch began; sleep 600']}")
    code = """
import matrixrun, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    matrixrun.load("suite=wait").run()
except KeyboardInterrupt:
    raise SystemExit(42)
"""
    process = python(project, code)
    eventually((project.path / "began").exists)

    process.send_signal(signal.SIGINT)

    outcome = project.finish(process)
    assert (outcome.code, outcome.verdicts) == (42, {"default": "not_run"})


def test_a_relative_prompt_file_is_found_in_the_given_folder(project):
    project.write("work/p.csv", "prompt\nHello\n")
    selection = matrixrun.load("model=distilgpt2", "workload.data=p.csv", cwd=project.path / "work")
    assert [cell.config["workload"]["data"] for cell in selection.cells] == ["p.csv"]
    assert len(selection.plan().cells) == 1
