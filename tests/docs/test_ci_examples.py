"""The examples for CI systems: their syntax where a checker exists, and their commands for real."""

import json
import re
import shutil
import subprocess
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
import yaml
from doc_pages import ROOT
from junitparser import JUnitXml
from project import MATRIXRUN, Project

EXAMPLES = ROOT / "examples/ci"
RULE = """
    odd:
      issue: docs/odd.md
      reason: Size 1 is refused.
      when: {vars.size: 1}
      error: too small
    """
SUITE = """
    set: {command: [sh, -c, 'test $0 -gt 1 || { echo "ValueError: too small"; exit 1; }', '${vars.size}']}
    matrix: {vars.size: [1, 2, 3]}
    """


def variables(shard):
    """Return the variables that each CI system sets for this shard's job."""
    return {
        "github.yml": {"SHARD": shard},
        "gitlab.yml": {"CI_NODE_INDEX": shard, "CI_NODE_TOTAL": 2},
        "buildkite.yml": {"BUILDKITE_PARALLEL_JOB": shard - 1, "BUILDKITE_PARALLEL_JOB_COUNT": 2},
        "Jenkinsfile": {"SHARD": shard},
    }


def steps(name, shard):
    """The file's test, report and audit steps, each as a script that holds its matrixrun command."""
    text = (EXAMPLES / name).read_text().replace("$$", "$")
    given = "".join(
        f"{key}={value}\n" for key, value in {"SUITE": "example", **variables(shard)[name]}.items()
    )
    return [given + step for step in re.findall(r"(?:SHARD=\$.*\n *)?\.venv/bin/matrixrun .*", text)]


@pytest.mark.ray
def test_the_commands_of_the_github_workflow_run_merge_and_audit(tmp_path):
    project = Project(tmp_path)
    project.write("suites/example.yaml", SUITE)
    project.write("conf/known_issues/odd.yaml", RULE)
    (tmp_path / ".venv").symlink_to(Path(MATRIXRUN).parents[1])
    env = {**project.env, "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}

    for script in (steps("github.yml", 1)[0], *steps("github.yml", 2)):
        done = subprocess.run(["sh", "-euc", script], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"

    def cases(folder):
        return sorted(c.name for s in JUnitXml.fromfile(str(tmp_path / folder / "junit.xml")) for c in s)

    assert cases("reports/merged") == ["vars.size=1", "vars.size=2", "vars.size=3"]
    assert cases("reports/audit")
    for kept in (
        "reports/history.json",
        "reports/merged/summary.md",
        "reports/merged/report.html",
        "summary",
    ):
        assert (tmp_path / kept).stat().st_size


@pytest.mark.parametrize("name", ["gitlab.yml", "buildkite.yml", "Jenkinsfile"])
def test_the_other_systems_give_the_same_commands(tmp_path, name):
    Project(tmp_path).write(".venv/bin/matrixrun", '#!/bin/sh\necho "$@"').chmod(0o755)

    def commands(name):
        scripts = (script for shard in (1, 2) for script in steps(name, shard))
        lines = (subprocess.check_output(["sh", "-euc", text], cwd=tmp_path, text=True) for text in scripts)
        # Where the history is kept, and how much of the compile cache, depends on the system.
        return [re.sub(r" history=.*| compile_cache_size=\S+", "", line) for line in lines]

    assert len(commands(name)) == 6
    assert commands(name) == commands("github.yml")


@pytest.mark.parametrize(("name", "schema"), [("gitlab.yml", "gitlab-ci"), ("buildkite.yml", "buildkite")])
def test_a_pipeline_meets_its_systems_schema(name, schema):
    published = resources.files("check_jsonschema") / f"builtin_schemas/vendor/{schema}.json"

    jsonschema.validate(yaml.safe_load((EXAMPLES / name).read_text()), json.loads(published.read_text()))


@pytest.mark.parametrize(
    ("checker", "name"),
    [("actionlint", "github.yml"), ("shellcheck", "ray-job.sh"), ("shellcheck", "slurm.sbatch")],
)
def test_an_example_passes_its_linter(checker, name):
    if not shutil.which(checker):
        pytest.skip(f"{checker} is not installed; conda-forge has it")

    done = subprocess.run([checker, EXAMPLES / name], capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (0, "")
