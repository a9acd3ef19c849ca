"""Parsing of the command line, exit codes, and the output of the simple commands."""

import gzip
import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from project import MATRIXRUN, Project

import matrixrun
from matrixrun.cli.arguments import build_parser
from matrixrun.cli.commands import COMMANDS, FLAGS_WITH_VALUE

SUITE = "set: {command: [echo, '${vars.n}']}\nmatrix: {vars.n: [1, 2]}\n"
LOG = """loading
Traceback (most recent call last):
  File "a.py", line 3, in f
    rows[9]
IndexError: no row 9
"""


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("suites/s.yaml", SUITE)
    return project


def ids(output):
    return [cell["id"] for cell in json.loads(output)["cells"]]


def test_arguments_come_in_any_order(cli, project):
    parts = [["plan"], ["suite=s"], ["vars.n=3,4,5", "--json"], ["-m", "--only", "vars.n>3"]]

    for order in itertools.permutations(parts):
        code, output, _ = cli(*itertools.chain(*order))
        assert (code, ids(output)) == (0, ["vars.n=4", "vars.n=5"]), order


@pytest.mark.parametrize("name", COMMANDS)
def test_no_flags_value_is_taken_for_a_command(name):
    valued = {
        flag for action in build_parser(name)._actions if action.nargs != 0 for flag in action.option_strings
    }

    assert valued <= FLAGS_WITH_VALUE


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["paln"], "did you mean 'plan'?"),
        (["smoke"], "write suite=smoke"),
        (["suite=s", "tp2"], "write parallel=tp2"),
        (["suite", "s"], "write suite=s\n"),
        (["suite", "=", "s"], "write suite=s\n"),
        (["suite=", "s"], "write suite=s\n"),
        (["--suite", "s"], "write suite=s\n"),
        (["plan", "--suite=s"], "write suite=s\n"),
        (["suite=s", "--max-failures", "2"], "write max_failures=VALUE"),
        (["vars.a=two", "words"], "--help lists"),
        (["list"], "--help lists"),
        (["resume"], "required: RUN_DIR\n"),
        (["report"], "no run has been made in this folder"),
        (["suite=smok"], "did you mean 'smoke'?"),
        (["suite=s", "--multirn"], "did you mean '--multirun'?"),
        (["suite=s", "vars.n=1,2"], "add -m"),
        (["suite=s", "parallel.tpp=2"], "did you mean 'parallel.tp'?"),
        (["suite=s", "--cfg", "all"], "job"),
        (["suite=s", "--only"], "--only"),
        (["suite=s", "--config-dir", "nowhere"], "no such folder"),
        (["diagnose"], "LOG"),
        (["diagnose", "absent.log"], "absent.log"),
        ([], "usage:"),
    ],
)
def test_a_mistake_exits_2_and_starts_nothing(cli, project, words, expected):
    code, output, errors = cli(*words)

    assert (code, output) == (2, "")
    assert expected in errors
    assert not (project.path / "reports").exists()


@pytest.mark.parametrize("words", [["--version"], ["plan", "--version"]])
def test_the_version(cli, words):
    assert cli(*words) == (0, f"matrixrun {matrixrun.__version__}\n", "")


def test_a_report_folder_that_cannot_be_made_exits_3(cli, project):
    project.write("file", "")

    code, _, errors = cli("suite=s", "reports.dir=file/run")

    assert code == 3
    assert "file/run" in errors
    assert "Traceback" not in errors


@pytest.mark.ray
def test_a_cluster_that_does_not_answer_exits_3(project):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_port.getsockname()[1]}"

        outcome = project.run("suite=s", f"cluster.address={address}")

    assert outcome.code == 3
    assert address in outcome.output


def test_a_run_of_only_skipped_cells_exits_5(cli, project):
    assert cli("suite=s", "resources.gpus=999")[0] == 5
    assert cli("suite=s", "resources.gpus=999", "unfit=fail")[0] == 1


def test_a_filter_that_leaves_no_cell_is_named(cli, project):
    code, output, _ = cli("suite=s", "--only", "vars.n>2")

    assert code == 5
    assert "--only 'vars.n>2' leaves no cell" in output


def test_cfg_job_prints_each_resolved_config_and_runs_nothing(cli, project):
    code, output, _ = cli("--cfg", "job", "suite=s", "timeout.total=2m")

    configs = list(yaml.safe_load_all(output))
    assert code == 0
    assert [config["command"] for config in configs] == [["echo", "1"], ["echo", "2"]]
    assert {config["timeout"]["total"] for config in configs} == {120}
    assert not (project.path / "reports").exists()


@pytest.mark.parametrize("flag", [["--config-dir", "plan"], ["-cd", "plan"], ["--config-dir=plan"]])
def test_a_config_dir_goes_before_the_working_folder(cli, project, flag):
    project.write("plan/suites/s.yaml", SUITE.replace("1, 2", "7"))
    project.write("plan/suites/elsewhere.yaml", SUITE)

    assert ids(cli(*flag, "plan", "suite=s", "--json")[1]) == ["vars.n=7"]
    assert "elsewhere" in cli(*flag, "--help")[1]


def test_plan_json_has_the_documented_shape(cli, project):
    sweep = ("suite=s", "vars.n=1", "resources.gpus=2,3", "estimate=30", "cluster.gpus=2", "-m")

    plan = json.loads(cli("plan", *sweep, "--json")[1])

    placed, skipped = plan["cells"]
    assert (plan["format"], plan["makespan"], plan["lower_bound"]) == (1, 30, 30)
    assert placed["axes"] == {"resources.gpus": 2, "vars.n": 1}
    assert (placed["skip"], placed["start"], placed["end"], placed["gpus"]) == (None, 0, 30, ["0", "1"])
    assert placed["node"]
    assert "3 GPUs" in skipped["skip"]
    assert (skipped["start"], skipped["end"], skipped["node"], skipped["gpus"]) == (None, None, None, [])


def test_help_lists_commands_suites_and_groups_without_heavy_imports(project):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", MATRIXRUN, "--help"],
        cwd=project.path,
        capture_output=True,
        text=True,
    )

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert all(f"\n  {name} " in done.stdout for name in (*COMMANDS, "suite=", "model="))
    assert {"s", "smoke", "smolvlm"} <= set(done.stdout.replace(",", " ").split())
    assert "matrixrun.cli.help" in imported
    assert not imported & {"hydra", "omegaconf", "yaml", "ray", "rich", "torch"}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_its_own_help(cli, name):
    code, output, _ = cli(name, "--help")

    assert code == 0
    assert output.startswith(f"usage: matrixrun {name}")
    assert cli("help", name)[1] == output


def test_diagnose_reads_a_file_a_gzipped_file_and_standard_input(cli, project):
    project.write("plain.log", LOG)
    (project.path / "packed.log.gz").write_bytes(gzip.compress(LOG.encode()))
    cause = {"type": "IndexError", "message": "no row 9", "code": "rows[9]", "line": 5, "kind": "bug"}

    piped = subprocess.run([MATRIXRUN, "diagnose", "-", "--json"], input=LOG, capture_output=True, text=True)

    assert json.loads(piped.stdout) == {"cause": cause}
    for name in ("plain.log", "packed.log.gz"):
        assert cli("diagnose", name, "--json") == (0, piped.stdout, "")
    assert cli("diagnose", "plain.log")[1].startswith("IndexError: no row 9\n")


def test_diagnose_finds_no_cause_in_a_healthy_log(cli, project):
    project.write("good.log", "INFO loading\nINFO 0 errors\n")

    assert cli("diagnose", "good.log", "--json")[:2] == (0, '{"cause": null}\n')
    assert cli("diagnose", "good.log")[1].startswith("No cause")


@pytest.mark.ray
def test_a_rerun_command_picks_its_cell_when_pasted_into_sh(project):
    values = ["a b/../c", "x=1,y=2", 'it\'s "so"', "$(touch hit) `touch hit`; #", "-é\\*\n\t!", "##[error]"]
    suite = {"set": {"command": ["false"]}, "matrix": {"vars.v": values}}
    project.write("suites/odd.yaml", json.dumps(suite))
    env = {**project.env, "PATH": f"{Path(MATRIXRUN).parent}{os.pathsep}{os.environ['PATH']}"}

    def pasted(line):
        return subprocess.run(["sh"], input=line, cwd=project.path, env=env, capture_output=True, text=True)

    # A cell that does not fit is red without Ray being started.
    first = project.run("suite=odd", "vars.also='a b'", "resources.gpus=999", "unfit=fail")

    cells = first.results["cells"]
    assert first.code == 1
    assert [cell["axes"]["vars.v"] for cell in cells] == values
    for cell in cells:
        assert ids(pasted(f"{cell['rerun']} plan --json").stdout) == [cell["id"]]
    assert pasted(f"{cells[3]['rerun']} reports.dir=again").returncode == 1
    assert ids((project.path / "again/results.json").read_text()) == [cells[3]["id"]]
    assert not (project.path / "hit").exists()
