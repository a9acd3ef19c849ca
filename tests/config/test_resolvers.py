"""Resolvers, and what a value that changes from run to run does to ids and to the history."""

import dataclasses
import datetime
import itertools
import sys

import pytest
from omegaconf import OmegaConf
from suite_project import COMMAND, Project

from matrixrun.matrix.expand import expand
from matrixrun.storage.history.fingerprints import Fingerprints


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def resolvers():
    count = itertools.count()
    functions = {
        "times": lambda a, b: a * b,
        "serial": lambda: next(count),
        "sibling": lambda name, _parent_: _parent_[name],
        "broken": lambda: 1 / 0,
        "opaque": lambda: object(),
    }
    for name, function in functions.items():
        OmegaConf.register_new_resolver(name, function)
    yield
    for name in functions:
        OmegaConf.clear_resolver(name)


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("${times:${vars.n},3}", 6),
        ("${sibling:n}", 2),
        ("${hydra:job.name}", "s"),
        ("${python_version:}", "{}.{}".format(*sys.version_info)),
        ("${oc.select:vars.n.deeper,1}", 1),
        ("${oc.select:model.id.deeper,1}", 1),
        ("${oc.create:${vars.table}}", {"k": {"n": 2}}),
        ("${vars.literal}", "${vars.n}"),
        ("${vars.unknown}", "???"),
        ("${vars.rows[0].twice}", 8),
    ],
)
def test_a_resolver_gives_its_value(project, resolvers, template, value):
    suite = rf"""
        set:
          command: [a]
          vars:
            n: 2
            x: '{template}'
            table: {{k: {{n: '${{vars.n}}'}}}}
            literal: \${{vars.n}}
            unknown: '???'
            rows: [{{once: 4, twice: '${{times:${{.once}},2}}'}}]
    """
    assert project.cell(suite).value("vars.x") == value


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("${tims:1,2}", "'times'"),
        ("${broken:}", "ZeroDivisionError"),
        ("${opaque:}", "type object"),
        ("${hydra:runtime.output_dir}", "MATRIXRUN_OUT"),
        ("${oc.dict.keys:command}", "cannot be applied"),
    ],
)
def test_a_failed_resolver_is_named_with_its_line(project, resolvers, template, expected):
    error = project.error(f"set:\n  command: [a]\n  vars.x: {template}")
    assert error.startswith("suites/s.yaml:3: ")
    assert expected in error


def test_interpolations_can_be_nested_up_to_the_limit(project):
    def chain(length):
        links = "".join(f"  vars.a{n}: ${{vars.a{n + 1}}}\n" for n in range(length))
        return f"set:\n  command: [a]\n{links}  vars.a{length}: end"

    assert project.cell(chain(50)).value("vars.a0") == "end"
    assert "limit of 50" in project.error(chain(51))


def test_a_deprecated_key_gives_the_new_one_and_warns(project):
    with pytest.warns(UserWarning, match="'vars.old' is deprecated.*'vars.new'"):
        assert (
            project.cell(COMMAND, "vars.old=${oc.deprecated:vars.new}", "vars.new=1").value("vars.old") == 1
        )


def test_a_result_is_reused_only_for_the_same_inputs(project):
    suite = """
        set: {command: [a], vars: {x: '${vars.${vars.name}}', keys: '${oc.dict.keys:engine}'}}
        matrix: {vars.name: [a, b], vars.a: [1, true], vars.b: ['1', 1.0], engine: [default, eager]}
    """
    for cell in project.cells(suite).values():
        variables = cell.config["vars"]
        assert repr(variables["x"]) == repr(variables[variables["name"]])
        assert variables["keys"] == list(cell.config["engine"])


def test_values_that_change_between_runs_are_not_in_ids_or_history(tmp_path, resolvers):
    suite = """
        set:
          command: [echo, "${case}-${now:%F-%f}", "${vars.folder}/out"]
          engine.seed: ${now:%s}
          vars: {folder: "${hydra:runtime.cwd}", serial: "${serial:}"}
        matrix: {vars.day: ["${now:%j}"]}
        cases: {one: {}, two: {}}
    """
    runs = []
    for days in (0, 1):
        project = Project(tmp_path / f"checkout{days}")
        project.write("suites/s.yaml", suite)
        loaded = project.request("suite=s")
        context = dataclasses.replace(loaded.context, now=loaded.context.now + datetime.timedelta(days))
        runs.append(expand(dataclasses.replace(loaded, context=context), "cpu").cells)
    (one, two), (next_one, next_two) = runs
    assert one.config["vars"] == two.config["vars"] != next_one.config["vars"]
    assert one.value("engine.seed") == two.value("engine.seed") != next_one.value("engine.seed")
    assert one.id == next_one.id == "case=one,vars.day='${now:%j}'"
    key = Fingerprints().compute
    assert key(one) == key(next_one) != key(two) == key(next_two)


def test_a_resolver_that_computes_from_the_cell_is_part_of_the_history_key(project, resolvers):
    cells = project.cells("set: {command: ['${times:${case},2}']}\ncases: {a: {}, b: {}}").values()
    assert len({Fingerprints().compute(cell) for cell in cells}) == 2


def test_the_run_and_its_cells_see_the_same_time(project):
    project.write("suites/s.yaml", COMMAND)
    loaded = project.request("suite=s", "reports.dir=${now:%F_%f}", "vars.at=${now:%F_%f}")
    assert expand(loaded, "cpu").cells[0].value("vars.at") == loaded.settings.reports.dir
