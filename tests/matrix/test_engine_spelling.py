"""All spellings of an engine argument are one key, and mean what they mean to `vllm serve`."""

import itertools

import pytest
from suite_project import Project

from matrixrun.core.config import CellConfig
from matrixrun.matrix.filters import select
from matrixrun.storage.history.fingerprints import Fingerprints
from matrixrun.triage.shrink.reductions import CellReducer

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
NGRAM_TEXT = """'{"method": "ngram", "num_speculative_tokens": 3}'"""
LENGTHS = "matrix: {engine.max-model-len: [2k, 2K, 32000]}\n"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def engine(cell):
    return CellConfig(cell.config).engine


def lengths(cells):
    return [engine(cell)["max_model_len"] for cell in cells]


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("max-model-len: 32k", {"max_model_len": 32000}),
        ("--max_model-len: 32K", {"max_model_len": 32768}),
        ("max_model_len: 25.6k", {"max_model_len": 25600}),
        ("max_model_len: auto", {"max_model_len": -1}),
        ("max_num_seqs: '16'", {"max_num_seqs": 16}),
        ("kv-cache-memory: 2G", {"kv_cache_memory_bytes": 2**31}),
        ("no-enable-prefix-caching: true", {"enable_prefix_caching": False}),
        ("no_enforce_eager: false", {"enforce_eager": True}),
        ("no_repeat_ngram_size: 2, ep: 4", {"no_repeat_ngram_size": 2, "ep": 4}),
        (f"speculative-config: {NGRAM_TEXT}", {"speculative_config": NGRAM}),
        ("""x_config: '{"a": 80m, "b": "80m"}'""", {"x_config": {"a": 80_000_000, "b": "80m"}}),
        ("x_config.a-b: 1K, x_config.model: 135M", {"x_config": {"a-b": 1024, "model": "135M"}}),
        ("cc.mode: 0, O: 1", {"compilation_config": {"mode": 0}, "optimization_level": 1}),
        ("cudagraph-capture-sizes: 8", {"cudagraph_capture_sizes": [8]}),
        ("quantization: None", {"quantization": None}),
        ("revision: 100k, chat_template: '{{ x }}'", {"revision": "100k", "chat_template": "{{ x }}"}),
    ],
)
def test_a_flag_of_vllm_serve_becomes_its_keyword_argument(project, written, arguments):
    assert engine(project.cell(f"set: {{engine: {{{written}}}}}")) == arguments


@pytest.mark.parametrize("names", list(itertools.product(["max-model-len", "max_model_len"], repeat=3)))
def test_the_later_spelling_wins(project, names):
    in_group, in_suite, in_override = names
    project.write("conf/engine/short.yaml", f"{in_group}: 1")
    suite = f"set: {{engine: short, engine.{in_suite}: 2}}"
    assert project.cell(suite).config["engine"] == {in_suite: 2}
    assert project.cell(suite, f"engine.{in_override}=3").config["engine"] == {in_override: 3}
    assert project.cell(suite, f"~engine.{in_override}").config["engine"] == {}
    overrides = [f"engine.{name}={value}" for value, name in enumerate(names)]
    assert engine(project.cell(suite, *overrides)) == {"max_model_len": 2}


def test_a_negated_flag_is_the_same_key(project):
    suite = "set: {engine.no-enable-lora: true}"
    assert engine(project.cell(suite, "engine.enable_lora=true")) == {"enable_lora": True}
    assert len(select(project.matrix(suite), ["engine.enable_lora=false"], []).cells) == 1
    suite = "matrix: {engine.enable_lora: [true, false]}"
    assert engine(project.cell(suite, "engine.no-enable-lora=true")) == {"enable_lora": False}


def test_a_dotted_key_adds_to_json_text_and_to_another_spelling(project):
    cell = project.cell(f"set: {{engine.speculative-config: {NGRAM_TEXT}}}", "engine.speculative_config.n=1")
    assert engine(cell) == {"speculative_config": {**NGRAM, "n": 1}}
    cell = project.cell("set: {vars.n: 1, engine.a-b.x: '${vars.n}', engine.a_b.y: '${vars.n}'}")
    assert engine(cell) == {"a_b": {"x": 1, "y": 1}}


def test_an_override_or_a_case_replaces_an_axis_of_another_spelling(project):
    assert list(project.cells(LENGTHS, "engine.max_model_len=1,2")) == [
        "engine.max-model-len=1",
        "engine.max-model-len=2",
    ]
    assert list(project.cells(LENGTHS, "~engine.max_model_len")) == ["default"]
    assert lengths(project.matrix(LENGTHS + "cases: {a: {matrix: {engine.max_model_len: [5]}}}").cells) == [5]
    assert list(project.cells("matrix: {engine.a-b: [1], engine.a_b: [2]}")) == ["engine.a_b=2"]
    assert "already moved" in project.error("matrix: {engine.a-b: [1], pair: {x: {engine.a_b: 2}}}")


def test_an_override_keeps_only_the_rows_that_agree_with_it(project):
    suite = "include: [{engine.max-model-len: 2k, vars.n: 1}, {engine.max-model-len: 3k, vars.n: 2}]"
    assert lengths(project.matrix(suite, "engine.max_model_len=2000").cells) == [2000]
    assert lengths(project.matrix(suite, "engine.max_model_len=2000,5").cells) == [2000]


@pytest.mark.parametrize(
    ("key", "condition", "matching"),
    [
        ("max_model_len", "2000", [2000]),
        ("max_model_len", "32k", [32000]),
        ("max-model-len", "2K", [2048]),
        ("max_model_len", ">2k", [2048, 32000]),
        ("max-model-len", "<2K", [2000]),
        ("max_model_len", "!=32k", [2000, 2048]),
    ],
)
def test_every_condition_reads_any_spelling(project, key, condition, matching):
    when = f"{{engine.{key}: '{condition}'}}" if condition != "2000" else f"{{engine.{key}: 2000}}"
    only = f"engine.{key}{'=' * condition[0].isdigit()}{condition}"
    assert lengths(select(project.matrix(LENGTHS), [only], []).cells) == matching
    kept = lengths(project.matrix(f"{LENGTHS}exclude: [{when}]").cells)
    assert sorted({2000, 2048, 32000} - set(kept)) == matching
    rule = f"known_issues: {{r: {{issue: 'https://example.com/1', reason: r, action: skip, when: {when}}}}}"
    cells = project.matrix(f"{LENGTHS}{rule}\nadjust: [{{when: {when}, set: {{vars.hit: 1}}}}]").cells
    assert lengths(cell for cell in cells if cell.value("vars.hit")) == matching
    assert lengths(cell for cell in cells if "r" in [rule.name for rule in cell.rules]) == matching


def test_a_condition_looks_inside_json_text(project):
    suite = f"matrix: {{engine.speculative-config: [{NGRAM_TEXT}, null]}}\n"
    assert len(select(project.matrix(suite), ["engine.speculative_config.method=ngram"], []).cells) == 1
    cell = project.cell(suite + "exclude: [{engine.speculative_config.method: ngram}]")
    assert engine(cell) == {"speculative_config": None}


def test_an_interpolation_and_a_baseline_find_another_spelling(project):
    suite = "set: {engine.max_tokens: '${engine.max_model_len}', compare: {engine.max_model_len: 2000}}"
    first, *others = project.matrix(LENGTHS + suite).cells
    assert engine(first)["max_tokens"] == 2000
    assert [cell.baseline for cell in (first, *others)] == [None, first.key, first.key]


def test_workarounds_change_another_spelling(project):
    rule = "{issue: 'https://example.com/1', reason: r, action: workaround, set: {engine.%s: 5}}"
    rules = f"known_issues: {{a: {rule % 'max_model_len'}, b: {rule % 'seed'}}}"
    cell = project.cell("set: {engine.max-model-len: 2k}\n" + rules)
    assert CellConfig(cell.config_with(["a", "b"])).engine == {"max_model_len": 5, "seed": 5}


@pytest.mark.parametrize("name", ["tensor-parallel-size", "--tensor_parallel_size", "-tp"])
def test_a_reserved_argument_is_refused_in_any_spelling(project, name):
    assert "set parallel.tp instead" in project.error(f"set: {{engine.{name}: 2}}")


def test_the_id_and_the_history_key_are_those_of_the_releases(project):
    suite = f"""
        set: {{driver: vllm_serve, engine.no-enable-lora: true, engine.speculative-config: {NGRAM_TEXT}}}
        matrix: {{engine.max-model-len: [32k]}}
    """
    cell = project.cell(suite)
    assert (cell.id, Fingerprints({}).compute(cell)) == ("engine.max-model-len=32k", "e8a3d12a7339152e7000")


def test_shrink_keeps_a_memory_limit_in_any_spelling(project):
    cell = project.cell("set: {command: [echo], engine.kv-cache-memory: 1G, engine.enforce-eager: true}")
    reductions = CellReducer(project.request("suite=s"), cell, ()).reductions_from(cell)
    assert [reduction.text for found in reductions.values() for reduction in found] == [
        "~engine.enforce-eager"
    ]
