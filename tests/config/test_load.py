"""Loading suites, groups and settings: the search path, `defaults` lists and interpolation."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from suite_project import COMMAND, Project

from matrixrun.config import keys, search_path
from matrixrun.config.rules import FIELDS
from matrixrun.core.cell import lookup
from matrixrun.core.errors import ConfigError
from matrixrun.core.settings import Settings
from matrixrun.matrix.expand import expand

DOCS = (Path(__file__).parents[2] / "docs/suites.md").read_text()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_the_run_keys_are_the_fields_of_the_settings():
    fields = {
        f"{name}.{inner}" if inner else name
        for name, value in dataclasses.asdict(Settings()).items()
        for inner in (value if isinstance(value, dict) else [""])
    }
    # Only stored runs have compile_cache as a setting.
    assert {key.name for key in keys.RUN_KEYS} == fields - {"compile_cache"}


def test_a_minimal_cell_has_the_default_of_every_key(project):
    request = project.request("model=Org/Name")
    (cell,) = expand(request, "cuda").cells
    changed = {key.stem for key in keys.CELL_KEYS if lookup(cell.config, key.stem) != key.default}
    assert changed == {"driver", "model.id"}
    assert (cell.key, cell.groups, request.settings) == ("adhoc:default", {"model": "Org/Name"}, Settings())


def test_the_docs_list_every_field_of_a_rule():
    assert [name for name in FIELDS if f"| `{name}` |" not in DOCS] == []


@pytest.mark.parametrize("example", re.findall(r"```yaml\n(# suites/.*?)```", DOCS, re.DOTALL))
def test_the_suites_in_the_docs_expand(project, example):
    assert project.cells(example)


def test_every_packaged_option_loads(project):
    options = search_path.list_options([], project.folder)
    for group in keys.GROUPS:
        for name in options[group]:
            assert project.cell(COMMAND, "model=a/b", f"{group}={name}")


def test_run_keys_come_from_the_cluster_the_suite_and_the_command_line_in_that_order(project):
    project.write("suites/s.yaml", "set: {cluster: l4_x4, cluster.cpus: 9, cluster.gpus: 2, budget: 1h}")
    settings = project.request("suite=s", "cluster.gpus=3").settings
    cluster = settings.cluster
    assert (settings.device, settings.budget) == ("cuda", 3600)
    assert (cluster.nodes, cluster.cpus, cluster.gpus) == (1, 9, 3)


def test_suites_with_conflicting_run_keys_need_an_override(project):
    project.write("suites/a.yaml", "set: {unfit: fail}")
    project.write("suites/b.yaml", "set: {unfit: skip}")
    with pytest.raises(ConfigError, match=r"b\.yaml:1: .* at suites/a\.yaml:1"):
        project.request("suite=a,b")
    assert project.request("suite=a,b", "unfit=fail").settings.unfit == "fail"


def test_a_sweep_needs_multirun(project):
    assert "add -m" in project.error(COMMAND, "vars.n=1,2", multirun=False)


def test_without_a_suite_the_suites_are_listed(project):
    with pytest.raises(ConfigError, match="smoke"):
        project.request("parallel.tp=2")


@pytest.mark.parametrize(
    ("suite", "group", "config_dir"),
    [
        ("p/suites/x.yaml", "p/conf/engine/eager.yaml", "p"),
        ("p/suites/x.yml", "p/conf/engine/eager.yaml", "p/conf"),
        ("p/suite/x.YAML", "p/engine/eager.yaml", "p"),
    ],
)
def test_a_config_dir_is_a_project_or_its_conf_and_comes_first(project, suite, group, config_dir):
    project.write(suite, "set: {command: [a], engine: eager}")
    project.write(group, "seed: 4")
    (cell,) = expand(project.request("suite=x", config_dirs=[Path(config_dir)]), "cpu").cells
    assert cell.config["engine"] == {"seed": 4}
    assert "x" in search_path.list_options([Path(config_dir)], project.folder)["suite"]


def test_a_suite_can_be_any_file(project):
    project.write("a (1)/base.yaml", COMMAND)
    project.write("a (1)/é.yml", "defaults: [base]")
    assert expand(project.request("suite=a (1)/é.yml"), "cpu").cells[0].key == "é:default"


@pytest.mark.parametrize(
    ("module", "parser"), [("config.search_path", "yaml"), ("matrix.filters", "omegaconf")]
)
def test_parsers_are_imported_lazily(module, parser):
    code = f"import sys, matrixrun.{module}; sys.exit({parser!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_defaults_lists_work_as_in_hydra(project):
    project.write("conf/model/base.yaml", "id: a/b\nheads: 2\nlayers: 5")
    project.write("conf/model/m.yaml", "defaults: [base, {/engine: eager}]\nheads: 4\nengine.seed: 1")
    project.write("suites/base.yaml", "defaults: [{model: base}]\nset: {vars.a: base, vars.b: base}")
    project.write("suites/last.yaml", "set: {vars.b: last}")
    suite = """
        defaults: [base, _self_, /suite/last, {override /model: m}, {optional workload: absent}]
        set: {vars.a: own, vars.b: own}
    """
    cell = project.cell(suite)
    assert cell.config["vars"] == {"a": "own", "b": "last"}
    assert (cell.value("model.heads"), cell.value("model.layers")) == (4, 5)
    assert cell.config["engine"] == {"seed": 1, "enforce_eager": True}
    assert project.cell(suite, "~engine").config["engine"] == {"seed": 1}


def test_a_suite_can_extend_the_packaged_suite_of_the_same_name(project):
    project.write("suites/smoke.yaml", "defaults: [smoke]\nset: {vars.mine: 1}")
    cells = expand(project.request("suite=smoke"), "cpu").cells
    assert len(cells) > 1
    assert {cell.value("vars.mine") for cell in cells} == {1}


@pytest.mark.parametrize(
    "template",
    [
        "${vars.n}",
        "a${vars.n}-${vars.flag}$",
        "${vars.list}",
        "${vars.list[1]}${vars.list.0}",
        "${.n}",
        "${vars.${vars.name}}",
        "${ vars.again }",
        r"\${vars.n} \\${vars.n}",
        "${oc.env:MATRIXRUN_TEST}",
        "${oc.env:MATRIXRUN_NOT_SET,5}",
        "${oc.env:MATRIXRUN_NOT_SET,null}",
        "${oc.decode:${oc.env:MATRIXRUN_TEST}}",
        "${oc.select:vars.absent,3}",
    ],
)
def test_interpolation_agrees_with_omegaconf(project, monkeypatch, template):
    monkeypatch.setenv("MATRIXRUN_TEST", "12")
    values = {"n": 2, "flag": True, "list": [4, 5], "name": "n", "again": "${vars.n}", "x": template}
    config = OmegaConf.create({"command": ["a"], "vars": values})
    cell = project.cell(OmegaConf.to_yaml({"set": OmegaConf.to_container(config)}))
    assert cell.config["vars"] == OmegaConf.to_container(config.vars, resolve=True)
