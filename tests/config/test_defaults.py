"""Groups of a project's own, and how Hydra's `defaults` lists meet suites and the order of precedence."""

import pytest
from suite_project import COMMAND, Project

from matrixrun.core.errors import ConfigError
from matrixrun.matrix.expand import expand
from matrixrun.matrix.filters import select

GLOBAL = "# @package _global_\n"


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("conf/dataset/news.yaml", "path: news.jsonl\nrows: 3\nversion: 2.10")
    project.write("conf/dataset/poems.yaml", "path: poems.jsonl\nrows: 5")
    project.write("conf/engine/small.yaml", "seed: 1\nmax_num_seqs: 2")
    project.write("conf/engine/quick.yaml", "seed: 2")
    return project


def test_an_own_group_is_an_axis_like_any_other(project):
    suite = """
        set:
          command: [echo, "${dataset.path}", "${hydra:runtime.choices.dataset}"]
          compare: {dataset: news}
        matrix: {dataset: [news, poems], vars.n: [1, 2]}
        exclude: {dataset: poems, vars.n: 2}
        adjust: {when: {dataset.rows: ">4"}, set: {dataset.rows: 4}}
    """
    matrix = project.matrix(suite)
    news, _, poems = matrix.cells
    assert (poems.id, poems.groups) == ("dataset=poems,vars.n=1", {"dataset": "poems"})
    assert poems.config["command"] == ["echo", "poems.jsonl", "poems"]
    assert (poems.value("dataset.rows"), poems.baseline) == (4, news.key)
    assert news.config["dataset"]["version"] == "2.10"
    assert select(matrix, ["dataset.rows>3"], []).cells[-1] == poems
    assert list(project.cells(suite, "dataset=glob(n*)", "vars.n=1")) == [news.id]


def test_hydra_runs_once_for_each_choice_of_options(project, monkeypatch):
    loaded = project.request("command=[a]", "+dataset=news,poems", "vars.n=range(50)")
    resolver, calls = loaded.repository.defaults_resolver, []
    resolve = resolver.resolve
    monkeypatch.setattr(resolver, "resolve", lambda *arguments: calls.append(1) or resolve(*arguments))
    assert (len(expand(loaded, "cpu").cells), len(calls)) == (100, 2)


def test_an_experiment_beats_options_and_yields_to_set(project):
    project.write("conf/matrixrun.yaml", "defaults: [{experiment: null}, _self_]\nvars: {b: primary}")
    project.write(
        "conf/experiment/e.yaml",
        GLOBAL + "defaults: [{override /engine: quick}]\nengine.seed: 9\nvars: {a: e, b: e, c: e}\nbudget: 5",
    )
    suite = "defaults: [{engine: small}]\nset: {command: [a], vars.c: set}"
    cell = project.cell(suite, "experiment=e")
    assert (cell.groups["engine"], cell.config["engine"]) == ("quick", {"seed": 9})
    assert cell.config["vars"] == {"a": "e", "b": "primary", "c": "set"}
    assert project.request("suite=s", "experiment=e").settings.budget == 5
    assert project.cell(suite, "experiment=e", "engine=small").groups["engine"] == "small"
    assert project.error(suite, "experiment=e,null").startswith(
        "conf/experiment/e.yaml:5: budget is a key of"
    )


def test_an_experiment_can_be_a_whole_sweep(project):
    project.write(
        "conf/experiment/e.yaml",
        GLOBAL + "command: [a]\nhydra: {mode: MULTIRUN, sweeper.params: {+dataset: glob(*), vars.n: '1,2'}}",
    )
    cells = expand(project.request("+experiment=e", "vars.n=7", multirun=False), "cpu").cells
    assert [(cell.id, cell.value("vars.n")) for cell in cells] == [("dataset=news", 7), ("dataset=poems", 7)]


def test_sweeper_params_need_multirun(project):
    suite = COMMAND + "hydra: {sweeper: {params: {vars.n: 'range(2)'}}}"
    assert list(project.cells(suite, multirun=False)) == ["default"]
    assert list(project.cells(suite)) == ["vars.n=0", "vars.n=1"]


def test_an_option_can_be_named_after_another(project):
    project.write(
        "conf/matrixrun.yaml", "defaults: [{optional engine: '${model}'}, {optional dataset: '${model}'}]"
    )
    for name in ("small", "news"):
        project.write(f"conf/model/{name}.yaml", "id: a/b")
    groups = [cell.groups for cell in project.cells(COMMAND, "model=small,news").values()]
    assert groups == [{"model": "small", "engine": "small"}, {"model": "news", "dataset": "news"}]


def test_a_group_nested_in_a_built_in_one(project):
    project.write("conf/engine/tuned.yaml", "defaults: [{compilation_config: low}]")
    for level, name in enumerate(("low", "high")):
        project.write(f"conf/engine/compilation_config/{name}.yaml", f"level: {level}")
    cells = project.cells(COMMAND, "engine=tuned", "engine/compilation_config=low,high")
    assert [cell.value("engine.compilation_config.level") for cell in cells.values()] == [0, 1]


def test_a_copy_of_an_option_chooses_nothing_for_the_cell(project):
    project.write("conf/model/m.yaml", "defaults: [{/engine: quick}]\nid: a/b")
    config = project.cell(COMMAND, "+model@vars.draft=m").config
    assert (config["vars"], config["engine"]) == ({"draft": {"engine": {"seed": 2}, "id": "a/b"}}, {})


def test_a_part_of_an_interpolated_value_can_be_overridden(project):
    suite = (
        "set: {command: [a], vars: {table: {a: 1}, items: [1, 2], t: '${vars.table}', i: '${vars.items}'}}"
    )
    variables = project.cell(suite, "vars.t.b=2", "vars.i.0=3").config["vars"]
    assert variables == {"table": {"a": 1}, "items": [1, 2], "t": {"a": 1, "b": 2}, "i": [3, 2]}


def test_a_package_can_be_an_axis(project):
    cells = project.cells("set: {command: [a], spare.rows: 1}\nmatrix: {dataset@spare: [poems]}")
    assert cells["dataset@spare=poems"].config["spare"] == {"path": "poems.jsonl", "rows": 1}


def test_the_cluster_can_be_named_after_an_option(project):
    project.write("conf/matrixrun.yaml", "defaults: [{dataset: news}, {optional cluster: '${dataset}'}]")
    project.write("conf/cluster/news.yaml", "gpus: 3")
    gpus = [
        project.request("command=a", f"dataset={name}").settings.cluster.gpus for name in ("news", "poems")
    ]
    assert gpus == [3, None]


def test_a_searchpath_that_comes_too_late_is_refused(project):
    text = "hydra: {searchpath: [conf]}"
    project.write("conf/dataset/late.yaml", GLOBAL + text)
    assert project.error(COMMAND + text).startswith("suites/s.yaml:2: hydra.searchpath can be set only in")
    assert project.error(COMMAND, "+dataset=late").startswith("conf/dataset/late.yaml:2: hydra.searchpath")


def test_a_base_that_two_files_extend_is_merged_once(project):
    project.write("suites/base.yaml", "set: {vars.a: base}")
    project.write("suites/one.yaml", "defaults: [base]\nset: {vars.a: one}")
    project.write("suites/two.yaml", "defaults: [base]")
    assert project.cell("defaults: [one, two]\n" + COMMAND).value("vars.a") == "one"


@pytest.mark.parametrize(
    ("overrides", "key", "value"),
    [
        ("command.1=2.10", "command", ["echo", "2.10", "1"]),
        ("command[-1]=x", "command", ["echo", "a", "x"]),
        ("~command.1", "command", ["echo", "1"]),
        ("~command.1=a vars.n=4", "command", ["echo", "4"]),
        ("workload.phases.0.rows=7", "workload.phases", [{"rows": 7}]),
        ("engine.logit_bias.5=1", "engine.logit_bias", {"5": 1}),
        ("vars.t={a:1} vars.t={b:2}", "vars.t", {"a": 1, "b": 2}),
        ("engine=small engine={seed:5}", "engine.max_num_seqs", 2),
        ("engine@engine=small", "engine.seed", 1),
        ("vars.n=???", "vars.n", 1),
        ("~timeout.total=1m", "timeout.total", 1800),
        ("~engine=quick", "engine", {}),
    ],
)
def test_an_override_can_depend_on_the_earlier_value(project, overrides, key, value):
    suite = """
        set: {command: [echo, a, "${vars.n}"], vars.n: 1, workload.phases: [{rows: 1}], timeout.total: 60}
    """
    chosen = ["defaults: [{engine: quick}]\n"] * (key == "engine")
    assert project.cell("".join(chosen) + suite.strip(), *overrides.split()).value(key) == value


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("dataset=nwes", "'news'"),
        ("datset=news", "'dataset'"),
        ("dataset.rowz=1", "+dataset.rowz"),
        ("dataset@other=news", "+dataset@other"),
        ("nope@vars.a=b", "no group 'nope'"),
        ("~dataset=poems", "has the option news"),
        ("~dataset.rows=4", "another value"),
        ("command.4=a", "no element 4"),
        ("~command.4", "no element 4"),
        ("parallel.tp.0=a", "no such list"),
        ("hydra/launcher=joblib", "own launcher"),
        ("hydra.searchpath=[file://nowhere]", "no folder"),
        ("hydra.searchpath=[pkg://not_installed.conf]", "cannot be imported"),
    ],
)
def test_a_bad_override_is_named(project, argument, expected):
    project.write("conf/matrixrun.yaml", "defaults: [{optional dataset: news}]")
    error = project.error(COMMAND, argument)
    assert error.startswith(f"{argument}: ")
    assert expected in error


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ("dataset: nwes", "'news'"),
        ("dataset: [news, nwes]", "'news'"),
        ("dataset/nwes", "'news'"),
        ("datset: news", "no group 'datset'"),
        ("dataset: ???", "news, poems"),
        ("dataset: ${nothing}", "cannot resolve"),
        ("dataset: ${a", "not a valid interpolation"),
        ("dataset: {a: b}", "must be text"),
        ("override dataset: news", "cannot override dataset"),
        ("{dataset: news}\n  - {dataset: poems}", "override"),
        ("engine: smal", "'small'"),
        ("cluster: l4", "no cluster"),
        ("nothing", "no file 'nothing'"),
        ("_self_", "twice"),
        ("_self_@vars", "not an item"),
        ("override hydra/sweeper: optuna", "cannot be changed"),
    ],
)
def test_a_bad_item_is_named_with_its_line(project, item, expected):
    project.write("conf/matrixrun.yaml", f"defaults:\n  - _self_\n  - {item}")
    error = project.error(COMMAND)
    assert error.startswith("conf/matrixrun.yaml:3: ")
    assert expected in error


def test_options_that_include_each_other_are_named(project):
    project.write("conf/dataset/a.yaml", "defaults: [b]")
    project.write("conf/dataset/b.yaml", "defaults: [a]")
    with pytest.raises(ConfigError, match=r"^conf/dataset/.\.yaml:1: .* circle: .*a\.yaml -> "):
        project.cell(COMMAND, "+dataset=a")
