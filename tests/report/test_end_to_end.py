"""End-to-end tests of secrets and special characters, on one run that is stopped early and resumed."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import junitparser
import pytest
from project import MATRIXRUN, Project

pytestmark = pytest.mark.ray

# Each value contains "SECRET", so one search finds any of them, however it is escaped.
IN_ENVIRONMENT, IN_SUITE, IN_ARGUMENTS, IN_URL = "env-SECRET", 'suite"SECRET\\é', "arg-SECRET", "url-SECRET"
SPECIAL_CHARACTERS = "<b>]]>`$(touch made)`'\\\"\x1b[2J\n::error::x\n##[error]y"
SUITE = {
    "set": {
        "command": ["python", "job.py"],
        "env.SUITE_TOKEN": IN_SUITE,
        "env.INDEX": f"https://me:{IN_URL}@localhost/simple",
        "resources.cpus": 1,
    },
    "matrix": {"vars.word": [SPECIAL_CHARACTERS, f"with-{IN_ENVIRONMENT}", "plain"]},
}
JOB = """
    import json, os, pathlib, sys

    word = json.loads(pathlib.Path(os.environ["MATRIXRUN_CELL"]).read_text())["vars"]["word"]
    seen = [os.environ[name] for name in ("HF_TOKEN", "SUITE_TOKEN", "ARG_TOKEN", "INDEX")]
    print(*seen, seen, json.dumps(seen))
    pathlib.Path(os.environ["MATRIXRUN_OUT"], "seen.json").write_text(json.dumps([word, *seen]))
    with open("seen.jsonl", "a") as file:
        print(json.dumps([word, *seen]), file=file)
    raise ValueError(f"{seen} {word}")
"""
ARGUMENTS = ("suite=demo", f"env.ARG_TOKEN={IN_ARGUMENTS}", "cluster.cpus=1")


def read_written_files(project):
    files = [path for path in (project.path / "reports").rglob("*") if path.is_file()]
    return {str(path): path.read_text() for path in [*files, project.path / "step.md"]}


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    project.env |= {"HF_TOKEN": IN_ENVIRONMENT, "GITHUB_STEP_SUMMARY": str(project.path / "step.md")}
    project.write("suites/demo.yaml", json.dumps(SUITE))
    project.write("job.py", JOB)
    first = project.run(*ARGUMENTS, "max_failures=1")
    assert "not_run" in first.verdicts.values(), first.output
    first_files = read_written_files(project)
    refused = project.run("resume", "reports/latest")
    resumed = project.run("resume", "reports/latest", env={"ARG_TOKEN": IN_ARGUMENTS})
    outputs = {"run": first.output, "refusal": refused.output, "resume": resumed.output}
    for words in (["plan"], ["plan", "--json"], ["--cfg", "job"]):
        outcome = project.run(*words, *ARGUMENTS)
        assert outcome.code == 0, outcome.output
        outputs[" ".join(words)] = outcome.output
    files = {
        **{f"{name}, at first": text for name, text in first_files.items()},
        **read_written_files(project),
    }
    seen = [json.loads(line) for line in (project.path / "seen.jsonl").read_text().splitlines()]
    return SimpleNamespace(
        project=project, refused=refused, resumed=resumed, outputs=outputs, files=files, seen=seen
    )


def test_no_secret_is_in_anything_that_is_written_or_printed(scenario):
    names = {Path(name).name for name in scenario.files}
    assert {"events.jsonl", "history.json", "report.html", "attempt-1.log", "seen.json", "step.md"} <= names

    assert [
        name for name, text in (scenario.files | scenario.outputs).items() if "SECRET" in name + text
    ] == []
    assert "***HF_TOKEN*** ***env.SUITE_TOKEN***" in scenario.resumed.log("vars.word=plain")


def test_the_resumed_cells_get_the_real_secrets(scenario):
    secrets = [IN_ENVIRONMENT, IN_SUITE, IN_ARGUMENTS, SUITE["set"]["env.INDEX"]]

    assert sorted(scenario.seen) == sorted([word, *secrets] for word in SUITE["matrix"]["vars.word"])
    assert list(scenario.resumed.verdicts.values()) == ["failed"] * 3


def test_resuming_without_a_secret_says_how_to_set_it(scenario):
    assert scenario.refused.code == 2 and "set ARG_TOKEN in the environment" in scenario.refused.output


def test_output_has_no_control_codes_or_ci_commands(scenario):
    assert "::error::x" in scenario.outputs["resume"].replace("\\", "")
    for name, output in scenario.outputs.items():
        assert not re.search(r"(?m)\x1b|^\s*::|##\[", output), name


def test_junit_and_the_github_summary_cover_the_whole_run(scenario):
    (suite,) = junitparser.JUnitXml.fromfile(str(scenario.resumed.folder / "junit.xml"))

    assert suite.failures == 3 and any("<b>]]>" in case.name for case in suite)
    assert (scenario.resumed.folder / "summary.md").read_text() in (
        scenario.project.path / "step.md"
    ).read_text()


@pytest.mark.parametrize("word", ["<b>", "***"])
def test_a_rerun_command_selects_its_cell_and_executes_nothing_else(scenario, word):
    (cell,) = (cell for id, cell in scenario.resumed.cells.items() if word in id)
    line = cell["rerun"].replace("matrixrun", f"{MATRIXRUN} plan --json", 1)
    env = {**scenario.project.env, "ARG_TOKEN": IN_ARGUMENTS}
    plan = subprocess.check_output(line, shell=True, cwd=scenario.project.path, env=env)

    assert [planned["id"] for planned in json.loads(plan)["cells"]] == [cell["id"]]
    assert not (scenario.project.path / "made").exists()


def test_rebuilt_reports_are_the_same_bytes(scenario, tmp_path):
    copy = shutil.copytree(scenario.resumed.folder, tmp_path / "copy")
    names = ("junit.xml", "results.json", "summary.md", "report.html")
    for name in names:
        (copy / name).unlink()

    assert scenario.project.run("report", copy, env={"GITHUB_STEP_SUMMARY": ""}).code == 0
    assert [
        name for name in names if (copy / name).read_bytes() != (scenario.resumed.folder / name).read_bytes()
    ] == []


@pytest.mark.slow
def test_real_shards_merge_and_a_second_failure_reports_when_it_began(tmp_path):
    project = Project(tmp_path)
    project.write(
        "suites/demo.yaml", "{set: {command: [test, '${vars.word}', =, a]}, matrix: {vars.word: [a, b]}}"
    )
    shards = [f"reports/shard-{n}" for n in (1, 2, 3)]
    for n, folder in enumerate(shards, 1):
        project.run("suite=demo", f"shard={n}/3", f"reports.dir={folder}")
    merged = project.run("report", *shards)
    assert (merged.code, merged.verdicts) == (1, {"vars.word=a": "passed", "vars.word=b": "failed"})

    again = project.run("rerun", "reports/latest")
    assert again.cells["vars.word=b"]["trend"].startswith("red since run shard-")
    assert "when: {vars.word: b}" in project.run("report").output.partition("Staying red")[2]
