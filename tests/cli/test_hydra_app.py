"""Hydra's habits on the command line: `--info`, a plugin's wheel, and `${now:}` through `resume`."""

import json
import subprocess
import sys
import zipfile

import jsonschema
import pytest
import yaml
from project import Project

PLUGIN = {
    "team/__init__.py": "",
    "team/conf/model/ours.yaml": "id: team/ours\nheads: 4\n",
    "team/conf/known_issues/team.yaml": "slow: {issue: 'team/stack#1', reason: Slow., when: {model: ours}}\n",
    "team/suites/nightly.yaml": "defaults: [/known_issues/team]\nset: {model: ours, command: [echo]}\n",
}
HYDRA_PLUGIN = """\
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

OmegaConf.register_new_resolver("double", lambda value: 2 * value)


class TeamSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path):
        search_path.append("team", "pkg://team.conf")
"""


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def install_wheel(project, files):
    """Pack the files as a wheel, and install it with uv into a folder on the project's PYTHONPATH."""

    wheel, site = project.path / "team-1.0-py3-none-any.whl", project.path / ".site"
    metadata = {
        "METADATA": "Metadata-Version: 2.1\nName: team\nVersion: 1.0\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in {
            **files,
            **{f"team-1.0.dist-info/{key}": metadata[key] for key in metadata},
        }.items():
            archive.writestr(name, text)
    flags = ["--offline", "--no-cache", "--python", sys.executable, "--target", site]
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", *flags, wheel], check=True)
    project.env["PYTHONPATH"] = str(site)


def test_a_wheel_on_the_searchpath_ships_suites_models_and_rules(project):
    install_wheel(project, PLUGIN)
    project.write("conf/matrixrun.yaml", "hydra: {searchpath: [pkg://team.conf]}")
    output = project.run("suite=nightly", "--cfg", "job").output
    assert yaml.safe_load(output)["model"]["id"] == "team/ours", output
    assert "# rule slow: xfail" in output
    assert "nightly" in project.run("--help").output


def test_an_installed_plugin_adds_its_folder_and_its_resolver(project):
    install_wheel(project, {**PLUGIN, "hydra_plugins/team_plugin.py": HYDRA_PLUGIN})
    output = project.run("suite=nightly", "vars.n=${double:${model.heads}}", "--cfg", "job").output
    assert yaml.safe_load(output)["vars"] == {"n": 8}, output


def test_a_project_registers_resolvers_in_its_own_plugin_folder(project):
    project.write("hydra_plugins/mine.py", HYDRA_PLUGIN)
    output = project.run("command=[echo,${double:4}]", "--cfg", "job").output
    assert yaml.safe_load(output)["command"] == ["echo", "8"], output
    project.write("hydra_plugins/mine.py", "1 / 0")
    outcome = project.run("command=[echo]", "--cfg", "job")
    assert (outcome.code, "Traceback" in outcome.output) == (2, False)


def test_info_shows_where_each_value_came_from(project):
    project.write("conf/dataset/news.yaml", 'rows: 3\nnote: "two\\nlines"')
    project.write("suites/s.yaml", "set:\n  command: [touch, ran]\n  env.HF_TOKEN: x")
    outcome = project.run(
        "--info", "suite=s", "+dataset=news", "env.HF_TOKEN=hf_0123456789abcdef", "command.1=b"
    )
    lines = [" ".join(line.split()) for line in outcome.output.splitlines()]
    assert outcome.code == 0, outcome.output
    assert str(project.path / "conf") in lines
    assert {"options: dataset=news", "conf/dataset/news.yaml @dataset"} <= set(lines)
    assert {"rows: 3 # conf/dataset/news.yaml:1", "command: # suites/s.yaml:2, then command line"} <= set(
        lines
    )
    assert "0123456789" not in outcome.output
    config = yaml.safe_load(outcome.output[outcome.output.index("# s:default") :])
    assert config["dataset"]["note"] == "two\nlines"
    assert not (project.path / "b").exists()


def test_the_schema_knows_the_groups_of_its_project(project):
    project.write("conf/dataset/news.yaml", "rows: 3")
    schema = jsonschema.Draft7Validator(json.loads(project.run("schema").output))
    matrix = {"dataset": ["news"], "engine@vars.draft": ["eager"]}
    schema.validate(
        {"matrix": matrix, "set": {"dataset.rows": 1, "command.0": "a"}, "hydra": {"mode": "RUN"}}
    )
    assert not schema.is_valid({"set": {"datset.rows": 1}})


@pytest.mark.ray
def test_now_is_the_same_through_a_run_and_its_resume(project):
    # The password makes `resume` read the suite again, and it is found only if the time is the same.
    project.write(
        "suites/s.yaml",
        """
        set:
          command: [sh, -c, 'echo $URL >> seen; test ${vars.n} != 1']
          env.URL: https://user:s3cret-pass-w0rd@example.org/${now:%H%M%S%f}
          resources.cpus: 1
          retry.attempts: 1
          cluster.cpus: 1
        matrix: {vars.n: [1, 2, 3]}
        """,
    )
    first = project.run("suite=s", "max_failures=1")
    seen = project.path / "seen"
    assert len(seen.read_text().split()) < 3, first.output
    resumed = project.run("resume", first.folder)
    urls = seen.read_text().split()
    assert (len(urls), len(set(urls))) == (3, 1), resumed.output
    project.run("suite=s")
    assert len(set(seen.read_text().split())) == 2
    assert len(json.loads((project.path / "reports/history.json").read_text())["cells"]) == 3
