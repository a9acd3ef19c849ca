import pytest
import yaml
from suite_project import COMMAND, Project

from matrixrun.matrix.expand import expand, find_origin
from matrixrun.report.resolved_config import as_yaml

GRID = (
    COMMAND
    + """\
matrix: {vars.m: [a, b], parallel.tp: [1, 2]}
exclude: [{vars.m: b, parallel.tp: ">=2"}]
include: [{vars.m: c, parallel.tp: 2}, {vars.m: d}]
"""
)
PAIRED = COMMAND + "matrix: {layout: {wide: {parallel.tp: 4}, deep: {parallel: {tp: 2, pp: 2}}}}\n"
CASES = """
    set: {command: [echo, "${case}"]}
    cases:
      one: {set: {vars.a: 1}}
      two: {matrix: {vars.n: [1, 2]}, exclude: {vars.n: 2}, include: {vars.n: 5}}
      rows: {include: [{vars.r: 1}]}
"""


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def short(cells):
    return " ".join(cells).replace("parallel.", "").replace("vars.", "")


@pytest.mark.parametrize(
    ("suite", "overrides", "ids"),
    [
        (GRID, "", "tp=1,m=a tp=2,m=a tp=1,m=b tp=2,m=c m=d"),
        (GRID, "parallel.tp=1", "tp=1,m=a tp=1,m=b tp=1,m=d"),
        (GRID, "parallel={tp:1}", "tp=1,m=a tp=1,m=b tp=1,m=d"),
        (GRID, "parallel.tp=2,4", "tp=2,m=a tp=4,m=a tp=2,m=c tp=2,m=d tp=4,m=d"),
        (GRID, "vars.m=c +vars.x=1", "tp=1,m=c tp=2,m=c"),
        (GRID, "vars.m=b vars.x=range(1,3)", "tp=1,m=b,x=1 tp=1,m=b,x=2"),
        (GRID, "~parallel.tp", "m=a m=b m=d"),
        (COMMAND, "", "default"),
        (COMMAND, "vars.x=range(0.1,0.35,0.1)", "x=0.1 x=0.2 x=0.3"),
        (COMMAND, "vars.x=1,1,'1',2.10", "x=1 x='1' x='2.10'"),
        (COMMAND, "parallel=glob(tp*,exclude=*pp*)", "parallel=tp2 parallel=tp4"),
        (COMMAND, "resources.memory=1GB,1Gi,1536M", "resources.memory=1GiB resources.memory=1.5GiB"),
        (COMMAND, "parallel.replicas=1,{min:1,max:2}", "replicas=1 replicas={max:2,min:1}"),
        (COMMAND + "include: [{vars.a: 1}, {vars.a: 2}]", "vars.a=2", "a=2"),
        (PAIRED, "", "layout=wide layout=deep"),
        (PAIRED, "layout=glob(d*)", "layout=deep"),
        (
            PAIRED + "include: {layout: wide, vars.a: 1}\nexclude: {parallel.pp: 2}",
            "",
            "layout=wide layout=wide,a=1",
        ),
        (CASES, "", "case=one case=two,n=1 case=two,n=5 case=rows,r=1"),
        (CASES, "case=two", "case=two,n=1 case=two,n=5"),
        (CASES, "vars.n=5", "case=one case=two,n=5 case=rows,r=1"),
    ],
)
def test_a_suite_and_overrides_expand_to_the_expected_ids(project, suite, overrides, ids):
    assert short(project.cells(suite, *overrides.split())) == ids


def test_a_paired_axis_sets_its_keys_together_and_exclusively(project):
    parallel = project.cells(PAIRED)["layout=deep"].config["parallel"]
    assert parallel == {"tp": 2, "pp": 2, "dp": 1, "nodes": 1, "replicas": 1}
    for override in ("parallel.pp=2", "parallel.tp=1,2"):
        assert project.error(PAIRED, override).startswith(f"{override}: ")
    assert "'wide'" in project.error(PAIRED, "layout=wid")


def test_a_later_layer_takes_precedence(project):
    order = ["primary", "model", "parallel", "engine", "workload", "set", "case", "adjust", "axis", "given"]

    def sets(source):
        return {f"vars.{name}": source for name in order[order.index(source) :]}

    project.write("conf/matrixrun.yaml", yaml.dump(sets("primary")))
    for group in order[1:5]:
        project.write(f"conf/{group}/x.yaml", yaml.dump(sets(group)))
    suite = {
        "set": {"command": ["a"], "workload": "x", "engine": "x", **sets("set")},
        "cases": {"only": {"set": sets("case")}},
        "adjust": [{"set": {"parallel": "x", **sets("adjust")}}],
        "matrix": sets("axis"),
    }
    cell = project.cell(yaml.dump(suite), "model=x", "vars.given=given")
    assert cell.config["vars"] == {name: name for name in order}
    assert cell.adjusted == {"parallel": "x", "vars.adjust": "adjust"}


def test_adjust_follows_the_device(project):
    suite = COMMAND + "adjust: {when: {device: cpu}, set: {workload.rows: 3}}"
    assert project.cell(suite).adjusted == {"workload.rows": 3}
    assert project.cell(suite, device="cuda").value("workload.rows") is None


def test_extending_replaces_axes_and_appends_lists(project):
    project.write("suites/base.yaml", GRID)
    suite = "defaults: [base]\nmatrix: {parallel: {tp: [1, 8]}}\nexclude: {parallel.tp: 1, vars.m: a}"
    assert short(project.cells(suite + "\ninclude: {vars.m: e}")) == "tp=8,m=a tp=1,m=b tp=2,m=c m=d m=e"


def test_each_cell_interpolates_its_own_values(project):
    suite = "set: {command: [a, '${vars.b}', '${suite}'], vars.b: 'n${vars.n}', parallel.tp: '${vars.n}'}"
    cells = project.cells(suite, "vars.n=1,2", "vars.z=1,2").values()
    assert [(cell.config["command"][1:], cell.value("parallel.tp")) for cell in cells] == [
        ([f"n{n}", "s"], n) for n in (1, 1, 2, 2)
    ]


def test_a_group_can_be_chosen_by_interpolation(project):
    cells = project.cells("set: {command: [a], parallel: 'tp${vars.n}'}", "vars.n=2,4")
    assert [cell.value("parallel.tp") for cell in cells.values()] == [2, 4]


def test_deleting_removes_an_entry_or_restores_a_default(project):
    suite = "set: {command: [a], env: {A: 1, B: 2, c.d: 3}, estimate: 4, compare.parallel.tp: 1}"
    config = project.cell(suite, "~env.A", "env.B=null", "~estimate", "~compare.parallel.tp").config
    assert (config["env"], config["estimate"], config["compare"]) == ({"c.d": "3"}, None, {})


def test_a_row_that_repeats_a_cell_marks_it(project):
    cells = project.cells(COMMAND + "matrix: {vars.n: [1, 2]}\ninclude: {vars.n: 2}")
    assert [cell.included for cell in cells.values()] == [False, True]


def test_each_cell_is_assigned_its_baseline(project):
    suite = """
        set: {command: [a], compare: {parallel: {tp: 1, pp: 1}}}
        matrix: {vars.m: [a], parallel.tp: [1, 2]}
        include: [{vars.m: a, parallel.tp: 2, parallel.pp: 2}, {vars.m: b}, {vars.m: c, parallel.tp: 2}]
    """
    first, absent = "s:parallel.tp=1,vars.m=a", "s:parallel.tp=1,vars.m=c"
    assert [cell.baseline for cell in project.cells(suite).values()] == [None, first, first, None, absent]
    assert "no key and no axis" in project.error(suite, "compare.layout=wide")


def test_several_suites_are_one_matrix(project):
    project.write("suites/a.yaml", PAIRED)
    project.write("suites/b.yaml", COMMAND)
    matrix = expand(project.request("suite=a,b", "layout=wide"), "cpu")
    assert [cell.key for cell in matrix.cells] == ["a:layout=wide", "b:default"]


def test_a_value_can_be_traced_to_its_origin(project):
    project.write("suites/s.yaml", COMMAND + "adjust:\n  when: {vars.n: 2}\n  set: {workload.checks.a: 1}")
    request = project.request("suite=s", "vars.n=1,2")
    places = [find_origin(request, cell, "workload.checks.a") for cell in expand(request, "cpu").cells]
    assert places == ["suites/s.yaml", "suites/s.yaml:4"]


def test_the_description_reads_back_as_the_configs(project):
    matrix = project.matrix(COMMAND + 'matrix: {vars.x: ["no", "2.10", "a\\nb: c"]}')
    assert list(yaml.safe_load_all(as_yaml(matrix))) == [cell.config for cell in matrix.cells]
