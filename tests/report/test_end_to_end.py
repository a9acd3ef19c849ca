"""Secrets and awkward text, through the real command line: one run, cut short and then resumed."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import junitparser
import pytest
from project import MATRIXRUN, Project

# Each holds "SECRET", so one search finds any of them in any spelling.
IN_ENVIRONMENT, IN_SUITE, IN_ARGUMENTS, IN_URL = "env-SECRET", 'suite"SECRET\\é', "arg-SECRET", "url-SECRET"
AWKWARD = "<b>]]>`$(touch made)`'\\\"\x1b[2J\n::error::x\n##[error]y"
SUITE = {
    "set": {
        "command": ["python", "job.py"],
        "env.SUITE_TOKEN": IN_SUITE,
        "env.INDEX": f"https://me:{IN_URL}@localhost/simple",
        "resources.cpus": 1,
    },
    "matrix": {"vars.word": [AWKWARD, f"with-{IN_ENVIRONMENT}", "plain"]},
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


def written(project):
    files = [path for path in (project.path / "reports").rglob("*") if path.is_file()]
    return {str(path): path.read_text() for path in [*files, project.path / "step.md"]}


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    project.env |= {"HF_TOKEN": IN_ENVIRONMENT, "GITHUB_STEP_SUMMARY": str(project.path / "step.md")}
    project.write("suites/demo.yaml", json.dumps(SUITE))
    project.write("job.py", JOB)
    first = project.run(*ARGUMENTS, "max_failures=1")
    assert "not_run" in first.verdicts.values(), first.output
    cut = written(project)
    refused = project.run("resume", "reports/latest")
    resumed = project.run("resume", "reports/latest", env={"ARG_TOKEN": IN_ARGUMENTS})
    outputs = {"run": first.output, "refusal": refused.output, "resume": resumed.output}
    for words in (["plan"], ["plan", "--json"], ["--cfg", "job"]):
        outcome = project.run(*words, *ARGUMENTS)
        assert outcome.code == 0, outcome.output
        outputs[" ".join(words)] = outcome.output
    files = {**{f"{name}, at first": text for name, text in cut.items()}, **written(project)}
    seen = [json.loads(line) for line in (project.path / "seen.jsonl").read_text().splitlines()]
    return SimpleNamespace(
        project=project, refused=refused, resumed=resumed, outputs=outputs, files=files, seen=seen
    )


def test_no_secret_is_in_anything_that_is_written_or_printed(done):
    names = {Path(name).name for name in done.files}
    assert {"events.jsonl", "history.json", "report.html", "attempt-1.log", "seen.json", "step.md"} <= names

    assert [name for name, text in (done.files | done.outputs).items() if "SECRET" in name + text] == []
    assert "***HF_TOKEN*** ***env.SUITE_TOKEN***" in done.resumed.log("vars.word=plain")


def test_the_resumed_cells_get_the_real_secrets(done):
    secrets = [IN_ENVIRONMENT, IN_SUITE, IN_ARGUMENTS, SUITE["set"]["env.INDEX"]]

    assert sorted(done.seen) == sorted([word, *secrets] for word in SUITE["matrix"]["vars.word"])
    assert list(done.resumed.verdicts.values()) == ["failed"] * 3


def test_a_resume_that_lacks_a_secret_says_how_to_give_it(done):
    assert done.refused.code == 2 and "set ARG_TOKEN in the environment" in done.refused.output


def test_no_text_drives_the_terminal_or_a_ci_agent(done):
    assert "::error::x" in done.outputs["resume"].replace("\\", "")
    for name, output in done.outputs.items():
        assert not re.search(r"(?m)\x1b|^\s*::|##\[", output), name


def test_junit_and_githubs_summary_hold_the_run(done):
    (suite,) = junitparser.JUnitXml.fromfile(str(done.resumed.folder / "junit.xml"))

    assert suite.failures == 3 and any("<b>]]>" in case.name for case in suite)
    assert (done.resumed.folder / "summary.md").read_text() in (done.project.path / "step.md").read_text()


@pytest.mark.parametrize("word", ["<b>", "***"])
def test_a_printed_rerun_command_picks_its_cell_and_runs_nothing_else(done, word):
    (cell,) = (cell for id, cell in done.resumed.cells.items() if word in id)
    line = cell["rerun"].replace("matrixrun", f"{MATRIXRUN} plan --json", 1)
    env = {**done.project.env, "ARG_TOKEN": IN_ARGUMENTS}
    plan = subprocess.check_output(line, shell=True, cwd=done.project.path, env=env)

    assert [each["id"] for each in json.loads(plan)["cells"]] == [cell["id"]]
    assert not (done.project.path / "made").exists()


def test_rebuilt_reports_are_the_same_bytes(done, tmp_path):
    copy = shutil.copytree(done.resumed.folder, tmp_path / "copy")
    names = ("junit.xml", "results.json", "summary.md", "report.html")
    for name in names:
        (copy / name).unlink()

    assert done.project.run("report", copy, env={"GITHUB_STEP_SUMMARY": ""}).code == 0
    assert [
        name for name in names if (copy / name).read_bytes() != (done.resumed.folder / name).read_bytes()
    ] == []


@pytest.mark.slow
def test_real_shards_merge_and_a_second_red_run_says_since_when(tmp_path):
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
