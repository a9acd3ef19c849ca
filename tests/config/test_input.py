"""Every way of writing a file or an override gives the same cell, or an error with its location."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from suite_project import COMMAND, Project

from matrixrun.core.errors import ConfigError

CLEAN = """\
set:
  command: [echo]
  resources.gpu_memory: 20GiB
  env.A: "1"
  env.B: "true"
  vars.word: café
matrix:
  parallel.tp: [2]
"""
repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "my prójéct")


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        *(CLEAN.encode(name) for name in ("utf-32", "utf-32-le", "utf-32-be")),
        *(f"\ufeff{CLEAN}".encode(name) for name in ("utf-16-be", "utf-32-be", "utf-8-sig")),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        f"---\n{CLEAN}...\n---\n",
        f"{CLEAN}exclude:\ninclude: []\nadjust: ~\ncases: {{}}\nknown_issues:\ndefaults:\ndescription:\n",
        CLEAN.replace("set:", "set:\n  engine:\n  timeout:\n  model: {}"),
        CLEAN.replace("[2]", "2").replace("[echo]", "echo"),
        CLEAN.replace("parallel.tp: [2]", "parallel: {tp: ['2']}"),
        CLEAN.replace('"', ""),
        CLEAN.replace("café", "café\xa0"),
        *(CLEAN.replace("20GiB", size) for size in ("20GB", "20 GiB", "20Gi", "20gb", "20480MiB")),
        "x-base: &base {env: {A: '0'}, command: [echo]}\n" + CLEAN.replace("command: [echo]", "<<: *base"),
    ],
)
def test_equivalent_files_give_the_same_cell(project, content):
    assert project.cell(content) == project.cell(CLEAN)


def test_a_package_header_is_read_after_a_byte_order_mark(project):
    project.write(
        "conf/engine/big.yml", "# @package _global_\nestimate: 7\nmodel.heads: 3".encode("utf-8-sig")
    )
    assert project.cell(COMMAND, "engine=big").config["model"]["heads"] == 3


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *(("vars.x", text, text) for text in ("2.10", "on", "no", "010", "1:30", "2026-01-02", "1e3")),
        *(("vars.x", text, text) for text in ("héllo", "a=b", "a#1", "it's", "a (b)")),
        ("vars.x", "1e-3", 0.001),
        ("vars.x", "2.5", 2.5),
        ("vars.x", "'7'", "7"),
        ("vars.x", "'???'", "???"),
        ("vars.x", "[1, é]", [1, "é"]),
        ("vars.x", '{"a": 1}', {"a": 1}),
        ("vars.x", r"'\${HOME}'", "${HOME}"),
        ("workload.data", "['a', '???', no]", ["a", "???", "no"]),
        ("env.X", "010", "010"),
        ("environment.packages.torch", "2.10", "2.10"),
        ("engine.gpu_memory_utilization", "0.90", 0.9),
        ("engine.max_model_len", "4_096", 4096),
        ("engine.revision", "1234e56", "1234e56"),
        ("model.needs_gpu", "yes", True),
        ("workload.rows", "010", 10),
        ("timeout.total", "1h30m", 5400),
        ("resources.gpu_memory", "auto", "auto"),
        ("retry.kinds", "any", ["any"]),
    ],
)
def test_a_value_is_read_alike_in_a_file_and_on_the_command_line(project, key, text, value):
    from_file = project.cell(f"set:\n  command: [echo]\n  {key}: {text}\n").value(key)
    from_override = project.cell(COMMAND, f"{key}={text}").value(key)
    assert json.dumps([from_file, from_override]) == json.dumps([value, value])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("engine.enforce_eager: no", "write false"),
        ("engine.x: 2.10", "write 2.1, or '2.10'"),
        ("engine.seed: 010", "write 10"),
        ("timeout.total: 1:30", "90s"),
        ("resources.gpu_memory: 20", "20GiB"),
        ("command: [again]", "written twice"),
        ("vars: {1: a, 1: b}", "written twice"),
        ("vars: {a: hello, world}", "quote text that holds a comma"),
        ("engine: {seed:1}", "space after the colon"),
        ("vars.a: see #12", "'#12' as a comment"),
        ("vars.a: ???", "vars.a=VALUE"),
        ("vars.a: Use ${HOME}", r"\${"),
        ("vars.a: Use ${a + b}", r"\${"),
        ("vars.a: [${vars.b}]", "in quotes"),
        ("vars.a: ${vars.a}", "circle"),
        ("vars.a: ${oc.env:MATRIXRUN_NOT_SET}", "is not set"),
        ("vars.a: ${paralel.tp}", "'parallel.tp'"),
        ("vars.a: *-7b", "in quotes"),
        ("vars.a: !=mp", "in quotes"),
        ('vars.a: "open', "not valid YAML"),
        ("vars.a:\xa01", "no-break"),
        ("vars.a: \x07", "control character"),
        ("paralel.tp: 2", "'parallel.tp'"),
        ("engin.seed: 2", "'engine.seed'"),
        ("tp: 2", "'parallel.tp'"),
        ("timeout: 5", "timeout.total"),
        ("parallel.tp: [1, 2]", "under `matrix`"),
        ("parallel.tp: 0", "at least 1"),
        ("parallel.replicas: {min: 3, max: 2}", "above max"),
        ("engine.tensor_parallel_size: 2", "parallel.tp"),
        ("driver: vlm", "'vllm'"),
        ("model: smolvlmm", "'smolvlm'"),
        ("function: job.py", "module:name"),
        ("retry.kinds: [oomm]", "'oom'"),
    ],
)
def test_an_error_names_its_line_and_suggests_a_fix(project, line, expected):
    error = project.error(f"set:\n  command: [echo]\n  {line}\n")
    assert error.startswith("suites/s.yaml:3: ")
    assert expected in error


@pytest.mark.parametrize(
    ("suite", "expected"),
    [
        ("", "is empty"),
        ("set:\n  vars.a: é".encode("cp1252"), "s.yaml:2: is not UTF-8"),
        (b"\xef\xbb\xbfset:\n\xe9: 1", "s.yaml:2: is not UTF-8 text (byte 0xe9)"),
        ("set:\n\tcommand: [a]", "not tabs"),
        ("set: {command: python job.py}", "['python', 'job.py']"),
        ("set: {parallel.tp: 1, parallel: {tp: 2}}", "written twice"),
        ("model: smolvlm", "under `set`"),
        ("matirx: {}", "'matrix'"),
        (f"{COMMAND}---\n{COMMAND}", "second YAML document"),
        (f"{COMMAND}matrix:\n  vars.n: 1,2", "list in brackets"),
        (f"{COMMAND}matrix: {{vars.n: []}}", "no values"),
        (f"{COMMAND}matrix: {{device: [cpu, cuda]}}", "key of the whole run"),
        (f"{COMMAND}exclude:\n  - parallel.tp: >2\n", "s.yaml:3: the value is empty"),
        (f"{COMMAND}exclude:\n  - parallel.tp:\n", "s.yaml:3: the value of parallel.tp is empty"),
        (f"{COMMAND}exclude: [{{parallel.tp: '=>2'}}]", "not a comparison"),
        (f"{COMMAND}exclude: [{{model: smolvml}}]", "'smolvlm'"),
        (f"{COMMAND}exclude: [{{}}]", "every cell"),
        (
            f"{COMMAND}adjust: [{{when: {{device: gpu}}, set: {{}}}}]",
            "one of cuda, rocm, xpu, npu, hpu, tpu, cpu",
        ),
        (f"{COMMAND}adjust: [{{when: {{gpu.name: a}}, set: {{}}}}]", "until a cell is placed"),
        ("defaults: [s]", "circle"),
    ],
)
def test_a_bad_suite_is_explained(project, suite, expected):
    assert expected in project.error(suite)


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("parallel.tpp=2", "'parallel.tp'"),
        ("+parallel.tpp=2", "'parallel.tp'"),
        ("parallel.tp>=2", "--only"),
        ("vlm", "suite=vlm"),
        ("vars.a=it's,b", "plain text"),
        ("vars.a=sort(2.10,2.9)", "2.10"),
        ("vars.a=interval(0,1)", "range"),
        ("vars.a=range(0,1,0)", "step"),
        ("device=cpu,cuda", "whole run"),
        ("model=glob(nope*)", "matches nothing"),
        ("~vars.nope", "nothing sets"),
        ("case=a", "no cases"),
        ("hydra.run.dir=x", "reports.dir"),
    ],
)
def test_an_error_names_the_bad_override(project, argument, expected):
    error = project.error(COMMAND, argument)
    assert error.startswith(f"{argument}: ")
    assert expected in error


def _exponential_lines(first, template):
    """Return 30 lines that each refer several times to the one before, as in the "billion laughs" file."""
    return [first, *(template.format(n=n, before=n - 1) for n in range(1, 30))]


@pytest.mark.parametrize(
    ("suite", "overrides"),
    [
        (
            "\n".join(
                _exponential_lines("x-0: &a0 [a]", "x-{n}: &a{n} [*a{before}, *a{before}, *a{before}]")
            ),
            (),
        ),
        (
            "\n  ".join(
                _exponential_lines("set:\n  vars.0: a", "vars.{n}: ${{vars.{before}}}${{vars.{before}}}")
            ),
            (),
        ),
        ("set: {vars.a: " + "[" * 100_000, ()),
        (b"#" * (16 * 2**20 + 1), ()),
        (COMMAND + "matrix: " + json.dumps({f"vars.{n}": list(range(10)) for n in range(12)}), ()),
        (COMMAND, ("vars.a=range(0,1000000000000)",)),
        (COMMAND, ("vars.a=range(0,1000)", "vars.b=range(0,1000)")),
    ],
    ids=["aliases", "interpolation", "nesting", "size", "product", "range", "sweeps"],
)
def test_input_over_a_limit_is_refused(project, suite, overrides):
    assert "limit" in project.error(suite, *overrides)


_VOCABULARY = (
    "set matrix include exclude adjust cases when known_issues defaults issue reason versions compare "
    "model engine parallel parallel.tp parallel.replicas vars vars.a env.A command workload workload.data "
    "workload.sampling workload.phases cluster case layout _self_ smolvlm ray#1 ${vars.a} ${model} ??? >1 . a"
)
_words = st.sampled_from(_VOCABULARY.split())
_trees = st.recursive(
    _words | st.none() | st.booleans() | st.integers(0, 2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_words, inner, max_size=3),
    max_leaves=8,
)


@repeatable
@given(st.sampled_from(_VOCABULARY.split()[:9]), _trees, _words, _trees)
def test_any_input_gives_cells_or_a_config_error(tmp_path_factory, field, tree, key, value):
    project = Project(tmp_path_factory.getbasetemp() / "any")
    for suite, overrides in (({field: tree}, []), ({}, [f"{key}={json.dumps(value)}"])):
        with contextlib.suppress(ConfigError):
            matrix = project.matrix(json.dumps({"description": "d", **suite}), "function=a:b", *overrides)
            assert all(json.loads(json.dumps(cell.config)) == cell.config for cell in matrix.cells)
